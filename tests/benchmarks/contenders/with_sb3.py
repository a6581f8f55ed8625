"""Stable-Baselines3."""

import workloads


def main():
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

    job = workloads.read_job()
    meter = workloads.Meter(job)
    torch.set_num_threads(job["threads"])
    factories = [getattr(workloads, job["env"])] * job["envs"]
    envs = SubprocVecEnv(factories, start_method="fork") if job["subprocesses"] else DummyVecEnv(factories)
    model = PPO(
        "MlpPolicy",
        envs,
        n_steps=workloads.BATCH_STEPS // job["envs"],
        batch_size=workloads.MINIBATCH_STEPS,
        n_epochs=workloads.EPOCHS,
        policy_kwargs={"net_arch": {"pi": workloads.HIDDEN, "vf": workloads.HIDDEN}},
        device="cpu",
    )
    while True:
        model.learn(workloads.BATCH_STEPS, reset_num_timesteps=False)
        if meter.update(model.num_timesteps):
            break
    envs.close()
    meter.report()


if __name__ == "__main__":
    main()

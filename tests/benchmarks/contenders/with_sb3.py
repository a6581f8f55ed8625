"""Stable-Baselines3. SBX has the same interface, so it is run from here too."""

from statistics import fmean

import torch
import workloads
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecMonitor, VecNormalize


class Native(VecEnv):
    """A native vector env behind SB3's own interface. The filler steps after its resets count as steps."""

    get_attr = set_attr = env_method = env_is_wrapped = close = lambda self, *_, **__: [None] * self.num_envs

    def __init__(self, job):
        self._env = env = workloads.native_vector(job.native, job.envs, num_threads=job.threads)
        super().__init__(job.envs, env.single_observation_space, env.single_action_space)
        self._infos = [{} for _ in range(job.envs)]

    def reset(self):
        return self._env.reset()[0]

    def step_async(self, actions):
        self._actions = actions

    def step_wait(self):
        observations, rewards, terminated, truncated, _ = self._env.step(self._actions)
        return observations, rewards, terminated | truncated, self._infos


def make_envs(job):
    if job.native:
        return Native(job)
    factories = [getattr(workloads, job.env)] * job.envs
    envs = VecMonitor(SubprocVecEnv(factories, start_method="fork") if job.subprocesses else DummyVecEnv(factories))
    return VecNormalize(envs, gamma=job.settings["discount"]) if job.normalize else envs


def train(job, envs, library, **network):
    settings = job.settings
    each_env = settings["batch_steps"] // job.envs
    common = {"learning_rate": settings["learning_rate"], "batch_size": settings["minibatch_steps"]}
    common |= {"gamma": settings["discount"], "seed": job.seed, "device": "cpu"}
    if job.algorithm == "sac":
        model = library.SAC(
            "MlpPolicy",
            envs,
            learning_starts=settings["learning_starts"],
            train_freq=each_env,
            gradient_steps=settings["batch_steps"],
            policy_kwargs={"net_arch": job.hidden},
            **common,
        )
    else:
        model = library.PPO(
            "MlpPolicy" if job.hidden else "CnnPolicy",
            envs,
            n_steps=each_env,
            n_epochs=settings["epochs"],
            gae_lambda=settings["gae_lambda"],
            ent_coef=settings["entropy_weight"],
            policy_kwargs={"net_arch": {"pi": job.hidden, "vf": job.hidden}, **network},
            **common,
        )
    while True:
        model.learn(settings["batch_steps"], reset_num_timesteps=False)
        returns = [episode["r"] for episode in model.ep_info_buffer]
        workloads.tell(model.num_timesteps, fmean(returns) if len(returns) == 100 else None)


def train_and_score(job, algorithm, **options):
    """On the algorithm's defaults, with a gradient step for each env step."""
    model = algorithm("MlpPolicy", make_envs(job), gradient_steps=job.envs, seed=job.seed, device="cpu", **options)
    scorer = workloads.Scorer()
    while True:
        model.learn(scorer.EVERY_STEPS, reset_num_timesteps=False)
        scorer.score(model.num_timesteps, lambda observation: model.predict(observation, deterministic=True)[0])


if __name__ == "__main__":
    import stable_baselines3

    job = workloads.read_job()
    torch.set_num_threads(job.threads)
    if job.scored:
        train_and_score(job, stable_baselines3.SAC)
    else:
        train(job, make_envs(job), stable_baselines3)

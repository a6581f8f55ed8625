"""A task too sparse to learn as it is. Training starts next to the goal, and moves back as the policy succeeds."""

import gymnasium

import tfdist

CODE = [2, 0, 3, 1, 1, 3, 0, 2, 3, 1, 0, 2]


class Lock(gymnasium.Env):
    """Pays 1 for the last `level` digits of the code. One wrong digit ends the episode."""

    observation_space, action_space = gymnasium.spaces.Discrete(len(CODE) + 1), gymnasium.spaces.Discrete(4)

    def __init__(self, level=12):
        self.level = level

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = len(CODE) - self.level
        return self.position, {}

    def step(self, action):
        is_right = action == CODE[self.position]
        self.position += 1
        is_open = is_right and self.position == len(CODE)
        return self.position, float(is_open), is_open or not is_right, False, {"is_success": is_open}


class Curriculum(tfdist.Callback):
    def on_update(self, update: tfdist.Update):
        level = update.run.env_state.get("level", 1)
        if update.metrics.get("success_rate", 0) > 0.6:
            level = min(level + 1, len(CODE))
        update.run.set_env(level=level)
        update.run.log(level=level)


result = tfdist.train(
    env=Lock,  # evaluation keeps the env's own level, which is the whole code
    algorithm={"batch_steps": 512, "unroll_steps": 32},
    steps=40_000,
    callbacks=[Curriculum()],
    progress=False,
)
final = result.evaluation
print(f"It opens the lock in {final.success_rate:.0%} of episodes, in {final.mean_length:g} steps.")

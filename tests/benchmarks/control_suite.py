"""Tasks of the DeepMind Control Suite in which each action is taken twice, as in the published results."""

import gymnasium


class EachActionTwice(gymnasium.Wrapper):
    def step(self, action):
        _, first_reward, *_ = self.env.step(action)  # an episode always has 1,000 steps, so it never ends here
        observation, reward, *rest = self.env.step(action)
        return observation, first_reward + reward, *rest


def reacher_hard():
    return EachActionTwice(gymnasium.make("shimmy:dm_control/reacher-hard-v0"))


def swingup_sparse():
    return EachActionTwice(gymnasium.make("shimmy:dm_control/cartpole-swingup_sparse-v0"))

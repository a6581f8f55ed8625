"""A game that can be won only from its pixels, which have the shape of Atari's."""

import gymnasium
import numpy as np

CELLS, CELL_PIXELS, FRAMES = 7, 12, 4


class Catch(gymnasium.Env):
    """A ball falls from a random column. The paddle scores 1 if it is under it, and else -1."""

    observation_space = gymnasium.spaces.Box(0, 255, (FRAMES, CELLS * CELL_PIXELS, CELLS * CELL_PIXELS), np.uint8)
    action_space = gymnasium.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row, (self.ball, self.paddle) = 0, self.np_random.integers(CELLS, size=2)
        self.frames = [self.draw()] * FRAMES
        return np.array(self.frames), {}

    def step(self, action):
        self.row, self.paddle = self.row + 1, np.clip(self.paddle + action - 1, 0, CELLS - 1)
        self.frames = [*self.frames[1:], self.draw()]
        has_landed = self.row == CELLS - 1
        return np.array(self.frames), has_landed * (1.0 if self.ball == self.paddle else -1.0), has_landed, False, {}

    def draw(self):
        cells = np.zeros((CELLS, CELLS), np.uint8)
        cells[-1, self.paddle], cells[self.row, self.ball] = 128, 255
        return cells.repeat(CELL_PIXELS, 0).repeat(CELL_PIXELS, 1)


def vector(num_envs):
    return gymnasium.wrappers.vector.RecordEpisodeStatistics(gymnasium.vector.SyncVectorEnv([Catch] * num_envs))

"""A card game with illegal moves. The env says which are legal, and the policy never makes another."""

import gymnasium
import numpy as np
from gymnasium import spaces

import tfdist

CARDS = 8


class Tricks(gymnasium.Env):
    """The cards are dealt between you and a dealer, who leads at random. The higher card takes each trick."""

    observation_space = spaces.Dict(hand=spaces.MultiBinary(CARDS), led=spaces.Discrete(CARDS))
    action_space = spaces.Discrete(CARDS)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        deck = self.np_random.permutation(CARDS)
        self.hand = np.isin(np.arange(CARDS), deck[: CARDS // 2])
        self.led, *self.dealer = deck[CARDS // 2 :]
        return {"hand": self.hand, "led": self.led}, {"action_mask": self.hand}

    def step(self, card):
        if not self.hand[card]:
            raise ValueError(f"card {card} is not in the hand")
        self.hand[card] = False
        won, over = card > self.led, not self.dealer
        self.led = self.led if over else self.dealer.pop()
        return {"hand": self.hand, "led": self.led}, float(won), over, False, {"action_mask": self.hand}


result = tfdist.train(env=Tricks, steps=20_000, evaluation={"every_steps": 10_000, "episodes": 500})
print(f"It takes {result.evaluation.mean_return:.2f} tricks of 4; playing at random takes 2.")

hand = np.isin(np.arange(CARDS), [0, 3, 6, 7])
print("Against a 2 it plays", result.policy.act({"hand": hand, "led": 2}, mask=hand))

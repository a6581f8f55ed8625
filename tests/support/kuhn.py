"""Kuhn poker, whose equilibrium is a mixed strategy, and the exact exploitability of a policy for it."""

import itertools

import numpy as np
from gymnasium.spaces import Box, Discrete
from pettingzoo import AECEnv

TURNS = ("", "p", "b", "pb")
"""The histories in which somebody must pass or bet."""
DEALS = list(itertools.permutations(range(3), 2))


def observation(card, history):
    return np.float32([*np.eye(3)[card], *np.eye(4)[TURNS.index(history) if history in TURNS else 0]])


def first_players_winnings(cards, history):
    if history in ("bp", "pbp"):
        return 1 if history == "bp" else -1
    return (1 if history == "pp" else 2) * (1 if cards[0] > cards[1] else -1)


class Kuhn(AECEnv):
    metadata = {"name": "kuhn"}  # noqa: RUF012
    possible_agents = ("first", "second")
    _spaces = Box(0, 1, (7,)), Discrete(2)

    def observation_space(self, agent):
        return self._spaces[0]

    def action_space(self, agent):
        return self._spaces[1]

    def reset(self, seed=None, options=None):
        if seed is not None or not hasattr(self, "generator"):
            self.generator = np.random.default_rng(seed)
        self.cards = DEALS[self.generator.integers(len(DEALS))]
        self.history = ""
        self.agents = list(self.possible_agents)
        self.agent_selection = "first"
        self.rewards = dict.fromkeys(self.agents, 0)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0)
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = dict.fromkeys(self.agents, False)
        self.infos = {agent: {} for agent in self.agents}

    def observe(self, agent):
        return observation(self.cards[self.possible_agents.index(agent)], self.history)

    def step(self, action):
        if self.terminations[self.agent_selection]:
            self._was_dead_step(action)
            return
        self.history += "pb"[action]
        self.agent_selection = self.possible_agents[len(self.history) % 2]
        if self.history not in TURNS:
            winnings = first_players_winnings(self.cards, self.history)
            self.rewards = {"first": winnings, "second": -winnings}
            self.terminations = dict.fromkeys(self.agents, True)
            self._accumulate_rewards()


def exploitability(probabilities_of):
    """Returns what a best response wins on average over both seats. Each of its 64 pure strategies is tried."""
    places = list(itertools.product(range(3), TURNS))
    bets = dict(zip(places, probabilities_of(np.array([observation(*place) for place in places]))[:, 1], strict=True))

    def value(chances, cards, history=""):
        if history not in TURNS:
            return first_players_winnings(cards, history)
        bet = chances[cards[len(history) % 2], history]
        return (1 - bet) * value(chances, cards, history + "p") + bet * value(chances, cards, history + "b")

    def best_response(seat):
        own = [place for place in places if len(place[1]) % 2 == seat]
        responses = (bets | dict(zip(own, pure, strict=True)) for pure in itertools.product((0, 1), repeat=len(own)))
        return max((1 - 2 * seat) * np.mean([value(chances, cards) for cards in DEALS]) for chances in responses)

    return float(best_response(0) + best_response(1)) / 2

"""Self-play on PettingZoo's Leduc hold'em gives an export that mixes its moves, and that is hard to exploit."""

import collections
import functools
import itertools
from dataclasses import dataclass

import numpy as np
import onnxruntime
import pettingzoo
import pytest
from in_process import code_in
from processes import tfdist_command

GAME = "classic/leduc_holdem-v4"
DEALS = collections.Counter(itertools.permutations("JJQQKK", 3))  # the first hand, the second, and the board
CHANCES = np.array(list(DEALS.values())) / DEALS.total()


@dataclass(eq=False)
class Turn:
    """A point in the betting, with a row for each deal. What follows a move is a turn, or the first seat's winnings."""

    seat: int
    observations: np.ndarray
    masks: np.ndarray
    after: dict


def replayed(env, deal, moves):
    """Deals these cards and plays these moves. Returns the agents, in the order of their seats."""
    env.reset()
    agents = sorted(env.agents, key=lambda agent: agent != env.agent_selection)
    game = env.unwrapped.env.game
    cards = [*(game.players[env.agents.index(agent)].hand for agent in agents), game.dealer.deck[-1]]
    for card, rank in zip(cards, deal, strict=True):
        card.rank = rank
    for move in moves:
        env.step(move)
    return agents


def tree_of(env, moves=()):
    seen, winnings = [], []
    for deal in DEALS:
        agents = replayed(env, deal, moves)
        seen.append(env.observe(env.agent_selection))
        winnings.append(env.rewards[agents[0]])
    if any(env.terminations.values()):
        return np.array(winnings)
    observations, masks = (np.array([one[key] for one in seen]) for key in ("observation", "action_mask"))
    seat = agents.index(env.agent_selection)
    return Turn(seat, observations, masks, {move: tree_of(env, (*moves, move)) for move in np.flatnonzero(masks[0])})


def winnings_of(node, seat, mine, theirs, reach=CHANCES):
    """What `seat` expects from each deal. A strategy gives a turn's chances, and None is the best response."""
    if not isinstance(node, Turn):
        return reach * node * (1 - 2 * seat)
    if strategy := mine if node.seat == seat else theirs:
        mix = strategy(node)
        return sum(winnings_of(child, seat, mine, theirs, reach * mix[:, move]) for move, child in node.after.items())
    values = np.array([winnings_of(child, seat, mine, theirs, reach) for child in node.after.values()])
    look_alike = (node.observations[:, None] == node.observations).all(-1)
    return np.choose((values @ look_alike).argmax(0), values)


def big_blinds_a_hand(tree, mine, theirs):
    return np.mean([winnings_of(tree, seat, mine, theirs).sum() for seat in (0, 1)])


def at_random(turn):
    return turn.masks / turn.masks.sum(1, keepdims=True)


def always_raising(turn):
    move = next(move for move in (1, 0, 3) if move in turn.after)  # raise, call, check
    return np.eye(4)[[move] * len(DEALS)]


def as_played(export, turn):
    """The share of each move among 2,000 that the export makes for each deal. They must be legal, and as it states."""
    noise = np.random.default_rng(0).random((2000, 4), np.float32)
    noise[:16] = list(itertools.product((0, 1), repeat=4))  # the extremes cannot lift a masked move
    inputs = {
        "observation_observation": np.tile(turn.observations, (len(noise), 1)),
        "observation_action_mask": np.tile(turn.masks, (len(noise), 1)),
        "noise": np.repeat(noise, len(DEALS), 0),
    }
    actions, stated = export.run(["action", "probabilities"], inputs)
    assert set(np.unique(actions)) <= set(turn.after)
    shares = np.eye(4)[actions.reshape(len(noise), -1)].mean(0)
    assert shares == pytest.approx(stated[: len(DEALS)], abs=0.06)
    return shares


@pytest.mark.timeout(600)
def test_the_export_of_a_poker_run_is_a_legal_mixed_strategy_that_is_hard_to_exploit(tmp_path, monkeypatch):
    pytest.importorskip("rlcard")
    monkeypatch.chdir(tmp_path)
    settings = [f"env={GAME}", "self_play=true", "directory=runs/leduc", "steps=100_000"]
    with tfdist_command("train", *settings, folder=tmp_path) as train:
        print(train.succeeds(500))
    with tfdist_command("export", "runs/leduc", "leduc.onnx", folder=tmp_path) as export:
        export.succeeds()
    docs = {"np": np, "onnxruntime": onnxruntime}
    exec(code_in("docs/several-agents.md", "InferenceSession"), docs)

    env = pettingzoo.make("aec", GAME)
    tree = tree_of(env)
    played = functools.cache(functools.partial(as_played, docs["export"]))
    exploitability = big_blinds_a_hand(tree, None, played)
    of_likeliest_moves = big_blinds_a_hand(tree, None, lambda turn: np.eye(4)[played(turn).argmax(1)])
    of_random_moves = big_blinds_a_hand(tree, None, at_random)
    against_random, against_raising = (big_blinds_a_hand(tree, played, rule) for rule in (at_random, always_raising))
    print(exploitability, of_likeliest_moves, of_random_moves, against_random, against_raising)
    assert exploitability < 0.45 * of_random_moves
    assert exploitability < 0.8 * of_likeliest_moves
    assert against_random > 0.5
    assert against_raising > 0.1  # random moves lose 1.19

    replayed(env, "QJK", ())
    moves = [docs["act"](env.observe(env.agent_selection)) for _ in range(2000)]
    assert np.eye(4)[moves].mean(0) == pytest.approx(played(tree)[list(DEALS).index(tuple("QJK"))], abs=0.08)

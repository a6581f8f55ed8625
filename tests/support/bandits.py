"""Logs of a contextual bandit whose true values are known."""

from types import SimpleNamespace

import numpy as np
import pandas as pd

from tfdist.offline.estimation import DoublyRobust, Logged, RewardModel


def softmax(logits):
    chances = np.exp(logits - logits.max(1, keepdims=True))
    return chances / chances.sum(1, keepdims=True)


def bandit(generator, count, sharpness=1.0):
    """Clicks on one of 4 actions. The policy to score is a fair one, and the logging one has other tastes."""
    truth, mistakes, tastes = np.random.default_rng(0).normal(size=(3, 3, 4))
    contexts = generator.normal(size=(count, 3))
    means = 1 / (1 + np.exp(1 - np.sin(contexts) @ truth))
    logging, scores = 0.9 * softmax(sharpness * contexts @ tastes) + 0.025, softmax(contexts @ (truth + mistakes / 2))
    actions, rows = (logging.cumsum(1) < generator.random((count, 1))).sum(1), np.arange(count)
    shares, chances = np.eye(4)[scores.argmax(1)], logging[rows, actions]
    rewards = (generator.random(count) < means[rows, actions]) * 1.0
    logged = Logged(rows, contexts, actions, rewards, shares[rows, actions] / chances, shares, scores, rows < 0)
    return SimpleNamespace(logged=logged, chances=chances, value=(shares * means).sum(1).mean())


def estimate(logged, predicted=None, possible_weight=0):
    estimator = DoublyRobust()
    estimator.add(logged, RewardModel(logged).predict(logged) if predicted is None else predicted, possible_weight)
    return estimator.result()


def coverage(logs, count, sharpness):
    """The share of intervals that hold the truth, and their mean width in standard deviations of the estimate."""
    generator = np.random.default_rng(1)
    truth = bandit(generator, 10**6).value
    drawn = (bandit(generator, count, sharpness) for _ in range(logs))
    found = [estimate(log.logged, possible_weight=1 / log.chances.min()) for log in drawn]
    width = np.mean([one.high - one.low for one in found]) / np.std([one.estimate for one in found])
    return np.mean([one.low <= truth <= one.high for one in found]), width


def click_log(seed, count=20_000, features=6):
    """Clicks on one of 5 actions, from an old rule that explores a tenth of the time."""
    generator = np.random.default_rng(seed)
    truth, tastes = generator.normal(size=(2, features, 5))
    contexts, new_contexts = generator.normal(size=(2, count, features)).astype(np.float32)
    rates, new_rates = (1 / (1 + np.exp(2.2 - x @ truth / features**0.5)) for x in (contexts, new_contexts))
    actions = np.where(generator.random(count) < 0.1, generator.integers(5, size=count), (contexts @ tastes).argmax(1))
    clicks = 1.0 * (generator.random(count) < rates[np.arange(count), actions])
    return SimpleNamespace(
        table=pd.DataFrame({"observation": list(contexts), "action": actions, "reward": clicks}),
        new_contexts=new_contexts,
        value=lambda chosen: new_rates[np.arange(count), chosen].mean(),
        old_actions=(new_contexts @ tastes).argmax(1),
    )


def share_of_least_squares_gain(log, policy):
    old, new = (np.c_[x, np.ones(len(x))] for x in (np.stack(log.table["observation"]), log.new_contexts))
    taken = [log.table["action"] == action for action in range(5)]
    slopes = np.stack([np.linalg.lstsq(old[rows], log.table["reward"][rows], rcond=None)[0] for rows in taken], 1)
    rule, baseline, ours = map(
        log.value, (log.old_actions, (new @ slopes).argmax(1), policy.act_batch(log.new_contexts))
    )
    print(f"old rule {rule:.3f}, least squares {baseline:.3f}, iql {ours:.3f}")
    return (ours - rule) / (baseline - rule)

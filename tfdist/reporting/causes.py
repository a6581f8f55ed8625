"""Watches a run's batches and updates, and names the likeliest cause that they show if the run does not learn."""

import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean, variance

import numpy as np
from gymnasium.spaces import Box

from tfdist.config.algorithms import CrossQSettings
from tfdist.config.schema import Config
from tfdist.core.chunk import Sums
from tfdist.core.spaces import Leaf, centre_and_radius, is_bounded
from tfdist.policy.mapping import PolicyMapping
from tfdist.reporting.progress import amount
from tfdist.reporting.verdict import Comparisons
from tfdist.sampling.batches import Batch

_WATCHED_METRICS = ("approx_kl", "explained_variance", "gradient_steps")
_RECENT_ACTIONS = 1000
_NEARLY_ALWAYS = 0.95
_COMPARED_EPISODES = 50
_FEW_UPDATES = 10
_FEW_GRADIENT_STEPS = 500
_LARGE_KL = 0.1
_TINY_KL = 1e-5
_CHECK = "`tfdist check` shows what random actions see of the env."


class Symptoms:
    """Collects the signs, from a run's latest start onwards, of what may keep it from learning."""

    def __init__(self, config: Config, mapping: PolicyMapping, is_resumed: bool) -> None:
        self._is_resumed = is_resumed
        self._config = config
        self._mapping = mapping
        self._steps = 0
        self._episodes = 0
        self._updates = 0
        self._metrics = Sums()
        self._lowest_reward = math.inf
        self._highest_reward = -math.inf
        self._first_returns: list[float] = []
        self._last_returns: deque[float] = deque(maxlen=_COMPARED_EPISODES)
        self._actions: deque[tuple[int, object]] = deque()  # the size and the actions of the latest batches
        self._kept_actions = 0

    def note_batch(self, batch: Batch) -> None:
        if not self._config.source.has_envs:  # then the policy may not have chosen the actions
            return
        self._steps += batch.steps
        returns = [episode.total_reward for episode in batch.episodes]
        self._episodes += len(returns)
        self._first_returns += returns[: _COMPARED_EPISODES - len(self._first_returns)]
        self._last_returns.extend(returns)
        for steps in batch.experience.values():
            if self._lowest_reward >= self._highest_reward:
                self._lowest_reward = min(self._lowest_reward, float(steps.rewards.min()))
                self._highest_reward = max(self._highest_reward, float(steps.rewards.max()))
            self._actions.append((steps.rewards.size, steps.actions))
            self._kept_actions += steps.rewards.size
            while self._kept_actions - self._actions[0][0] >= _RECENT_ACTIONS:
                self._kept_actions -= self._actions.popleft()[0]

    def note_update(self, metrics: Mapping[str, float]) -> None:
        self._updates += 1
        for key, value in metrics.items():
            if (name := key.partition("/")[0]) in _WATCHED_METRICS:
                self._metrics.add(name, value, 1)

    def likeliest_cause(self, found: Comparisons) -> str:
        """Returns a line that says why a run has fallen short, and what to try."""
        cause = next(self._causes(found), None)
        return f"Likeliest cause: {cause}" if cause else f"The metrics show no clear cause. {_CHECK}"

    def caution(self, found: Comparisons) -> str:
        """Returns a line on what may be wrong with a policy that has learned, or an empty string."""
        caution = next(self._of_the_policy(found), None)
        return f"Note: {caution}" if caution else ""

    def _causes(self, found: Comparisons) -> Iterator[str]:
        """Yields each cause for which there is a sign, with the surest first."""
        if self._mean("gradient_steps") == 0:
            if self._waits_for_another_reward:
                yield self._describe_one_reward()
            yield "no gradient step was taken. Raise `steps`, or lower algorithm.learning_starts."
        yield from self._of_the_env(found)
        if self._is_short:
            yield f"the run was too short, with {self._updates:,} update{'s' * (self._updates != 1)}. Raise `steps`."
        yield from self._of_the_updates()
        yield from self._of_the_policy(found)
        yield from self._of_the_scores(found)
        if (explained := self._mean("explained_variance")) < 0.1:
            yield (
                f"the values predicted little of the returns (explained_variance {explained:.2f}). The observation "
                f"may lack what decides the reward, or the rewards may be mostly noise. {_CHECK}"
            )
        if self._config.rule and not self._config.imitates_baseline and self._config.source.has_envs:
            yield "it has not found what the rule knows. Start from that with warm_start=baseline, or raise `steps`."

    def _mean(self, metric: str) -> float:
        """Returns a metric's mean over the updates, or NaN if the algorithm has no such metric."""
        total, count = self._metrics.get(metric, (math.nan, 1))
        return total / count

    @property
    def _is_short(self) -> bool:
        has_few_steps = 0 < self._metrics.total("gradient_steps") < _FEW_GRADIENT_STEPS
        return not self._is_resumed and (self._updates < _FEW_UPDATES or has_few_steps)

    @property
    def _has_one_reward(self) -> bool:
        return self._lowest_reward == self._highest_reward

    @property
    def _waits_for_another_reward(self) -> bool:
        """True if CrossQ is due to learn, and takes no gradient step only because every reward has been the same."""
        algorithms = (self._config.of_policy(name).algorithm for name in self._mapping.learners)
        is_due = all(isinstance(one, CrossQSettings) and self._steps > one.learning_starts for one in algorithms)
        return is_due and self._has_one_reward

    def _describe_one_reward(self) -> str:
        return (
            f"the reward was {amount(self._lowest_reward + 0.0)} at each of {self._steps:,} training steps, so no "
            "action did better than another. Check that the reward is paid; if a goal is rare, also pay for progress "
            "to it."
        )

    def _of_the_env(self, found: Comparisons) -> Iterator[str]:
        returns = {*self._first_returns, *self._last_returns}
        if self._has_one_reward and (self._lowest_reward == 0 or len(returns) <= 1):
            yield self._describe_one_reward()
        if self._mapping.env.is_game and not (self._config.opponents or self._is_short):
            yield (
                "if the agents compete, their mean return cannot show progress. Set evaluation.opponents=random to "
                "score them against a fixed player."
            )
        if found.baseline and not self._config.rule and not any(found.baseline.gains):
            yield (
                "in each episode the policy got the same return as random actions. The env may ignore its action, or "
                f"the reward may not depend on it. {_CHECK}"
            )
        if self._steps and not self._episodes:
            yield (
                f"no training episode ended in {self._steps:,} steps, so training saw few starts. Check `terminated`, "
                "add a time limit, or raise `steps`."
            )

    def _of_the_updates(self) -> Iterator[str]:
        divergence = self._mean("approx_kl")
        if divergence > _LARGE_KL:
            yield f"the updates were too large (approx_kl {divergence:.2g}). Lower algorithm.learning_rate."
        if divergence < _TINY_KL and self._config.algorithm.name == "ppo":
            yield f"the updates hardly moved the policy (approx_kl {divergence:.2g}). Raise algorithm.learning_rate."

    def _of_the_policy(self, found: Comparisons) -> Iterator[str]:
        if len(self._mapping.learners) == 1 and self._kept_actions >= _RECENT_ACTIONS:
            layout = self._mapping.policies[next(iter(self._mapping.learners))].spaces.action
            parts = zip(*(layout.flatten(actions) for _, actions in self._actions), strict=True)
            rows = [
                np.concatenate([array.reshape(-1, leaf.size) for array in part])
                for leaf, part in zip(layout.leaves, parts, strict=True)
            ]
            if constant := _describe_constant(layout.leaves, rows):
                yield constant
        if found.best and found.best.shows_loss:
            yield (
                f"training made the policy worse, from a return of {amount(fmean(found.best.theirs))} at step "
                f"{found.best_steps:,}. That policy is kept, for --best. Try a lower algorithm.learning_rate."
            )

    def _of_the_scores(self, found: Comparisons) -> Iterator[str]:
        start = found.start
        baseline = found.baseline
        if self._has_risen:
            first, last = (amount(fmean(returns)) for returns in self._early_and_late_returns)
            rise = f"training's return rose from {first} to {last}"
            settings = self._config.evaluation
            if settings.env or settings.env_kwargs or settings.env_wrappers is not None:
                yield f"{rise}, but that did not carry over to the evaluation's env. Train on more varied envs."
        if start and baseline and baseline.shows_gain and not start.shows_loss:
            yield "its start was already about this good, so there may be little left to gain."
        undecided = [one for one in (start, baseline) if one and not (one.shows_gain or one.shows_loss)]
        if self._has_risen and undecided:
            yield f"the score is too noisy to show a gain, though {rise}. Raise evaluation.episodes, or `steps`."
        if any(len(one.ours) == 1 for one in undecided):
            yield "one episode cannot show a gain. Raise evaluation.episodes."

    @property
    def _early_and_late_returns(self) -> tuple[list[float], list[float]]:
        count = min(self._episodes // 2, _COMPARED_EPISODES)
        return self._first_returns[:count], list(self._last_returns)[-count:]

    @property
    def _has_risen(self) -> bool:
        """True if the latest training episodes have clearly higher returns than the first."""
        first, last = self._early_and_late_returns
        count = len(first)
        return count >= 10 and fmean(last) - fmean(first) > 3 * math.sqrt((variance(first) + variance(last)) / count)


def _describe_constant(leaves: Sequence[Leaf], actions: Sequence[np.ndarray]) -> str:
    """Returns a remark if the `[steps, size]` actions were nearly always one choice or at a bound, or else ""."""
    shares = []
    values = []
    for leaf, rows in zip(leaves, actions, strict=True):
        if isinstance(leaf.space, Box):
            margin = 0.002 * centre_and_radius(leaf)[1] * is_bounded(leaf)
            low, high = leaf.space.low.ravel(), leaf.space.high.ravel()
            rows = np.where(rows <= low + margin, low, np.where(rows >= high - margin, high, rows))
        else:
            rows = rows + np.ravel(getattr(leaf.space, "start", 0))
        middle = np.sort(rows, axis=0)[len(rows) // 2]
        shares.append((rows == middle).all(1).mean())
        values += middle.tolist()
    if min(shares) < _NEARLY_ALWAYS:
        return ""
    action = ", ".join(map(amount, values[:8])) + ", ..." * (len(values) > 8)
    said = f"the policy is nearly a constant: {min(shares):.0%} of its last {len(actions[0]):,} actions were {action}"
    if any(isinstance(leaf.space, Box) for leaf in leaves):
        return (
            f"{said}, at a bound of the action space. If good actions fill only a small part of that space, narrow its "
            "bounds, or start from a rule with `baseline` and warm_start=baseline."
        )
    return f"{said}. If that is not right, explore more, and check that the observation shows when to act otherwise."

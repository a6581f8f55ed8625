"""Says whether a run has learned, from how its final policy compares with its start and its baseline."""

from dataclasses import dataclass
from statistics import fmean

from tfdist.reporting.progress import amount
from tfdist.sampling.evaluation import lower_bound, upper_bound

_RISK_ON_EACH_SIDE = 0.025


@dataclass(frozen=True)
class Comparison:
    """The returns of a run's final policy (`ours`) and of another player, on episodes with the same seeds."""

    ours: tuple[float, ...]
    theirs: tuple[float, ...]

    @property
    def gains(self) -> list[float]:
        return [ours - theirs for ours, theirs in zip(self.ours, self.theirs, strict=True)]

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% confidence interval of the mean gain. It has no bounds if there is only one episode."""
        return lower_bound(self.gains, _RISK_ON_EACH_SIDE), upper_bound(self.gains, _RISK_ON_EACH_SIDE)

    @property
    def shows_gain(self) -> bool:
        return self.interval[0] > 0

    @property
    def shows_loss(self) -> bool:
        return self.interval[1] < 0

    def describe(self, other: str) -> str:
        """Returns a line with both mean returns, and their difference with its interval. `other` names the player."""
        text = f"Return {amount(fmean(self.ours))}, against {amount(fmean(self.theirs))} for {other} on the same"
        if len(self.ours) == 1:
            return f"{text} episode."
        gain, low, high = ("+" * (number > 0) + amount(number + 0.0) for number in (fmean(self.gains), *self.interval))
        return f"{text} {len(self.ours):,} episodes: {gain} (95% interval {low} to {high})."


@dataclass(frozen=True, kw_only=True)
class Comparisons:
    """How a run's final policy compares with its first policy, its baseline and its best policy, where known."""

    start: Comparison | None = None
    baseline: Comparison | None = None
    best: Comparison | None = None
    best_steps: int = 0
    has_crashed: bool = False
    """True if some of the final policy's episodes ended in a crash, so that its returns are only the survivors'."""

    def has_learned(self, has_rule: bool) -> bool | None:
        """Returns whether the policy is shown to beat its start, and a random baseline. None means it is not known."""
        needed = [one for one in (self.start, None if has_rule else self.baseline) if one]
        if not all(one.shows_gain for one in needed):
            return False
        return True if self.start and not self.has_crashed else None

    def falls_short(self, has_rule: bool) -> bool:
        """Returns True if the run is not shown to have learned, or if its baseline is shown to be better."""
        return self.has_learned(has_rule) is False or bool(self.baseline and self.baseline.shows_loss)

    def describe(self, has_rule: bool) -> list[str]:
        """Returns a sentence that says whether the run has learned, and then a line for each comparison."""
        others = (("its start", self.start), (baseline_name(has_rule), self.baseline))
        lines = [f"  {comparison.describe(name)}" for name, comparison in others if comparison]
        return [self._headline(has_rule), *lines] if lines else []

    def _headline(self, has_rule: bool) -> str:
        baseline = self.baseline
        if self.start and not self.start.shows_gain:
            return "The run did not learn, as far as its evaluation can show."
        if baseline and not has_rule and not baseline.shows_gain:
            return "The run did not learn to beat random actions, as far as its evaluation can show."
        if self.has_crashed:
            return "It is not known whether the run learned, since its score leaves out episodes that crashed."
        if not (baseline and has_rule):
            return "The run learned." if self.start else "The policy beats random actions."
        result = "beats" if baseline.shows_gain else "is worse than" if baseline.shows_loss else "is not shown to beat"
        joint = "and" if baseline.shows_gain else "but"
        return f"{f'The run learned, {joint} its' if self.start else 'The'} policy {result} its baseline."


def baseline_name(has_rule: bool) -> str:
    """Returns what a message calls the baseline, which is the user's rule or else random actions."""
    return "its baseline" if has_rule else "random actions"

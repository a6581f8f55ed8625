"""Plans an evaluation's episodes, and decides from them: greedy or sampled actions, the best policy, and when to stop.

Policies are compared on episodes with fixed seeds (the scenarios), so none wins by an easier draw. A winner has still
had some luck. So a score that is reported as final, or that stops the run, comes from fresh episodes.
"""

import dataclasses
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple, TypeAlias, TypeVar

from tfdist.config.schema import Config
from tfdist.config.sections import USUAL_EPISODES
from tfdist.config.values import DEFAULT_STEPS
from tfdist.core.snapshot import Snapshot
from tfdist.reporting.statistics import RECENT_EPISODES
from tfdist.sampling.evaluation import Played, lower_bound, standard_error, upper_bound
from tfdist.sampling.sampler import EpisodeRequest
from tfdist.training.evaluation_schedule import DueEvaluation, TrainingProgress

T = TypeVar("T")
Playing: TypeAlias = Generator[EpisodeRequest, Played, T]
"""The type of a generator that yields requests for evaluation episodes, and is sent the episodes that were played."""

_RISK = 0.05
"""The accepted chance that luck alone makes one policy look better, or ever stops a run at `stop_at_return`."""

# Each use of episodes has seeds of its own. The small numbers seed the workers.
_FINAL, _SCENARIOS, _GOAL, _MODES = range(2**32, 2**32 + 4)

_NOISY_EPISODES = 30
_LEAST_GAMES = 20
_MOST_EPISODES = 1000
_FINAL_SHARE = 1 / 20
"""The share of a run's steps that its final evaluation may take, where episodes are short."""
_GAMES_SHARE = 1 / 200
_LEAST_GAME_STEPS = 1000
"""The lower limit on the budget of env steps from which an evaluation against opponents gets its number of games."""
_NOT_PLAYED = Played(())


@dataclass(frozen=True)
class Candidate:
    """A policy version under evaluation, with the choice of whether it acts greedily or samples its actions."""

    snapshot: Snapshot
    deterministic: bool
    training: TrainingProgress
    on_scenarios: Played = _NOT_PLAYED
    """The episodes that this policy played on the fixed evaluation seeds. A policy just read from disk has none."""


class Assessment(NamedTuple):
    """The findings of one evaluation: the policy's score, any new best policy, and any check of `stop_at_return`."""

    candidate: Candidate
    played: Played
    """The episodes that give the reported score. They have fixed seeds or, for the final policy, new ones."""
    best: tuple[Candidate, Played] | None
    """The run's best policy with its scored episodes, or None if this evaluation has changed neither."""
    goal_check: Played | None
    """The episodes with new seeds that were played to confirm that the policy has reached `stop_at_return`, if any."""


@dataclass
class ScorerCounts:
    """The counts that evaluation keeps across resumes, such as the episodes and steps that it has played."""

    episodes_played: int = 0
    steps_played: int = 0
    goal_checks: int = 0
    games: int | None = None
    """The number of games in each evaluation against opponents, once their length has been measured."""


class Scorer:
    """Scores policies without playing them itself: `assess` yields requests for episodes, and is sent the results."""

    def __init__(self, config: Config, deterministic: bool, turn: int = 1) -> None:
        """Makes a scorer. It rounds episode counts to multiples of `turn`, so each env and side plays equally often."""
        self._config = config
        self._settings = config.evaluation
        self._turn = turn
        self._chooses_mode = fixed_mode(config) is None
        self.deterministic = deterministic
        """True if the policy that was evaluated last is greedy, and False if it samples."""
        self.best: Candidate | None = None
        self.has_reached_goal = False
        self.final_reaches_goal = False
        """True if the final policy's own score shows that it reaches `stop_at_return`, too late to stop the run."""
        self.counts = ScorerCounts()
        self._latest: Candidate | None = None
        self._lowest_return = 0.0

    def assess(self, due: DueEvaluation) -> Playing[Assessment]:
        if self._latest and self._latest.snapshot is due.snapshot and not due.is_final:
            return Assessment(self._latest, self._latest.on_scenarios, None, None)
        candidate = yield from self._in_better_mode(due)
        played = candidate.on_scenarios
        goal_check = None
        is_best = False
        if not self.has_reached_goal:  # the policy that has reached it stays the best
            goal_check = None if due.is_final else (yield from self._check_goal(candidate, due.number))
            is_best = self.has_reached_goal or (yield from self._beats_best(candidate))
        best = (candidate, played) if is_best else None
        self.best = candidate if is_best else self.best
        if due.is_final:
            count = self._final_count(played, due.training)
            played = yield from self._play_final(candidate, count, due)
            if (goal := self._config.stop_at_return) is not None:
                self.final_reaches_goal = self.is_whole(played) and lower_bound(self._counted(played), _RISK) >= goal
            if self.best:
                best = self.best, played if is_best else (yield from self._play_final(self.best, count, due))
        self._latest = candidate
        self.deterministic = candidate.deterministic
        return Assessment(candidate, played, best, goal_check)

    def is_whole(self, played: Played) -> bool:
        """Returns whether a score is comparable with others: no episode was cut off, or the user set the limit."""
        return not played.capped_episodes or self._settings.max_episode_steps is not None

    # The mode

    def _in_better_mode(self, due: DueEvaluation) -> Playing[Candidate]:
        first = Candidate(due.snapshot, self._chooses_mode or self.deterministic, due.training)
        first = yield from self._with_scenarios(first)
        if not (self._chooses_mode and self._may_sample_better(first.on_scenarios, due)):
            return first
        sampling = yield from self._with_scenarios(dataclasses.replace(first, deterministic=False))
        gains = _gains(sampling.on_scenarios, first.on_scenarios)
        count = self._final_count(first.on_scenarios, due.training)
        is_open = lower_bound(gains, _RISK) < 0 < upper_bound(gains, _RISK)
        if due.is_final and is_open and count > len(gains):
            seed = (self._config.seed, _MODES, due.number)
            gains = _gains((yield from self._play(sampling, count, seed)), (yield from self._play(first, count, seed)))
        return sampling if _are_shown(gains) else first

    def _may_sample_better(self, greedy: Played, due: DueEvaluation) -> bool:
        """Returns whether to evaluate sampled actions too, because they may score higher than the greedy ones did."""
        sampled = due.training.recent_return
        if not self.deterministic or (due.is_final and (sampled is None or not due.training.env_is_slow)):
            return True
        return sampled is not None and sampled > greedy.mean_return + (standard_error(greedy.returns) or 0)

    # The goal

    def _check_goal(self, candidate: Candidate, number: int) -> Playing[Played | None]:
        """If a score reaches `stop_at_return`, plays new episodes, and sets `has_reached_goal` if they confirm it."""
        goal = self._config.stop_at_return
        played = candidate.on_scenarios
        if goal is None or not self._may_reach(played, goal):
            return None
        self.counts.goal_checks += 1
        count = len(played.episodes)
        seed = (self._config.seed, _GOAL, number)
        fresh = yield from self._play(candidate, count, seed)
        missing = min(3 * count, _NOISY_EPISODES) - count
        if missing > 0 and self._may_reach(fresh, goal):
            fresh += yield from self._play(candidate, self._in_whole_turns(missing), (*seed, 1))
        risk = _risk_of_check(self.counts.goal_checks)
        self.has_reached_goal = self._may_reach(fresh, goal) and lower_bound(self._counted(fresh), risk) >= goal
        return fresh

    def _may_reach(self, played: Played, goal: float) -> bool:
        return self.is_whole(played) and fmean(self._counted(played)) >= goal

    # The best policy

    def _beats_best(self, candidate: Candidate) -> Playing[bool]:
        """Returns whether a policy is at least as good as the best so far."""
        ours = candidate.on_scenarios
        if not self.is_whole(ours) or self.best is None:
            return self.is_whole(ours)
        if self.best.on_scenarios is _NOT_PLAYED:
            self.best = yield from self._with_scenarios(self.best, candidate.training.longest_episode)
        theirs = self.best.on_scenarios
        if not self.is_whole(theirs):
            return True
        if self._config.self_play and self._settings.opponents is None:
            return (yield from self._wins_duel(candidate, self.best, _gains(theirs, ours)))
        return fmean(self._counted(ours)) >= fmean(self._counted(theirs))

    def _wins_duel(self, candidate: Candidate, best: Candidate, lead_against_random: Sequence[float]) -> Playing[bool]:
        """Returns whether `candidate` should replace `best` in self-play: yes, unless games show that it is worse."""
        rivals = (best.snapshot, candidate.snapshot)  # games against a random player hardly separate good policies
        count = len(lead_against_random) + -len(lead_against_random) % (len(rivals) * self._turn)
        longest = candidate.training.longest_episode
        ours = yield from self._play(candidate, count, self._scenario_seed, rivals=rivals)
        theirs = yield from self._play(best, count, self._scenario_seed, rivals=rivals, longest_episode=longest)
        lead = _gains(theirs, ours) if self.is_whole(ours) and self.is_whole(theirs) else [0.0]
        return not (_are_shown(lead) or (_are_shown(lead_against_random) and fmean(lead) >= 0))

    def _counted(self, played: Played) -> list[float]:
        """Lists the episodes' returns, and for each crashed episode the lowest return seen, or 0 if that is lower."""
        return [*played.returns, *[self._lowest_return] * played.crashed_episodes]

    # Playing

    @property
    def _scenario_seed(self) -> tuple[int, ...]:
        return self._config.seed if self._settings.seed is None else self._settings.seed, _SCENARIOS

    def _with_scenarios(self, candidate: Candidate, longest_episode: int = 0) -> Playing[Candidate]:
        count = self._settings.episodes or (self.counts.games if self._config.opponents else USUAL_EPISODES)
        if count is None:
            trial = yield from self._play(candidate, _LEAST_GAMES, self._scenario_seed)
            steps = max((self._config.steps or DEFAULT_STEPS) * _GAMES_SHARE, _LEAST_GAME_STEPS)
            count = self.counts.games = max(_episodes_in(steps, trial), _LEAST_GAMES)
        count = max(count, self._turn) if self._settings.episodes else self._in_whole_turns(count)
        played = yield from self._play(candidate, count, self._scenario_seed, longest_episode=longest_episode)
        return dataclasses.replace(candidate, on_scenarios=played)

    def _final_count(self, on_scenarios: Played, training: TrainingProgress) -> int:
        """Returns the number of episodes for the final score. It is fixed beforehand, so their mean is unbiased."""
        count = len(on_scenarios.episodes)
        if self._settings.episodes:
            return count
        if len(set(on_scenarios.returns)) > 1 and not training.env_is_slow:
            count = max(count, _NOISY_EPISODES)
        return self._in_whole_turns(max(count, _episodes_in(training.steps * _FINAL_SHARE, on_scenarios)))

    def _in_whole_turns(self, count: int) -> int:
        return count + -count % self._turn

    def _play_final(self, candidate: Candidate, count: int, due: DueEvaluation) -> Playing[Played]:
        return self._run(final_request(self._config, candidate, count, due.number, due.training.longest_episode))

    def _play(self, candidate: Candidate, count: int, seed: tuple[int, ...], **options: Any) -> Playing[Played]:
        return self._run(_request(self._config, candidate, count, seed, **options))

    def _run(self, request: EpisodeRequest) -> Playing[Played]:
        played = yield from self.counting(request)
        self._lowest_return = min(self._lowest_return, *played.returns)
        return played

    def counting(self, request: EpisodeRequest) -> Playing[Played]:
        """Has the episodes of a request played, and adds them to the cost of the run's evaluations."""
        played = yield request
        self.counts.episodes_played += len(played.episodes)
        self.counts.steps_played += sum(episode.length for episode in played.episodes)
        return played

    def scenario_request(self, candidate: Candidate) -> EpisodeRequest:
        """Returns the request for the episodes with fixed seeds that a policy has already played."""
        return _request(self._config, candidate, len(candidate.on_scenarios.episodes), self._scenario_seed)


def fixed_mode(config: Config) -> bool | None:
    """Returns True if the settings make the policy greedy, False if it samples, and None if evaluations decide."""
    if config.evaluation and config.evaluation.deterministic is not None:
        return bool(config.evaluation.deterministic)
    return False if config.self_play else None


def final_request(config: Config, candidate: Candidate, count: int, number: int, longest: int) -> EpisodeRequest:
    """Returns the request for the episodes of a final evaluation. Their seeds depend on the evaluation's `number`."""
    return _request(config, candidate, count, (config.seed, _FINAL, number), longest, first_env=number * count)


def _request(
    config: Config, candidate: Candidate, count: int, seed: tuple[int, ...], longest_episode: int = 0, **options: Any
) -> EpisodeRequest:
    return EpisodeRequest(
        snapshot=candidate.snapshot,
        deterministic=candidate.deterministic,
        episodes=count,
        seed=seed,
        max_steps=config.evaluation.max_episode_steps,
        longest_episode=max(longest_episode, candidate.training.longest_episode),
        **options,
    )


def training_shows_goal(recent_returns: Sequence[float], episodes: int, goal: float) -> bool:
    """Returns whether a lower confidence bound on the mean of the last 100 training returns reaches `goal`."""
    if len(recent_returns) < RECENT_EPISODES or fmean(recent_returns) < goal:
        return False
    # A run may look after every episode. So each hundred episodes count as one check, whose risk they share.
    risk = _risk_of_check(max(episodes // RECENT_EPISODES, 1)) / RECENT_EPISODES
    return lower_bound(recent_returns, risk) >= goal


def _risk_of_check(number: int) -> float:
    """Returns the chance of a false pass allowed to the nth check of `stop_at_return`. All add up to `_RISK`."""
    return _RISK / (number * (number + 1))


def _episodes_in(steps: float, played: Played) -> int:
    return min(int(steps / played.mean_length), _MOST_EPISODES)


def _gains(ours: Played, theirs: Played) -> list[float]:
    """Returns the difference in return, `ours` minus `theirs`, for each episode that two policies have both played."""
    return [first - second for first, second in zip(ours.returns, theirs.returns, strict=True)]


def _are_shown(gains: Sequence[float]) -> bool:
    return lower_bound(gains, _RISK) > 0

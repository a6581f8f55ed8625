"""Decides which episodes an evaluation plays, and what they show: the better mode, the best policy, and the goal.

Policies are compared on the run's fixed scenarios, so none wins by an easier draw. The winner of a comparison has still
had some luck. So a score that is reported as final, or that stops the run, comes from fresh episodes.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple, TypeAlias, TypeVar

from tfdist.config.schema import Config
from tfdist.config.sections import USUAL_EPISODES
from tfdist.config.values import DEFAULT_STEPS
from tfdist.core.snapshot import Snapshot
from tfdist.sampling.evaluation import Played, lower_bound, standard_error, upper_bound
from tfdist.sampling.sampler import EpisodeRequest
from tfdist.training.evaluation_schedule import DueEvaluation, TrainingProgress

T = TypeVar("T")
Playing: TypeAlias = Generator[EpisodeRequest, Played, T]
"""A calculation that yields requests for episodes, and is sent the result of each."""

_RISK = 0.05
"""The chance that luck alone shows one policy to be better, or that it ever stops a run."""

# Each use of episodes has seeds of its own. The small numbers seed the workers.
_FINAL, _SCENARIOS, _GOAL, _MODES = range(2**32, 2**32 + 4)

_NOISY_EPISODES = 30
_LEAST_GAMES = 20
_MOST_EPISODES = 1000
_FINAL_SHARE = 1 / 20
"""Where episodes are short, the final score takes as many as fit into this share of the run's steps."""
_GAMES_SHARE = 1 / 200
_LEAST_GAME_STEPS = 1000
"""An evaluation against opponents takes that share of the run's steps, and at least this many."""


@dataclass(frozen=True)
class Candidate:
    """A policy, in the mode in which it is scored and served."""

    snapshot: Snapshot
    deterministic: bool
    training: TrainingProgress
    on_scenarios: Played | None = None
    """None for an earlier start's best policy. The env may have changed, so that has to play them again."""


class Assessment(NamedTuple):
    """What one evaluation has found."""

    candidate: Candidate
    played: Played
    """The fixed scenarios or, for the final policy, fresh episodes."""
    best: tuple[Candidate, Played] | None
    """The best policy with its score, if either is new."""
    goal_check: Played | None
    """The fresh episodes that were played because the fixed scenarios had reached `stop_at_return`."""


class Scorer:
    """A plain state machine. `assess` says which episodes to play, and whoever drives it has them played."""

    def __init__(self, config: Config, deterministic: bool, turn: int = 1) -> None:
        """`turn` is the number of episodes in which each listed env, and each seat against each opponent, plays."""
        self._config = config
        self._settings = config.evaluation
        self._turn = turn
        self._chooses_mode = fixed_mode(config) is None
        self.deterministic = deterministic
        """The mode of the latest policy that was evaluated."""
        self.best: Candidate | None = None
        self.has_reached_goal = False
        self.episodes_played = 0
        self.steps_played = 0
        self._goal_checks = 0
        self._games: int | None = None
        self._latest: Candidate | None = None
        self._lowest_return = 0.0

    def state(self) -> dict[str, Any]:
        return {
            "episodes_played": self.episodes_played,
            "steps_played": self.steps_played,
            "goal_checks": self._goal_checks,
            "games": self._games,
        }

    def resume(self, state: Mapping[str, Any]) -> None:
        self.episodes_played = state.get("episodes_played", 0)
        self.steps_played = state.get("steps_played", 0)
        self._goal_checks = state.get("goal_checks", 0)
        self._games = state.get("games")

    def assess(self, due: DueEvaluation) -> Playing[Assessment]:
        if self._latest and self._latest.snapshot is due.snapshot and not due.is_final:
            assert self._latest.on_scenarios
            return Assessment(self._latest, self._latest.on_scenarios, None, None)
        candidate = yield from self._in_better_mode(due)
        played = candidate.on_scenarios
        assert played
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
            if self.best:
                best = self.best, played if is_best else (yield from self._play_final(self.best, count, due))
        self._latest = candidate
        self.deterministic = candidate.deterministic
        return Assessment(candidate, played, best, goal_check)

    def is_whole(self, played: Played) -> bool:
        """Says whether a score may be ranked. A cap that the user has set is the horizon that they want scored."""
        return not played.capped_episodes or self._settings.max_episode_steps is not None

    # The mode

    def _in_better_mode(self, due: DueEvaluation) -> Playing[Candidate]:
        first = Candidate(due.snapshot, self._chooses_mode or self.deterministic, due.training)
        first = yield from self._with_scenarios(first)
        assert first.on_scenarios
        if not (self._chooses_mode and self._may_sample_better(first.on_scenarios, due)):
            return first
        sampling = yield from self._with_scenarios(dataclasses.replace(first, deterministic=False))
        assert sampling.on_scenarios
        gains = _gains(sampling.on_scenarios, first.on_scenarios)
        count = self._final_count(first.on_scenarios, due.training)
        is_open = lower_bound(gains, _RISK) < 0 < upper_bound(gains, _RISK)
        if due.is_final and is_open and count > len(gains):
            seed = (self._config.seed, _MODES, due.number)
            gains = _gains((yield from self._play(sampling, count, seed)), (yield from self._play(first, count, seed)))
        return sampling if _are_shown(gains) else first

    def _may_sample_better(self, greedy: Played, due: DueEvaluation) -> bool:
        """Training samples its actions, so its returns tell at no cost whether that mode is worth trying."""
        sampled = due.training.recent_return
        if not self.deterministic or (due.is_final and (sampled is None or not due.training.env_is_slow)):
            return True
        return sampled is not None and sampled > greedy.mean_return + (standard_error(greedy.returns) or 0)

    # The goal

    def _check_goal(self, candidate: Candidate, number: int) -> Playing[Played | None]:
        """Sets `has_reached_goal` if fresh episodes show it. The risks of all of a run's checks add up to `_RISK`."""
        goal = self._config.stop_at_return
        played = candidate.on_scenarios
        assert played
        if goal is None or not self._may_reach(played, goal):
            return None
        self._goal_checks += 1
        count = len(played.episodes)
        seed = (self._config.seed, _GOAL, number)
        fresh = yield from self._play(candidate, count, seed)
        missing = min(3 * count, _NOISY_EPISODES) - count
        if missing > 0 and self._may_reach(fresh, goal):
            fresh += yield from self._play(candidate, self._in_whole_turns(missing), (*seed, 1))
        risk = _RISK / (self._goal_checks * (self._goal_checks + 1))
        self.has_reached_goal = self._may_reach(fresh, goal) and lower_bound(self._counted(fresh), risk) >= goal
        return fresh

    def _may_reach(self, played: Played, goal: float) -> bool:
        return self.is_whole(played) and fmean(self._counted(played)) >= goal

    # The best policy

    def _beats_best(self, candidate: Candidate) -> Playing[bool]:
        """Compares a policy with the best so far. The later one wins a tie."""
        ours = candidate.on_scenarios
        assert ours
        if not self.is_whole(ours) or self.best is None:
            return self.is_whole(ours)
        if self.best.on_scenarios is None:
            self.best = yield from self._with_scenarios(self.best, candidate.training.longest_episode)
        theirs = self.best.on_scenarios
        assert theirs
        if not self.is_whole(theirs):
            return True
        if self._config.self_play and self._settings.opponents is None:
            return (yield from self._wins_duel(candidate, self.best, _gains(theirs, ours)))
        return fmean(self._counted(ours)) >= fmean(self._counted(theirs))

    def _wins_duel(self, candidate: Candidate, best: Candidate, lead_against_random: Sequence[float]) -> Playing[bool]:
        """A random player tells good policies poorly apart, so each of the two also plays against both of them."""
        rivals = (best.snapshot, candidate.snapshot)
        count = len(lead_against_random) + -len(lead_against_random) % (len(rivals) * self._turn)
        longest = candidate.training.longest_episode
        ours = yield from self._play(candidate, count, self._scenario_seed, rivals=rivals)
        theirs = yield from self._play(best, count, self._scenario_seed, rivals=rivals, longest_episode=longest)
        lead = _gains(theirs, ours) if self.is_whole(ours) and self.is_whole(theirs) else [0.0]
        return not (_are_shown(lead) or (_are_shown(lead_against_random) and fmean(lead) >= 0))

    def _counted(self, played: Played) -> list[float]:
        """Returns the returns to judge by. A crashed episode has the lowest one seen, or 0 if that is lower."""
        return [*played.returns, *[self._lowest_return] * played.crashed_episodes]

    # Playing

    @property
    def _scenario_seed(self) -> tuple[int, ...]:
        return self._config.seed if self._settings.seed is None else self._settings.seed, _SCENARIOS

    def _with_scenarios(self, candidate: Candidate, longest_episode: int = 0) -> Playing[Candidate]:
        count = self._settings.episodes or (self._games if self._config.opponents else USUAL_EPISODES)
        if count is None:
            trial = yield from self._play(candidate, _LEAST_GAMES, self._scenario_seed)
            steps = max((self._config.steps or DEFAULT_STEPS) * _GAMES_SHARE, _LEAST_GAME_STEPS)
            count = self._games = max(_episodes_in(steps, trial), _LEAST_GAMES)
        count = max(count, self._turn) if self._settings.episodes else self._in_whole_turns(count)
        played = yield from self._play(candidate, count, self._scenario_seed, longest_episode=longest_episode)
        return dataclasses.replace(candidate, on_scenarios=played)

    def _final_count(self, on_scenarios: Played, training: TrainingProgress) -> int:
        """Returns the number of fresh episodes. It does not depend on those episodes, which would bias their mean."""
        count = len(on_scenarios.episodes)
        if self._settings.episodes:
            return count
        if len(set(on_scenarios.returns)) > 1 and not training.env_is_slow:
            count = max(count, _NOISY_EPISODES)
        return self._in_whole_turns(max(count, _episodes_in(training.steps * _FINAL_SHARE, on_scenarios)))

    def _in_whole_turns(self, count: int) -> int:
        return count + -count % self._turn

    def _play_final(self, candidate: Candidate, count: int, due: DueEvaluation) -> Playing[Played]:
        longest = due.training.longest_episode
        return self._run(final_request(self._config, candidate, count, due.number, longest))

    def _play(
        self,
        candidate: Candidate,
        count: int,
        seed: tuple[int, ...],
        *,
        rivals: tuple[Snapshot, ...] = (),
        longest_episode: int = 0,
    ) -> Playing[Played]:
        request = EpisodeRequest(
            snapshot=candidate.snapshot,
            deterministic=candidate.deterministic,
            episodes=count,
            seed=seed,
            max_steps=self._settings.max_episode_steps,
            longest_episode=max(longest_episode, candidate.training.longest_episode),
            rivals=rivals,
        )
        return self._run(request)

    def _run(self, request: EpisodeRequest) -> Playing[Played]:
        played = yield request
        self.episodes_played += len(played.episodes)
        self.steps_played += sum(episode.length for episode in played.episodes)
        self._lowest_return = min(self._lowest_return, *played.returns)
        return played


def fixed_mode(config: Config) -> bool | None:
    """Returns whether the run's policy is greedy, if the settings decide that. Otherwise its evaluations do."""
    if config.evaluation and config.evaluation.deterministic is not None:
        return bool(config.evaluation.deterministic)
    return False if config.self_play else None


def final_request(config: Config, candidate: Candidate, count: int, number: int, longest: int) -> EpisodeRequest:
    """Returns the request for a final score. `number` is the evaluation's, so a longer run gets other episodes."""
    return EpisodeRequest(
        snapshot=candidate.snapshot,
        deterministic=candidate.deterministic,
        episodes=count,
        seed=(config.seed, _FINAL, number),
        first_env=number * count,
        max_steps=config.evaluation.max_episode_steps,
        longest_episode=longest,
    )


def _episodes_in(steps: float, played: Played) -> int:
    return min(int(steps / played.mean_length), _MOST_EPISODES)


def _gains(ours: Played, theirs: Played) -> list[float]:
    """Returns how much more one policy got than another, in each of the episodes that both have played."""
    return [first - second for first, second in zip(ours.returns, theirs.returns, strict=True)]


def _are_shown(gains: Sequence[float]) -> bool:
    return lower_bound(gains, _RISK) > 0

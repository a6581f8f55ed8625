"""The state machine that scores policies, driven by simulated episodes whose true means are known."""

import numpy as np
import pytest

import tfdist
from tfdist.core.events import Episode
from tfdist.core.snapshot import Snapshot
from tfdist.sampling.evaluation import EvaluationProgress, Played, lower_bound, upper_bound
from tfdist.sampling.sampler import EpisodeRequest
from tfdist.training.evaluation_schedule import DueEvaluation, TrainingProgress
from tfdist.training.scoring import Scorer, training_shows_goal

SNAPSHOTS = [Snapshot.pack("", version, [], []) for version in range(11)]


class Run:
    """`returns` takes a request, and gives one return for each of its episodes, or a whole `Played`."""

    def __init__(self, returns, length=1000, **settings):
        config = tfdist.Config(**{"env": "X", "steps": 100_000, "evaluation": True, **settings})
        self.scorer = Scorer(config, not config.self_play)
        self.returns = returns
        self.length = length
        self.requests = []

    def assess(self, version, is_final=False, **training):
        due = DueEvaluation(version, SNAPSHOTS[version], TrainingProgress(version * 10_000, 0, **training), is_final)
        assessment = self.scorer.assess(due)
        try:
            request = next(assessment)
            while True:
                self.requests.append(request)
                found = self.returns(request)
                request = assessment.send(found if isinstance(found, Played) else played(found, self.length))
        except StopIteration as end:
            return end.value

    def to_the_end(self):
        for version in range(10):
            self.assess(version)
        return self.assess(10, is_final=True)


def played(returns, length=1, **counts):
    return Played([Episode(float(value), length, 0) for value in returns], **counts)


def luck(request, shared):
    """Returns noise with a mean of 0. The `shared` part of its variance is the scenario's, whoever plays that."""
    scenarios = np.random.default_rng(request.seed).normal(size=request.episodes)
    own = np.random.default_rng([*request.seed, request.snapshot.version + 1, request.deterministic + 1])
    return 100 * (shared**0.5 * scenarios + (1 - shared) ** 0.5 * own.normal(size=request.episodes))


@pytest.fixture(
    scope="module", params=[(0, None), pytest.param((0.5, None), marks=pytest.mark.slow), (1, None), (0.5, 10)], ids=str
)
def equal_policies(request):
    """200 runs in which every policy's true mean is 0, with the goal just above that."""
    shared, episodes = request.param
    settings = {"stop_at_return": 0.01, "evaluation": {"episodes": episodes}}
    runs = [Run(lambda asked: luck(asked, shared), seed=seed, **settings) for seed in range(200)]
    return [(run, run.to_the_end()) for run in runs]


def holds_zero(score):
    return lower_bound(score.returns, 0.025) <= 0 <= upper_bound(score.returns, 0.025)


def test_luck_stops_at_most_17_of_200_runs(equal_policies):
    assert sum(run.scorer.has_reached_goal for run, _ in equal_policies) <= 17


def test_the_final_scores_interval_holds_the_truth_in_180_of_200_runs(equal_policies):
    assert sum(holds_zero(verdict.played) for _, verdict in equal_policies) >= 180


def test_the_best_policys_interval_holds_the_truth_in_180_of_200_runs(equal_policies):
    assert sum(holds_zero(verdict.best[1]) for _, verdict in equal_policies) >= 180


def test_luck_seldom_makes_a_policy_sample(equal_policies):
    assert sum(not verdict.candidate.deterministic for _, verdict in equal_policies) <= 30


def stops_in_training(returns, goal):
    return any(training_shows_goal(returns[end - 100 : end], end, goal) for end in range(100, len(returns) + 1, 20))


def test_luck_in_training_stops_at_most_2_of_40_runs():
    runs = np.random.default_rng(0).normal(size=(40, 600)).tolist()
    assert sum(stops_in_training(returns, 0.01) for returns in runs) <= 2


@pytest.mark.parametrize(("episodes", "stops"), [(99, False), (100, True)])
def test_training_reaches_an_envs_maximum_only_with_100_episodes(episodes, stops):
    assert training_shows_goal([500.0] * episodes, episodes, 500) == stops


def test_a_noisy_policy_that_is_above_the_goal_stops_the_run():
    runs = [Run(lambda asked: 80 + luck(asked, 0.5), seed=seed, stop_at_return=0) for seed in range(20)]
    for run in runs:
        run.to_the_end()
    assert all(run.scorer.has_reached_goal for run in runs)


def test_a_goal_that_is_the_envs_maximum_stops_the_run():
    run = Run(lambda asked: [500] * asked.episodes, stop_at_return=500)
    run.assess(1)
    assert run.scorer.has_reached_goal


def test_the_policy_that_reached_the_goal_stays_the_best():
    run = Run(lambda asked: [asked.snapshot.version] * asked.episodes, stop_at_return=3)
    assert run.to_the_end().best[0].snapshot.version == 3


def test_the_best_is_not_the_policy_with_the_easiest_episodes():
    run = Run(lambda asked: luck(asked, 1) - abs(asked.snapshot.version - 4))
    assert run.to_the_end().best[0].snapshot.version == 4


@pytest.mark.parametrize(("evaluation", "are_the_same"), [({}, False), ({"seed": 5}, True)])
def test_the_scenarios_follow_the_seed_unless_they_have_their_own(evaluation, are_the_same):
    runs = [Run(lambda asked: luck(asked, 1), seed=seed, evaluation=evaluation) for seed in (1, 2)]
    assert (runs[0].assess(1).played.returns == runs[1].assess(2).played.returns) == are_the_same


def by_mode(greedy, sampled):
    return lambda asked: luck(asked, 0.99) + (greedy if asked.deterministic else sampled)


@pytest.mark.parametrize(
    ("sampled", "settings", "is_greedy"),
    [
        (50, {}, False),
        (-50, {}, True),
        (50, {"evaluation": {"deterministic": True}}, True),
        (-50, {"self_play": True}, False),
    ],
)
def test_the_final_policy_has_the_better_mode_unless_the_settings_decide(sampled, settings, is_greedy):
    assert Run(by_mode(0, sampled), **settings).to_the_end().candidate.deterministic == is_greedy


@pytest.mark.parametrize(("training_return", "episodes"), [(-200, 10), (200, 20)])
def test_sampling_is_tried_in_mid_run_only_if_training_scores_better(training_return, episodes):
    run = Run(by_mode(0, 0))
    run.assess(1, recent_return=training_return)
    assert run.scorer.counts.episodes_played == episodes


def test_a_slow_envs_final_evaluation_plays_only_twenty_episodes():
    run = Run(by_mode(0, 0))
    run.assess(10, is_final=True, recent_return=-200, env_is_slow=True)
    assert run.scorer.counts.episodes_played == 20


def test_the_final_score_takes_more_episodes_where_they_are_short():
    assert len(Run(by_mode(0, 0), length=10).to_the_end().played.episodes) == 500


def cut_if_later(request):
    is_cut = request.snapshot.version > 0
    return played([100 if is_cut else -80] * request.episodes, capped_episodes=is_cut)


def crashes_if_later(request):
    is_later = request.snapshot.version > 0
    return played([1 if is_later else 0.9] * request.episodes, crashed_episodes=is_later * request.episodes)


@pytest.mark.parametrize(("returns", "goal"), [(cut_if_later, 50), (crashes_if_later, 0.95)])
def test_a_policy_gains_nothing_by_episodes_that_do_not_end_properly(returns, goal):
    run = Run(returns, stop_at_return=goal)
    assert run.to_the_end().best[0].snapshot.version == 0
    assert not run.scorer.has_reached_goal


def test_a_horizon_that_the_user_has_set_is_ranked():
    assert Run(cut_if_later, evaluation={"max_episode_steps": 50}).to_the_end().best[0].snapshot.version == 10


def test_self_plays_best_is_the_strongest_though_all_beat_a_random_player():
    def returns(request):
        strengths = [-abs(snapshot.version - 6) for snapshot in (request.snapshot, *request.rivals)]
        return [strengths[0] - np.mean(strengths[1:]) if request.rivals else 1] * request.episodes

    assert Run(returns, length=5, self_play=True).to_the_end().best[0].snapshot.version == 6


@pytest.mark.parametrize(("length", "games"), [(3, 333), (5000, 20)])
def test_an_evaluation_against_opponents_plays_more_games_where_they_are_short(length, games):
    assert len(Run(by_mode(0, 0), length=length, self_play=True).assess(0).played.episodes) == games


def test_only_an_episode_that_crashes_alone_gets_another_seed():
    progress = EvaluationProgress(EpisodeRequest(snapshot=SNAPSHOTS[0], deterministic=True, episodes=3, seed=(7,)))
    scenarios = progress.next_request().episode_seeds
    seeds = []
    progress.note_crash()
    while not progress.is_done:
        (seed,) = progress.next_request().episode_seeds
        if seed == scenarios[1]:
            progress.note_crash()
        else:
            progress.add(played([0]))
            seeds.append(seed)
    assert [seed == scenario for seed, scenario in zip(seeds, scenarios, strict=True)] == [True, False, True]
    assert progress.played.crashed_episodes == 2

"""What a run's summary says of its learning, from returns and metrics that are made up to have one known fault."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import tfdist
from tfdist.core.chunk import Chunk, Unrolls
from tfdist.core.env_spaces import EnvSpaces
from tfdist.core.events import Episode
from tfdist.core.formats import ONLY_POLICY
from tfdist.core.spaces import Spaces
from tfdist.policy.mapping import PolicyMapping
from tfdist.reporting.causes import Symptoms
from tfdist.reporting.summary import describe_learning
from tfdist.reporting.verdict import Comparison, Comparisons
from tfdist.sampling.batches import Batch

GAIN = Comparison((5, 7, 6), (1, 2, 0))
LOSS = Comparison(GAIN.theirs, GAIN.ours)
TIE = Comparison((5, 7, 6), (7, 6, 5))
FLAT = Comparisons(start=TIE, baseline=TIE)


def test_the_interval_is_students_for_paired_episodes():
    # The gains are 4, 5 and 6, and a table gives t = 4.303 for 2 degrees of freedom.
    assert GAIN.interval == pytest.approx((5 - 4.303 / 3**0.5, 5 + 4.303 / 3**0.5), abs=0.001)
    assert GAIN.describe("X") == "Return 6, against 1 for X on the same 3 episodes: +5 (95% interval +2.52 to +7.48)."


@pytest.mark.parametrize(
    ("start", "baseline", "has_rule", "headline"),
    [
        (GAIN, GAIN, False, "The run learned."),
        (GAIN, None, False, "The run learned."),
        (TIE, GAIN, False, "The run did not learn,"),
        (Comparison((2,), (1,)), None, False, "The run did not learn,"),
        (GAIN, TIE, False, "The run did not learn to beat random actions"),
        (GAIN, GAIN, True, "The run learned, and its policy beats its baseline."),
        (GAIN, LOSS, True, "The run learned, but its policy is worse than its baseline."),
        (None, GAIN, False, "The policy beats random actions."),
        (None, TIE, True, "The policy is not shown to beat its baseline."),
    ],
)
def test_the_headline_claims_only_what_the_intervals_show(start, baseline, has_rule, headline):
    assert Comparisons(start=start, baseline=baseline).describe(has_rule)[0].startswith(headline)


@pytest.mark.parametrize("found", [Comparisons(baseline=GAIN), Comparisons(start=GAIN, has_crashed=True)])
def test_a_run_is_not_said_to_have_learned_with_no_fair_comparison(found):
    assert (found.has_learned(False), "The run learned" in found.describe(False)[0]) == (None, False)


def summary(found=FLAT, space=None, actions=None, rewards=None, returns=None, updates=20, settings=None, **metrics):
    generator = np.random.default_rng(0)
    spaces = Spaces(Discrete(2), space or Discrete(3, start=1))
    config = tfdist.Config(**{"env": "X", "evaluation": True, **(settings or {})})
    symptoms = Symptoms(config, PolicyMapping.default(EnvSpaces.of_one(spaces)), is_resumed=False)
    for update in range(updates):
        unrolls = Unrolls.blank(spaces, 0, 100, [0], 0)
        unrolls.rewards[:] = generator.random((100, 1)) if rewards is None else rewards
        unrolls.actions[0].flat = generator.integers(3, size=100) if actions is None else actions
        totals = returns(update) if returns else generator.random(5)
        chunk = Chunk(steps=100, episodes=[Episode(total, 20, 0) for total in totals])
        symptoms.note_batch(Batch(chunks=[chunk], experience={ONLY_POLICY: unrolls.experience(spaces)}))
        symptoms.note_update({"approx_kl": 0.01, "explained_variance": 0.5, "gradient_steps": 40, **metrics})
    return describe_learning(found, symptoms, config.rule is not None)


def rising(update):
    return [update, update + 1.0]


CAUSES = {
    "no clear cause": {},
    "no gradient step": {"gradient_steps": 0},
    "the reward was 0 at each of 2,000": {"rewards": 0},
    "the reward was -1 at each": {"rewards": -1, "returns": lambda _: [-20.0]},
    "may ignore its action": {"found": Comparisons(start=TIE, baseline=Comparison((1, 2), (1, 2)))},
    "no training episode ended": {"returns": lambda _: []},
    "too short, with 3 updates": {"updates": 3},
    "too large (approx_kl 0.5)": {"approx_kl": 0.5},
    "hardly moved": {"approx_kl": 1e-8},
    "actions were 3.": {"actions": 2},
    "actions were 0, at a bound": {"space": Box(0, 2000, (1,)), "actions": [-900, -3000]},
    "worse, from a return of 6 at step 700": {"found": Comparisons(start=TIE, best=LOSS, best_steps=700)},
    "did not carry over": {"returns": rising, "settings": {"evaluation": {"env": "Y"}}},
    "too noisy to show a gain": {"returns": rising},
    "already about this good": {"found": Comparisons(start=TIE, baseline=GAIN)},
    "predicted little": {"explained_variance": 0.01},
    "warm_start=baseline": {"found": Comparisons(start=GAIN, baseline=LOSS), "settings": {"baseline": "my:rule"}},
}


@pytest.mark.parametrize("cause", CAUSES)
def test_the_last_line_names_the_cause(cause):
    assert cause in summary(**CAUSES[cause]).splitlines()[-1]


@pytest.mark.parametrize(
    ("name", "learning_starts", "cause"),
    [("sac", 0, "no gradient step"), ("crossq", 5000, "no gradient step"), ("crossq", 0, "the reward was -1 at each")],
)
def test_only_crossq_takes_no_gradient_step_because_of_a_constant_reward(name, learning_starts, cause):
    settings = {"algorithm": {"name": name, "learning_starts": learning_starts}}
    assert cause in summary(rewards=-1, gradient_steps=0, settings=settings)


def test_a_run_that_learned_is_still_told_of_a_constant_policy():
    learned = Comparisons(start=GAIN, baseline=GAIN)
    assert len(summary(learned).splitlines()) == 3
    assert summary(learned, actions=0).splitlines()[3].startswith("Note: the policy is nearly a constant")

"""Which pairs of features are refused, and a few cases that between them hold every pair."""

import itertools
from collections import namedtuple

FEATURES = {
    "algorithm": ["ppo", "impala", "a2c", "a3c", "dqn", "sac", "crossq", "bc", "iql"],
    "env": ["flat", "dict", "sets", "image", "vector", "threads", "hindsight", "team", "self_play"],
    "actions": ["choice", "masked", "item", "masked_item", "box", "nested", "several"],
    "model": ["default", "recurrent", "functional", "subclassed"],
    "source": ["workers", "agents", "data"],
    "export": ["savedmodel", "litert", "onnx"],
    "workers_are": ["in_process", "local", "remote"],  # a tie goes to the first value, and that one is the quickest
    "setting": ["usual", "elapsed", "critic_only", "learners"],
}
Case = namedtuple("Case", FEATURES)

# Any of the first values with any of the second, and what the error must say.
_REFUSED = [
    ("dqn", "box nested", "dqn needs discrete actions"),
    ("sac crossq", "choice masked item masked_item nested several", "(sac|crossq) needs Box actions"),
    ("dqn sac crossq bc iql", "recurrent", "(dqn|sac|crossq|bc|iql) .*recurrent"),
    ("ppo impala a2c a3c bc iql", "hindsight", "hindsight"),
    ("a3c", "team self_play", "a3c cannot train several agents"),
    ("bc iql", "workers agents", "(bc|iql) learns from stored decisions"),
    ("a2c a3c", "agents", "a[23]c needs workers, not live agents"),
    ("ppo impala a2c a3c", "data", "cannot learn from stored decisions"),
    ("in_process", "agents", "workers=0 opens no port"),
    ("recurrent", "agents", "live agent's policy cannot be recurrent"),
    ("hindsight team self_play", "agents", "(hindsight|policies|self_play) .*cannot go with live agents"),
    ("team self_play", "data", "data.*several agents|(policies|self_play) .*cannot go with stored data"),
    ("elapsed critic_only", "agents", "(elapsed|critic_only): live agents"),
    ("learners", "a2c a3c bc iql", "learners: (a[23]c|bc|iql) learns on one device"),
    ("critic_only", "dqn", "critic_only: dqn"),
]
REFUSED = {
    frozenset(pair): said for one, other, said in _REFUSED for pair in itertools.product(one.split(), other.split())
}


def pairs_in(case):
    return set(map(frozenset, itertools.combinations(case, 2)))


def refusals_of(case):
    return [REFUSED[pair] for pair in pairs_in(case) & REFUSED.keys()]


def _completed(chosen, covered, most_refusals):
    """Returns a case with the `chosen` values and many pairs not in `covered`, or None if all have more refusals."""
    if len(refusals_of(chosen.values())) > most_refusals:
        return None
    feature = next((name for name in FEATURES if name not in chosen), None)
    if feature is None:
        return Case(**chosen)

    def pairs_already_covered(value):
        return sum(frozenset((value, other)) in covered for other in chosen.values())

    values = sorted(FEATURES[feature], key=pairs_already_covered)
    return next(
        filter(None, (_completed({**chosen, feature: value}, covered, most_refusals) for value in values)), None
    )


def cover():
    """Returns cases that should work, and then for each pair that none of those can hold, the nearest refused case."""
    every_pair = [
        dict(zip(features, values, strict=True))
        for features in itertools.combinations(FEATURES, 2)
        for values in itertools.product(*map(FEATURES.get, features))
    ]
    working = []
    refused = set()
    covered = set()
    for pair in every_pair:
        if frozenset(pair.values()) in covered:
            continue
        if case := _completed(pair, covered, most_refusals=0):
            working.append(case)
            covered |= pairs_in(case)
        else:
            refused.add(next(filter(None, (_completed(pair, (), most) for most in itertools.count(1)))))
    return working, sorted(refused)

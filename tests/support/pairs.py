"""Which pairs of features are refused, and a few cases that between them hold every pair."""

import itertools
from collections import namedtuple

FEATURES = {
    "algorithm": ["ppo", "impala", "a2c", "a3c", "dqn", "sac", "crossq", "bc", "iql"],
    "env": ["flat", "dict", "image", "vector", "threads", "hindsight", "team", "self_play"],
    "actions": ["choice", "masked", "box", "nested"],
    "model": ["default", "recurrent", "functional", "subclassed"],
    "source": ["workers", "agents", "data"],
    "export": ["savedmodel", "litert", "onnx"],
    "workers_are": ["local", "remote", "in_process"],
}
Case = namedtuple("Case", FEATURES)

# Any of the first values with any of the second, and what the error must say.
_REFUSED = [
    ("dqn", "box nested", "dqn needs Discrete actions"),
    ("sac crossq", "choice masked nested", "(sac|crossq) needs Box actions"),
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
]
REFUSED = {
    frozenset(pair): said for one, other, said in _REFUSED for pair in itertools.product(one.split(), other.split())
}


def pairs_in(case):
    return set(map(frozenset, itertools.combinations(case, 2)))


def refusals_of(case):
    return [REFUSED[pair] for pair in pairs_in(case) & REFUSED.keys()]


def cover():
    """Cases that should work, and then for each pair that none of those can hold, the nearest that is refused."""
    cases = {case: pairs_in(case) for case in itertools.starmap(Case, itertools.product(*FEATURES.values()))}
    allowed = [case for case, pairs in cases.items() if pairs.isdisjoint(REFUSED)]
    working, covered = [], set()
    while cases[best := max(allowed, key=lambda case: len(cases[case] - covered))] - covered:
        working.append(best)
        covered |= cases[best]
    mildest_first = sorted(cases, key=lambda case: len(cases[case] & REFUSED.keys()))
    left = set().union(*cases.values()) - covered
    return working, sorted({next(case for case in mildest_first if pair in cases[case]) for pair in left})

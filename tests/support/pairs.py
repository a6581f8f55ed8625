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
    "workers_are": ["local", "remote", "in_process"],
    "setting": ["usual", "elapsed", "critic_only"],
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
    ("critic_only", "dqn", "critic_only: dqn"),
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
    # Each pair is one bit of a number, since a set for each of so many cases would take seconds and a gigabyte.
    every_pair = itertools.chain(*itertools.starmap(itertools.product, itertools.combinations(FEATURES.values(), 2)))
    bits = {pair: 1 << position for position, pair in enumerate(every_pair)}
    refused = sum(bit for pair, bit in bits.items() if frozenset(pair) in REFUSED)
    every_case = itertools.starmap(Case, itertools.product(*FEATURES.values()))
    cases = {case: sum(map(bits.get, itertools.combinations(case, 2))) for case in every_case}
    allowed = [case for case, pairs in cases.items() if not pairs & refused]
    working, covered = [], 0
    while cases[best := max(allowed, key=lambda case: (cases[case] & ~covered).bit_count())] & ~covered:
        working.append(best)
        covered |= cases[best]
    mildest_first = sorted(cases, key=lambda case: (cases[case] & refused).bit_count())
    left = [bit for bit in bits.values() if bit & ~covered]
    return working, sorted({next(case for case in mildest_first if bit & cases[case]) for bit in left})

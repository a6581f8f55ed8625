"""Each benchmark: its job, the layouts that each contender may choose from, and the targets."""

import os
from dataclasses import dataclass, field

CORES = len(os.sched_getaffinity(0))

PPO = {"batch_steps": 2048, "minibatch_steps": 512, "epochs": 4, "learning_rate": 3e-4}
PPO |= {"discount": 0.99, "gae_lambda": 0.95, "entropy_weight": 0.0}
SAC = {"batch_steps": 64, "minibatch_steps": 256, "learning_rate": 1e-3, "discount": 0.99, "learning_starts": 64}
JOB = {"algorithm": "ppo", "settings": PPO, "envs": 16, "hidden": [64, 64], "normalize": False}
JOB |= {"seconds": 6, "warm_up": 2, "scored": False, "native": None, "only": None, "lock_step": 0}


@dataclass
class Contest:
    job: dict
    layouts: dict
    """For each entry, its layouts. An entry is a contender's name, and perhaps a remark after a comma."""
    targets: list = field(default_factory=list)
    """Each is a figure, an entry, the entry to divide it by (or "best peer"), and two bounds."""


def at_least(ratio, figure, entry, other):
    return figure, entry, other, ratio, float("inf")


def at_most(ratio, figure, entry, other):
    return figure, entry, other, 0, ratio


def tfdist(workers, lag, threads=0, **options):
    """The warm-up outlasts the batches that the workers can sample ahead. With 0 threads, TensorFlow chooses."""
    return {"workers": workers, "lag": lag, "threads": threads, "options": options, "warm_up": lag + 2}


def baselines(subprocesses, threads=1):
    return {"subprocesses": subprocesses, "threads": threads}


def rllib(workers):
    return {"workers": workers, "threads": 1}


def factory(workers, serial=False, batched=False):
    return {"workers": workers, "serial": serial, "batched": batched, "warm_up": 3}


def puffer(workers=0, groups=1):
    return {"workers": workers, "groups": groups, "threads": 1}


def on_native(kind, **more_peers):
    """64 CartPoles. Sample Factory takes no native vector env, and steps single ones."""
    return Contest(
        {"env": "cheap", "envs": 64, "native": kind},
        {
            "tfdist": [tfdist(1, 2, threads=1), tfdist(CORES, 2, threads=1)],
            "sb3": [baselines(False)],
            "sbx": [baselines(False)],
            "puffer": [puffer()],
            **more_peers,
        },
        [at_least(4.5, "rate", "tfdist", "best peer")],
    )


def both_ways(workers):
    return {"tfdist, lock-step": [tfdist(workers, 0)], "tfdist": [tfdist(workers, 2)]}


def one_env_each(workers):
    """More workers make shorter unrolls, so the same delay is more versions. A few never get ahead of the learner."""
    return tfdist(workers, 2 if workers <= 16 else 4) | {"envs": workers} | ({"warm_up": 1} if workers < 4 else {})


def solving(env, solved, **settings):
    job = {"env": env, "solved": solved, "normalize": True, "settings": PPO | {"learning_rate": 1e-3} | settings}
    return Contest(job, {"tfdist": [tfdist(CORES, 0)], "sb3": [baselines(False)], "sbx": [baselines(False)]})


def only(**settings):
    """tfdist with only `env` and these settings, so with its own batches and with evaluation."""
    return {"only": settings, "threads": 0}


def on_defaults(job, layouts, **limit):
    """The layout that tfdist chooses, beside the best of those that could be set, and perhaps the limit."""
    return Contest(
        {"warm_up": 1, **job},
        {"tfdist": [only()], "tfdist, best layout": layouts, **limit},
        [at_least(0.9, "rate", "tfdist", "tfdist, best layout"), at_least(0.65, "rate", "tfdist", "limit")],
    )


FAR_SIGHTED = {"batch_steps": 8192, "discount": 0.999, "gae_lambda": 0.98, "entropy_weight": 0.01}
WORKER_COUNTS = (1, 4, 16, 32, 40, 64)
TENFOLD = {
    "steps": {"steps": 204_800},
    "envs": {"envs": 160, "settings": PPO | {"batch_steps": 20_480}, "steps": 204_800},  # each takes as many steps
    "observation": {"env": "wider"},
    "model": {"hidden": [1110, 1110]},  # ten times the weights
}

CONTESTS = {
    "cheap": Contest(
        {"env": "cheap"},
        {
            "tfdist, lock-step": [tfdist(CORES, 0), tfdist(CORES, 0, threads=1)],
            "tfdist": [tfdist(CORES, 2), tfdist(CORES, 2, threads=1)],
            "nothing": [{"workers": CORES}],
            "update": [{"workers": CORES}],
            "puffer": [puffer(), puffer(CORES, groups=2)],
            "sb3": [baselines(False), baselines(False, CORES)],  # in subprocesses, both are half as quick
            "sbx": [baselines(False)],
            "rllib": [rllib(0), rllib(CORES)],
            "sf": [factory(1, serial=True, batched=True), factory(CORES)],
        },
        [
            at_least(6, "rate", "tfdist", "best peer"),
            at_least(0.65, "rate", "tfdist", "limit"),
            at_least(4.5, "rate", "tfdist, lock-step", "best peer"),
        ],
    ),
    "vector": on_native("gymnasium", rllib=[rllib(0), rllib(CORES)], sf=[factory(1, serial=True, batched=True)]),
    "envpool": on_native("envpool"),
    "busy": Contest(
        {"env": "busy", "warm_up": 1},
        {
            **both_ways(CORES),
            "nothing": [{"workers": CORES}],
            "sb3": [baselines(True)],
            "sbx": [baselines(True)],
            "puffer": [puffer(CORES), puffer(CORES, groups=2)],
            "rllib": [rllib(CORES)],
            "sf": [factory(CORES), factory(CORES, batched=True)],
        },
        [at_least(0.95, "rate", "tfdist", "limit"), at_least(0.9, "rate", "tfdist, lock-step", "limit")],
    ),
    "waiting": Contest(
        {"env": "waiting", "seconds": 12, "warm_up": 1},
        {
            **both_ways(16),
            "tfdist, threads": [tfdist(CORES, 2, env_threads=True)],
            "tfdist, reproducible": [tfdist(16, 2, reproducible=True)],
            "nothing": [{"workers": 16}],
            "puffer": [puffer(16), puffer(16, groups=2)],
            "sb3": [baselines(True)],
            "sbx": [baselines(True)],
            "rllib": [rllib(16)],
            "sf": [factory(16)],
        },
        [
            at_least(0.9, "rate", "tfdist", "limit"),
            at_least(0.9, "rate", "tfdist, threads", "limit"),
            at_least(0.9, "rate", "tfdist, reproducible", "limit"),
            at_most(1 / 3, "start", "tfdist", "rllib"),
            at_most(1 / 2, "memory", "tfdist", "rllib"),
        ],
    ),
    "cheap-defaults": on_defaults({"env": "cheap", "steps": 200_000}, [only(workers=1), only(workers=CORES)]),
    "busy-defaults": on_defaults({"env": "busy"}, [only(workers=CORES), only(workers=2 * CORES)]),
    "waiting-defaults": on_defaults(
        {"env": "waiting", "seconds": 12}, [only(workers=16), only(env_threads=True)], nothing=[{"workers": 16}]
    ),
    "waiting-128": Contest(
        {"env": "waiting", "seconds": 8, "warm_up": 2},
        {"tfdist": [only(envs=128)], "nothing": [{"workers": 128, "lock_step": 16}]},
        [at_least(0.8, "rate", "tfdist", "limit")],
    ),
    "sac": Contest(  # one gradient step for each env step, so the rate is that of both
        {"env": "pendulum", "algorithm": "sac", "settings": SAC, "envs": 4, "hidden": [256, 256]},
        {"tfdist": [tfdist(1, 1)], "sb3": [baselines(False), baselines(False, CORES)], "sbx": [baselines(False)]},
        [at_least(1.2, "rate", "tfdist", "sbx")],
    ),
    "pixels": Contest(
        {"env": "pong", "native": "ale", "hidden": [], "warm_up": 1},
        {"tfdist": [tfdist(CORES, 0) | {"warm_up": 1}, tfdist(CORES, 1)], "sb3": [baselines(False, CORES)]},
        [at_least(2, "rate", "tfdist", "sb3")],
    ),
    "cartpole": solving("cheap", 475, minibatch_steps=256, epochs=10),
    "lander": solving("lander", 200, minibatch_steps=256, epochs=8, **FAR_SIGHTED),
    "slow": Contest(
        {"env": "slow_cheetah", "scored": True, "solved": 3000, "envs": CORES, "warm_up": 1},
        {
            "tfdist": [only()],
            "tfdist, 20,000 steps": [only(steps=20_000)],
            "sb3": [baselines(True, CORES)],
            "sbx": [baselines(True)],
        },
        [at_most(1 / 3, "total", "tfdist", "sb3"), at_most(1, "total", "tfdist", "sbx")],
    ),
    "workers": Contest(
        {"env": "waiting", "seconds": 12, "warm_up": 1},
        {**{f"tfdist, {count}": [one_env_each(count)] for count in WORKER_COUNTS}, "nothing": [{"workers": 64}]},
        [
            *(at_least(0.85 * count, "rate", f"tfdist, {count}", "tfdist, 1") for count in WORKER_COUNTS[1:-1]),
            at_least(0.75 * 64, "rate", "tfdist, 64", "tfdist, 1"),
            *(at_most(10, figure, "tfdist, 40", "tfdist, 4") for figure in ("start", "memory")),
        ],
    ),
    "tenfold": Contest(
        {"env": "wide", "steps": 20_480, "hidden": [256, 256]} | tfdist(CORES, 0),
        {"tfdist": [{}], **{f"tfdist, {what}": [layout] for what, layout in TENFOLD.items()}},
        [
            *(at_most(10, figure, f"tfdist, {what}", "tfdist") for what in TENFOLD for figure in ("total", "memory")),
            *(at_least(0.1, "rate", f"tfdist, {what}", "tfdist") for what in TENFOLD),
        ],
    ),
}

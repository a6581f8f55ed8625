"""tfdist, with its checks, metrics and checkpoints on."""

import os
from collections import deque
from statistics import fmean

import workloads

import tfdist


class Teller(tfdist.Callback):
    def __init__(self):
        self.returns = deque(maxlen=100)

    def on_episode(self, episode):
        self.returns.append(episode.total_reward)

    def on_update(self, update):
        workloads.tell(update.steps, fmean(self.returns) if len(self.returns) == 100 else None)


class Scoring(tfdist.Callback):
    """The workers wait meanwhile, since they are never more than a batch ahead."""

    def __init__(self):
        self.scorer = workloads.Scorer()

    def on_checkpoint(self, checkpoint):
        self.scorer.score(checkpoint.steps, tfdist.load_policy(checkpoint.path).act)


def train_and_score(job):
    tfdist.train(
        env=f"workloads:{job.env}",
        algorithm="crossq",
        seed=job.seed,
        evaluation=False,
        checkpoints={"every_steps": workloads.Scorer.EVERY_STEPS},
        callbacks=[Scoring()],
        **job.only,
    )


def train_on_defaults(job):
    tfdist.train(env=f"workloads:{job.env}", seed=job.seed, callbacks=[Teller()], **job.only)


def train(job):
    fewest = 16 if job.algorithm == "ppo" else 1  # unrolls in a batch
    algorithm = {
        "name": job.algorithm,
        **job.settings,
        "unroll_steps": job.settings["batch_steps"] // max(job.envs, fewest),
    }
    if job.algorithm == "ppo":
        algorithm |= {"normalize_observations": job.normalize, "normalize_rewards": job.normalize}
    else:
        algorithm["samples_per_insert"] = job.settings["minibatch_steps"]
    options = {"env": f"workloads:{job.env}", "max_policy_lag": job.lag, **job.options}
    if job.native:
        options |= {"vector_env": True, **workloads.NATIVE[job.native]}
    tfdist.train(
        algorithm=algorithm,
        model={"hidden": job.hidden},
        steps=10**9,
        workers=job.workers,
        envs_per_worker=job.envs // job.workers,
        seed=job.seed,
        evaluation=False,
        callbacks=[Teller()],
        **options,
    )


job = workloads.read_job()
if job.threads:
    os.environ["TF_NUM_INTRAOP_THREADS"] = str(job.threads)
(train_and_score if job.scored else train if job.only is None else train_on_defaults)(job)

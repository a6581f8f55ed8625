"""Algorithms that note each step that they train on, so that a test can see whether any came twice."""

import hashlib
import os
import time

from tfdist.algorithms.dqn import DQN
from tfdist.algorithms.ppo import PPO


class Audited:
    run_step = None

    def follow_run(self, step, *others):
        """In a game, the `step` of an update counts only this policy's moves."""
        self.run_step = step
        super().follow_run(step, *others)

    def update(self, batch, step):
        seen = batch.observations["stamp"] if isinstance(batch.observations, dict) else batch.observations
        digests = [hashlib.sha1(row.tobytes()).hexdigest()[:16] for row in seen.reshape(batch.rewards.size, -1)]
        metrics = super().update(batch, step)
        with open(f"audit-{os.getpid()}.txt", "a") as file:  # a file for each process, since a kill can tear a line
            print(time.time(), step if self.run_step is None else self.run_step, *digests, file=file)
        return metrics


class AuditedPPO(Audited, PPO):
    pass


class AuditedDQN(Audited, DQN):
    pass

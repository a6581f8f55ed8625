"""PPO that notes each unroll that it trains on, so that a test can see whether any came twice."""

import hashlib
import time

from tfdist.algorithms.ppo import PPO


class AuditedPPO(PPO):
    def update(self, batch, step):
        digests = [hashlib.sha1(column.tobytes()).hexdigest() for column in batch.observations.swapaxes(0, 1)]
        metrics = super().update(batch, step)
        with open("audit.txt", "a") as file:
            print(time.time(), *digests, file=file)
        return metrics

from tfdist.policy.comparing import random_observations as random_observations  # MOVED

from tfdist.algorithms.scaling import RewardSizes as RewardSizes  # MOVED

from tfdist.envs.info import find_mask as find_mask  # MOVED

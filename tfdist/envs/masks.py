from tfdist.envs.info import find_mask as find_mask  # MOVED
from tfdist.envs.info import mask_method as mask_method  # MOVED

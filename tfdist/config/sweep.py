from tfdist.config.sections import Range as Range  # MOVED
from tfdist.config.sections import SweepSettings as SweepSettings  # MOVED

from tfdist.sweeps.sweep import TrialRunner as TrialRunner  # MOVED

from tfdist.cluster.ps.main import hold_to_loopback as hold_to_loopback  # MOVED

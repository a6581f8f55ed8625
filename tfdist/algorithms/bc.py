from tfdist.algorithms.offline import BC as BC  # MOVED

from tfdist.tools.plot import find_groups as find_groups  # MOVED

from tfdist.cluster.launch.role import find_role as find_role  # MOVED

from tfdist.cluster.launch.role import SlurmStep as SlurmStep  # MOVED
from tfdist.cluster.launch.role import first_node as first_node  # MOVED

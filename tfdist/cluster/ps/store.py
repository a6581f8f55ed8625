from tfdist.cluster.ps.publisher import Location as Location  # MOVED
from tfdist.cluster.ps.publisher import WeightStore as WeightStore  # MOVED

from tfdist.cluster.ps.variables import PsConnector as PsConnector  # MOVED
from tfdist.cluster.ps.variables import ServiceVariables as ServiceVariables  # MOVED

from tfdist.cluster.processes.child import Exit as Exit  # MOVED
from tfdist.cluster.processes.child import error_for as error_for  # MOVED

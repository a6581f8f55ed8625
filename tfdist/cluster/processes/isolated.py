from tfdist.cluster.processes.supervised_tasks import IsolatedCalls as IsolatedCalls  # MOVED
from tfdist.cluster.processes.supervised_tasks import Work as Work  # MOVED

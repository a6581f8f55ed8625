from tfdist.cluster.processes.supervised_tasks import make_scratch as make_scratch  # MOVED

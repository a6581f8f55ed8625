from tfdist.cluster.processes.supervisor import MAX_LOG_BYTES as MAX_LOG_BYTES  # MOVED

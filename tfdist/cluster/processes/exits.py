from tfdist.cluster.processes.child import Exit as Exit  # MOVED

from tfdist.reporting.log import fill_closed_streams as fill_closed_streams  # MOVED

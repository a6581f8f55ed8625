from tfdist.core.errors import one_line as one_line  # MOVED

from tfdist.core.errors import import_extra as import_extra  # MOVED

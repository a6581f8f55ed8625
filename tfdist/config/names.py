from tfdist.config.values import describe as describe  # MOVED
from tfdist.config.values import import_module as import_module  # MOVED
from tfdist.config.values import import_object as import_object  # MOVED

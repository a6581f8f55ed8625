from tfdist.config.merging import merge_layers as merge_layers  # MOVED
from tfdist.config.validation import validate as validate  # MOVED

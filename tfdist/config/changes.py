from tfdist.config.resuming import Change as Change  # MOVED
from tfdist.config.resuming import changes_of_meaning as changes_of_meaning  # MOVED
from tfdist.config.resuming import find_changes as find_changes  # MOVED
from tfdist.config.resuming import listed as listed  # MOVED

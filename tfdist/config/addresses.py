from tfdist.config.values import join_address as join_address  # MOVED
from tfdist.config.values import read_address as read_address  # MOVED
from tfdist.config.values import split_address as split_address  # MOVED

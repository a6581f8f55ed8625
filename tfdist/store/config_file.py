from tfdist.store.settings import read_config_file as read_config_file  # MOVED

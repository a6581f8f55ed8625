from tfdist.config.resuming import MACHINE_KEYS as MACHINE_KEYS  # MOVED
from tfdist.config.resuming import OWN_LOOP_ALGORITHM_KEYS as OWN_LOOP_ALGORITHM_KEYS  # MOVED
from tfdist.config.resuming import used_by_own_loop as used_by_own_loop  # MOVED
from tfdist.store.migrations import migrate_settings as as_it_ran  # noqa: F401  # MOVED

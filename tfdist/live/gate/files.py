from tfdist.store.served import GateFiles as GateFiles  # MOVED
from tfdist.store.served import StoredGate as StoredGate  # MOVED
from tfdist.store.served import read_gate as read_gate  # MOVED

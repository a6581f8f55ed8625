from tfdist.cluster.wire.server import LOOPBACK as LOOPBACK  # MOVED
from tfdist.cluster.wire.server import is_every_interface as is_every_interface  # MOVED
from tfdist.cluster.wire.server import listen_hosts as listen_hosts  # MOVED
from tfdist.cluster.wire.server import local_host as local_host  # MOVED

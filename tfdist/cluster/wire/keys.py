from tfdist.cluster.wire.credentials import CERTIFICATE_NAME as CERTIFICATE_NAME  # MOVED
from tfdist.cluster.wire.credentials import keys_of as keys_of  # MOVED

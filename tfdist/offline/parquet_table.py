from tfdist.offline.seal import FORMAT_KEY as FORMAT_KEY  # MOVED
from tfdist.offline.seal import SPACES_KEY as SPACES_KEY  # MOVED

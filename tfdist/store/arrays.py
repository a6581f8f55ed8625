from tfdist.store.checkpoints import StoredArrays as StoredArrays  # MOVED
from tfdist.store.checkpoints import under as under  # MOVED

from tfdist.core.spaces import tensor_names as tensor_names  # MOVED

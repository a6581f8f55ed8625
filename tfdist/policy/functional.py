from tfdist.policy.network import default_model_with_normalizer as default_model_with_normalizer  # MOVED

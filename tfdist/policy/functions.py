from tfdist.policy.tracing import dense_gradients as dense_gradients  # MOVED
from tfdist.policy.tracing import experience_specs as experience_specs  # MOVED
from tfdist.policy.tracing import trace_function as trace_function  # MOVED

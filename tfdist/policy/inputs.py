from tfdist.policy.blueprint import InputPlan as Input  # noqa: F401  # MOVED
from tfdist.policy.blueprint import InputPlan as InputPlan  # MOVED
from tfdist.policy.blueprint import plan_inputs as plan_inputs  # MOVED

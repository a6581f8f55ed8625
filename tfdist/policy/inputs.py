from tfdist.policy.blueprint import plan_inputs as plan_inputs  # MOVED

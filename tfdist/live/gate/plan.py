from tfdist.core.gate_state import FALLBACK as FALLBACK  # MOVED
from tfdist.live.gate.messages import LEARNER as LEARNER  # MOVED
from tfdist.live.gate.messages import Comparison as Comparison  # MOVED
from tfdist.live.gate.messages import TrafficPlan as Plan  # noqa: F401  # MOVED

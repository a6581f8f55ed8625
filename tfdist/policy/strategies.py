from tfdist.policy.user_models import scope_of as scope_of  # MOVED
from tfdist.policy.user_models import strategy_of as strategy_of  # MOVED

from tfdist.envs.wrappers import with_goal_checks as with_goal_checks  # MOVED

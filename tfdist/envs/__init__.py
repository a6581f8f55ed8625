"""Makes RL environments (envs), finds their observation and action spaces, and steps them."""

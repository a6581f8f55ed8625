"""Envs with several agents. Here such an env is a *game*, whether its agents compete or not."""

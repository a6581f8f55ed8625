"""Steps PettingZoo envs, which have several agents. The code calls such an env a game."""

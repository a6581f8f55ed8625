"""`tfdist serve`: an agent, or a stored policy, behind HTTP and JSON."""

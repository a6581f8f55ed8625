"""Tools that work on a config or on a stored run, with no cluster: check, evaluate, export and plot."""

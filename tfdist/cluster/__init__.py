"""Which tasks a run has, what the machine offers them, and the processes that they run in."""

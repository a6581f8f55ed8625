"""The parameter servers (ps), through which the weights travel from the chief to the workers."""

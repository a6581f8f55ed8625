"""The weights' way from the chief to the workers, through the parameter servers."""

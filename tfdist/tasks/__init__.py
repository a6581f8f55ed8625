"""The chief, the parameter server, the workers and the evaluator, which join all the other parts."""

"""Several learners: the devices or processes that share an update, and the process of a learner task."""

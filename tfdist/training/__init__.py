"""The chief's side of a run: the training loop, `Chief`, the learner, evaluation, checkpoints and self-play."""

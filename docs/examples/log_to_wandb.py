"""Logs a run to Weights & Biases. It needs `pip install wandb`. Set WANDB_MODE=offline to try it with no account."""

import wandb

import tfdist


class LogToWandb(tfdist.Callback):
    def __init__(self, run):
        self.run = run
        # An evaluation arrives after later updates, and wandb's own step may only rise.
        run.define_metric("*", step_metric="steps")

    def on_update(self, update: tfdist.Update):
        self.run.log(dict(update.metrics))

    def on_evaluation(self, evaluation: tfdist.Evaluation):
        self.run.log({"steps": evaluation.steps, "evaluation/mean_return": evaluation.mean_return})


with wandb.init(project="cartpole") as run:
    tfdist.train(env="CartPole-v1", steps=20_000, callbacks=[LogToWandb(run)])

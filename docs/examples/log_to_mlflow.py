"""Logs a run to MLflow, here in a local store. It needs `pip install mlflow`."""

import mlflow

import tfdist


class LogToMLflow(tfdist.Callback):
    def on_update(self, update: tfdist.Update):
        mlflow.log_metrics(dict(update.metrics), step=update.steps)

    def on_evaluation(self, evaluation: tfdist.Evaluation):
        mlflow.log_metric("evaluation/mean_return", evaluation.mean_return, step=evaluation.steps)

    def on_end(self, result: tfdist.Result):
        mlflow.log_artifact(result.directory / "config.yaml")


mlflow.set_tracking_uri("sqlite:///mlflow.db")
with mlflow.start_run():
    tfdist.train(env="CartPole-v1", steps=20_000, callbacks=[LogToMLflow()])

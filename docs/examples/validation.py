"""Validate on held-out settings once every 100 episodes, counted over all workers, and stop when it is good."""

import tfdist


class StopWhenGood(tfdist.Callback):
    def on_evaluation(self, evaluation):
        print(f"After {evaluation.training_episodes} episodes: {evaluation.mean_return:.0f}")
        return evaluation.mean_return >= 150


result = tfdist.train(
    env="CartPole-v1",
    evaluation={"every_episodes": 100, "episodes": 5, "env_kwargs": {"max_episode_steps": 200}},
    callbacks=[StopWhenGood()],
    progress=False,
)
best = tfdist.load_policy(result.directory, best=True)
print(f"Stopped at step {result.steps}. The best policy is version {best.version}.")

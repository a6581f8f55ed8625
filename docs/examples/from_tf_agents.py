"""The DQN script of docs/tf-agents.md, with tfdist in place of its agent, replay, driver and loop."""

import tf_keras

import tfdist

layers = [tf_keras.layers.Dense(64, "relu"), tf_keras.layers.Dense(64, "relu"), tf_keras.layers.Dense(2)]
model = tf_keras.Sequential([tf_keras.Input((4,)), *layers])
algorithm = {"name": "dqn", "learning_rate": 1e-3, "discount": 0.99, "replay_steps": 50_000, "minibatch_steps": 64}
result = tfdist.train(env="CartPole-v1", model=model, algorithm=algorithm, steps=12_800, workers=4)
print(f"Return: {result.evaluation.mean_return:.0f}")

"""Train a policy on top of a frozen, pretrained encoder, with AdamW and an auxiliary loss."""

import keras
import numpy as np
import tensorflow as tf

import tfdist

keras.utils.set_random_seed(0)

# Yours would come from keras.models.load_model. This one learns to reconstruct states like CartPole's.
encoder = keras.Sequential([keras.Input((4,)), keras.layers.Dense(32, "tanh")])
autoencoder = keras.Sequential([encoder, keras.layers.Dense(4)])
autoencoder.compile(keras.optimizers.Adam(0.01), "mse")
states = np.random.normal(scale=[1, 1, 0.1, 1], size=(4096, 4))
autoencoder.fit(states, states, batch_size=128, epochs=5, verbose=0)
encoder.trainable = False
pretrained = encoder.get_weights()[0]

observation = keras.Input((4,))
features = keras.layers.Dense(64, "tanh")(encoder(observation))
model = keras.Model(observation, {"logits": keras.layers.Dense(2)(features), "next": keras.layers.Dense(4)(features)})


def predict_next(batch, outputs):
    return {"next": tf.reduce_mean(tf.square(outputs["next"] - batch.next_observations))}


class PrintLoss(tfdist.Callback):
    def on_update(self, update):
        print(f"Prediction loss: {update.metrics['loss/next']:.4f}")


schedule = keras.optimizers.schedules.CosineDecay(2e-3, decay_steps=1200)  # 15 updates of 80 gradient steps
algorithm = {"optimizer": keras.optimizers.AdamW(schedule, weight_decay=0.01), "extra_loss": predict_next}
result = tfdist.train(env="CartPole-v1", model=model, algorithm=algorithm, steps=30_000, callbacks=[PrintLoss()])
print("Return:", result.evaluation.mean_return)
print("Encoder unchanged:", np.array_equal(encoder.get_weights()[0], pretrained))

"""Prints the success rate of Stable-Baselines3's SAC with HER on parking-v0, with the settings of its docs.

python tests/benchmarks/contenders/parking_with_sb3.py SEED    # needs stable-baselines3 and highway-env
"""

import sys

import gymnasium
from stable_baselines3 import SAC, HerReplayBuffer

seed, env = int(sys.argv[1]), gymnasium.make("highway_env:parking-v0")
model = SAC(
    "MultiInputPolicy",
    env,
    replay_buffer_class=HerReplayBuffer,
    learning_starts=1000,
    learning_rate=1e-3,
    gamma=0.95,
    policy_kwargs={"net_arch": [256, 256, 256]},
    seed=seed,
    device="cpu",
).learn(50_000)
successes = 0
for episode in range(100):
    observation, terminated, truncated = env.reset(seed=1000 + episode)[0], False, False
    while not (terminated or truncated):
        observation, _, terminated, truncated, info = env.step(model.predict(observation, deterministic=True)[0])
    successes += info["is_success"]
print(f"seed {seed}: success rate {successes / 100}")

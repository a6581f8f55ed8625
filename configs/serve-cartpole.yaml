# For a simulator that drives the loop itself: tfdist serve configs/serve-cartpole.yaml wait=true
observation_space: {type: Box, low: -.inf, high: .inf, shape: [4]}
action_space: {type: Discrete, n: 2}
directory: runs/serve-cartpole

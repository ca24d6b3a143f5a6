# The camera team with independent PPO.
extends: active-pose
algorithm: ppo
lr: [[0, 2.0e-3], [30000, 2.0e-4]]
stop: {env_steps: 30000}

# QMIX for two cameras in a Godot game, seen through DINOv2. Needs `make lookout` and marl-sim[models].
algorithm: qmix
env: godot
env_config: {binary: build/lookout.x86_64, agents_per_arena: 2, graphics: true}
perception:
  model: hf:facebook/dinov2-small
  size: 56
  pooling: [1, 4]  # only a visitor's bearing matters
num_env_runners: 2
num_envs_per_env_runner: 4
num_gpus_per_env_runner: auto
gamma: 0.9
stop: {env_steps: 12000, seconds: 1680}
final_evaluation_episodes: 16
seed: 0

# Two camera drones learn to face a box through DINOv2. See drones.py.
algorithm: ppo
env: drones:Drones
perception:
  model: hf:facebook/dinov2-small
  size: 56  # the frames' own size; the model's is 224, with 16 times the patches
individual_rewards: true
num_env_runners: 2
num_envs_per_env_runner: 4
num_gpus_per_env_runner: auto
gamma: 0.9
train_batch_size_per_learner: 512
stop: {env_steps: 6000}
seed: 0

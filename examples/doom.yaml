# PPO plays ViZDoom through a pretrained ResNet, on two runners. See doom.py.
algorithm: ppo
env: doom:Doom
perception:
  model: hf:microsoft/resnet-50
  crop: [88, 152, 0, 320]  # the horizon
  size: [32, 160]
  layer: stages.0  # an early stage is cheap, and its map is fine enough to aim by
  pooling: [1, 20]
num_env_runners: 2
num_envs_per_env_runner: 4
num_cpus_per_env_runner: 0.5
num_gpus_per_env_runner: auto
normalize_rewards: true
gamma: 0.9
train_batch_size_per_learner: 256
minibatch_size: 64
metrics_num_episodes_for_smoothing: 20
stop: {env_steps: 5000}
seed: 0

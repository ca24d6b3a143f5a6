# What `make demo` runs: two cameras learn to film one person in a crowd of 20.
# The main stage learns from rewards, on simulator processes, through the pose model.
extends: active-pose-demo-teacher
env_config: {tier: pixels, teacher: false}
num_envs_per_env_runner: 4
teacher_share: 0
gamma: 0.85
lambda: 0.7
train_batch_size_per_learner: 1024
minibatch_size: 256
lr: [[0, 1.0e-4], [24000, 2.0e-5]]
entropy_coeff: 0.001
metrics_num_episodes_for_smoothing: 8
stop: {env_steps: 24000}
# The first stage imitates the teacher, on simulated keypoints.
pretrain:
  env_config: {tier: keypoints, teacher: true}
  num_envs_per_env_runner: 64
  teacher_share: [[0, 1], [300000, 1], [400000, 0.9]]  # below 1, so that the critic learns too
  train_batch_size_per_learner: 4096
  minibatch_size: 128
  lr: [[0, 2.0e-3], [400000, 5.0e-5]]
  entropy_coeff: [[0, 0.2], [400000, 0.04]]
  metrics_num_episodes_for_smoothing: 128
  stop: {env_steps: 400000}
  final_evaluation_episodes: 0

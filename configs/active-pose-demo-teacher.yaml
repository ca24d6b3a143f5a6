# Two cameras learn from the teacher alone to film one person in a crowd of 20, on simulated keypoints.
algorithm: mappo
env: active-pose
env_config:
  scene: crowd
  cameras: 2
  observed_people: 6
  actions: factored
  keep_distance: true
  violation_penalty: 0.1
  tier: keypoints
  foresight: true
  teacher: true
model_config: {fcnet_hiddens: [192, 192]}
num_env_runners: 2
num_envs_per_env_runner: 64
num_cpus_per_env_runner: 0.5
num_gpus_per_env_runner: auto
max_weights_lag: 1
evaluation_config: {num_envs_per_env_runner: 4, explore: false}
robust_normalization: false  # the other settings were tuned without it
teacher_share: 1
train_batch_size_per_learner: 4096
minibatch_size: 128
num_epochs: 3
lr: [[0, 2.0e-3], [400000, 5.0e-5]]
entropy_coeff: [[0, 0.2], [400000, 0.04]]
metrics_num_episodes_for_smoothing: 128
stop: {env_steps: 400000}
final_evaluation_episodes: 16
seed: 0

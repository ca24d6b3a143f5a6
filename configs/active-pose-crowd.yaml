# MAPPO with attention in a dense crowd, trained on keypoints and then pixels. Includes a trained policy.
algorithm: mappo
env: active-pose
env_config: {scene: crowd, observed_people: 6, actions: factored, keep_distance: true}
model_config: {fcnet_hiddens: [128, 128], attention_dim: 48}
num_env_runners: 2
num_envs_per_env_runner: 4
num_cpus_per_env_runner: 0.5
num_gpus_per_env_runner: auto
# The other settings were tuned with these extras off.
layer_norm: false
robust_normalization: false
advantage_floor: 0
gamma: 0.85
lambda: 0.7
train_batch_size_per_learner: 4096
minibatch_size: 512
num_epochs: 2
lr: [[0, 1.0e-4], [60000, 2.0e-5]]
entropy_coeff: 0.001
metrics_num_episodes_for_smoothing: 8
pretrain:
  env_config: {tier: keypoints}
  num_env_runners: 1
  num_envs_per_env_runner: 128
  num_cpus_per_env_runner: 1
  num_cpus_for_main_process: 1
  max_weights_lag: 1
  metrics_num_episodes_for_smoothing: 128
  evaluation_config: {num_envs_per_env_runner: 8}
  lr: [[0, 2.0e-3], [3000000, 5.0e-5]]
  entropy_coeff: [[0, 0.01], [3000000, 0.001]]
  stop: {env_steps: 3000000}
evaluation_config: {explore: false}
stop: {env_steps: 60000}
final_evaluation_episodes: 16
seed: 0

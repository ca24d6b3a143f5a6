# MAPPO flies three cameras to film one person in a crowd.
algorithm: mappo
env: active-pose
env_config: {cameras: 3, people: 7, actions: factored}
num_env_runners: 2
num_envs_per_env_runner: 4
num_cpus_per_env_runner: 0.5
num_gpus_per_env_runner: auto
# The other settings were tuned with these extras off.
layer_norm: false
robust_normalization: false
advantage_floor: 0
min_critic_width: 0
gamma: 0.9
lambda: 0.8
lr: [[0, 2.0e-3], [50000, 2.0e-4]]
entropy_coeff: 0.005
metrics_num_episodes_for_smoothing: 8
evaluation_config: {explore: false}
stop: {env_steps: 50000, seconds: 420}
final_evaluation_episodes: 16
seed: 0

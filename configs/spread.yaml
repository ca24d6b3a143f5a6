# MAPPO on MPE's spread: three agents cover three landmarks. Needs marl-sim[envs].
algorithm: mappo
env: mpe2.simple_spread_v4:parallel_env
num_envs_per_env_runner: 32
gamma: 0.9
lr: [[0, 2.0e-3], [300000, 2.0e-4]]
train_batch_size_per_learner: 1600
minibatch_size: 400
min_sample_timesteps_per_iteration: 4800
metrics_num_episodes_for_smoothing: 200
stop: {env_steps: 300000}
final_evaluation_episodes: 500
seed: 0

# MAPPO on level-based foraging, where two agents must lift together. Needs marl-sim[envs].
algorithm: mappo
env: lbforaging:Foraging-8x8-2p-2f-coop-v3
team_reward: sum
num_envs_per_env_runner: 64
# The other settings were tuned with these extras off.
layer_norm: false
robust_normalization: false
advantage_floor: 0
gamma: 0.95
lr: 2.0e-3
train_batch_size_per_learner: 4096
minibatch_size: 1024
num_epochs: 4
min_sample_timesteps_per_iteration: 10000
evaluation_config: {explore: false}
stop: {env_steps: 2000000}
final_evaluation_episodes: 500
seed: 0

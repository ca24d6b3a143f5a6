# PPO learns connect four by self-play, in 20 minutes on 2 cores. Needs marl-sim[envs].
algorithm: ppo
env: pettingzoo.classic.connect_four_v3:raw_env
self_play: true
num_env_runners: 1
num_envs_per_env_runner: 256
max_weights_lag: 1
model_config: {conv_filters: [[32, 3, 1], [16, 3, 1]], fcnet_hiddens: [128, 64]}
train_batch_size_per_learner: 4096
num_epochs: 2
# The other settings were tuned with these extras off.
robust_normalization: false
advantage_floor: 0
min_critic_width: 0
evaluation_config: {explore: false}
gamma: 0.8  # a missed block is punished at the next move
lambda: 0.7
entropy_coeff: [[0, 0.2], [4000000, 0.12]]  # keeps games varied, so that it sees unusual threats
lr: [[0, 1.5e-3], [2000000, 1.0e-3], [4400000, 1.0e-4]]
stop: {seconds: 1180}
seed: 0

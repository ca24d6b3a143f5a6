# QMIX as published, with PyMARL's settings. Add an `env` and a `stop`.
# docs/algorithms/qmix.md lists what still differs.
algorithm: qmix
recurrent: true
model_config: {fcnet_hiddens: [64], fcnet_activation: relu}
mixing_embed_dim: 32
opt_type: rmsprop
lr: 5.0e-4
grad_clip: 5  # PyMARL's 10, for a loss that is half as large
gamma: 0.99
double_q: true
epsilon: [[0, 1.0], [50000, 0.05]]
replay_capacity: 5000
replay_capacity_unit: episodes
training_intensity: 32  # one update on 32 episodes for each episode played
# PyMARL counts these in episodes. Here an episode is taken to be 64 steps.
sequence_length: 64
train_batch_size_per_learner: 2048  # 32 episodes
num_steps_sampled_before_learning_starts: 2048
target_network_update_freq: 12800  # 200 episodes
# marl's additions are off.
mixer_skip: false
temperature: 0
td_lambda: 0
correct_traces: false
advantage_learning: 0
truncation_shrinkage: 0
center_values: false
weight_averaging: 0
layer_norm: false
normalize_observations: false
robust_normalization: false
normalize_rewards: false
auxiliary_loss_coeff: 0

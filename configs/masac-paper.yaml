# SAC as published, with one critic for the team. Add an `env` and a `stop`.
# docs/algorithms/masac.md lists what still differs.
algorithm: masac
model_config: {fcnet_hiddens: [256, 256], fcnet_activation: relu}
entropy_in_target: true
choice_critic: min
initial_alpha: 1.0
value_entropy: -1.0
choice_entropy: 0.98
lr: 3.0e-4
alpha_lr: 3.0e-4
grad_clip: null  # with no clip, one Adam takes the same steps as one for each network
gamma: 0.99
tau: 0.005
train_batch_size_per_learner: 256
training_intensity: 256  # one update for each env step
replay_capacity: 1000000
num_steps_sampled_before_learning_starts: 1000
evaluation_config: {explore: false}
# marl's additions are off.
n_step: 1
center_values: false
weight_averaging: 0
layer_norm: false
normalize_observations: false
robust_normalization: false
normalize_rewards: false
auxiliary_loss_coeff: 0

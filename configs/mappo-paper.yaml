# MAPPO as published, with its authors' settings for SMAC. Add an `env` and a `stop`.
# docs/algorithms/mappo.md lists what still differs.
algorithm: mappo
recurrent: true
sequence_length: 10
model_config: {fcnet_hiddens: [64, 64], fcnet_activation: relu}
layer_norm: true
normalize_observations: true  # in place of a LayerNorm on the inputs
normalize_values: true
train_batch_size_per_learner: 3200
minibatch_size: 3200
num_epochs: 15
lr: 5.0e-4
grad_clip: 10
gamma: 0.99
lambda_: 0.95
clip_param: 0.2
clip_value_loss: true
vf_loss_coeff: 1.0
entropy_coeff: 0.01
evaluation_config: {explore: false}
# marl's additions are off.
advantage_floor: 0
min_critic_width: 0
normalize_rewards: false
robust_normalization: false
auxiliary_loss_coeff: 0
teacher_share: 0

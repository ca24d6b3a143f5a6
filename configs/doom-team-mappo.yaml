# The ViZDoom team with MAPPO.
extends: doom-team
algorithm: mappo
train_batch_size_per_learner: 512
minibatch_size: 128
num_epochs: 4
advantage_floor: 0
min_critic_width: 0
evaluation_config: {explore: false}

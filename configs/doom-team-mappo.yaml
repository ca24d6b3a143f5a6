# The ViZDoom team with MAPPO.
extends: doom-team
algorithm: mappo
train_batch_size_per_learner: 512
minibatch_size: 128

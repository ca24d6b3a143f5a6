"""Playing envs with a policy, for training and for evaluation. It needs no Ray."""

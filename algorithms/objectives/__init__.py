"""What trains an actor: the networks that only a learner has, and the loss."""

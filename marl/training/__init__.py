"""The loop of sampling and learning. It needs no Ray."""

"""The trainer and its loop of sampling and learning. They need no RLlib."""

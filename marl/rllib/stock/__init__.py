"""RLlib's own algorithms, on our envs and under our device rules."""

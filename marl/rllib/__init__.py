"""Our side of RLlib: the env runner, the base algorithm, local mode and checkpoints."""

"""What a run stores: its folder, its metrics and its checkpoints."""

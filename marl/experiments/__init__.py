"""Running an experiment: its file, its run folder, its evaluation and its trained policy."""

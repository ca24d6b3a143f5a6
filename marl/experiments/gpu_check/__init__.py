"""`marl check-gpu`: everything that marl does on a GPU, tried on this machine."""

"""Starting Ray, and the runners and model servers that live in it."""

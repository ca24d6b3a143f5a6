"""A privileged teacher that sees the true scene, and predicts the pose error from any camera position."""

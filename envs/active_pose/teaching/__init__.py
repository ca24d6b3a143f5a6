"""A teacher that sees the true scene, and knows how well the pose model would do from any place."""

"""From frames to an estimate of the target's 3D pose."""

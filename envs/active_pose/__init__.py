"""Flying cameras film one person in a crowd, for the most accurate 3D pose."""

from marl.envs.active_pose.env import ActivePose

__all__ = ["ActivePose"]

"""Flying cameras film one person in a crowd, for the most accurate 3D pose."""

from typing import TYPE_CHECKING

from marl.lazy import lazy_exports

if TYPE_CHECKING:
    from marl.envs.active_pose.env import ActivePose

__all__ = ["ActivePose"]
__getattr__ = lazy_exports(__name__, {"env": ["ActivePose"]})  # a model server needs the pose model alone

"""`active-pose`: flying cameras film one person in a crowd, to estimate their 3D pose accurately."""

from typing import TYPE_CHECKING

from marl.lazy import lazy_exports

if TYPE_CHECKING:
    from marl.envs.active_pose.env import ActivePose

__all__ = ["ActivePose"]
__getattr__ = lazy_exports(__name__, {"env": ["ActivePose"]})  # model servers need only the pose model

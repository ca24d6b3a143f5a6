"""Joint names and bones. Joints match by name, so a simulator and a pose model may list different ones."""

from collections.abc import Sequence

import numpy as np

COCO17 = (
    "nose", "left_eye", "right_eye", "left_ear", "right_ear", "left_shoulder", "right_shoulder",
    "left_elbow", "right_elbow", "left_wrist", "right_wrist", "left_hip", "right_hip",
    "left_knee", "right_knee", "left_ankle", "right_ankle",
)  # fmt: skip
_LIMBS = ("wrist", "elbow", "shoulder", "hip", "knee", "ankle")
_CHAINS = [
    ("head", "neck"),
    ("left_shoulder", "right_shoulder"),
    ("left_hip", "right_hip"),
    *([f"{side}_{joint}" for joint in _LIMBS] for side in ("left", "right")),
]


def bones(names: Sequence[str]) -> list[tuple[int, int]]:
    """The pairs of indices into `names` that a bone joins."""
    pairs = [(chain[link], chain[link + 1]) for chain in _CHAINS for link in range(len(chain) - 1)]
    return [(names.index(a), names.index(b)) for a, b in pairs if a in names and b in names]


def sides(names: Sequence[str]) -> np.ndarray:
    """1 for a joint on the right, -1 on the left, else 0."""
    return np.array([name.startswith("right") - name.startswith("left") for name in names], float)

"""Noticing an env that does not draw its images, so that its agents train blind."""

import logging

import numpy as np

from marl.envs.specs.groups import Group
from marl.envs.specs.preprocessing import parts_of

logger = logging.getLogger("marl")
WATCHED_STEPS = 1000
ROUNDING = 1e-2  # relative: the features of one frame differ a little from batch to batch
ADVICE = (
    "Check that the env draws them. Some, such as PettingZoo's cooperative_pong, do so only with "
    "env_config.render_mode=rgb_array."
)


class StillImageWatch:
    """Warns if no image that a group's agents see changes in the first WATCHED_STEPS env steps."""

    def __init__(self, group: Group) -> None:
        # By agent: where `obs` holds the features of frames that `pixels` does not hold.
        self._spans = [
            [part.span for part in parts_of(agent) if "frame" in part.leaf and not part.kept]
            for agent in group.agents
        ]
        self._name, self._is_done, self._steps = group.name, not (group.image_bytes or any(self._spans)), 0
        self._first: dict[tuple[int, int], np.ndarray] = {}  # by the agent's place in the group, and part

    def add(self, pixels: np.ndarray, obs: np.ndarray, acting: np.ndarray) -> None:
        """Takes the columns `[steps, N, size]` of the agents that are `acting` `[steps, N]`."""
        if self._is_done:
            return
        for member in np.flatnonzero(acting.any(0)).tolist():
            rows = acting[:, member]
            parts = [pixels[rows, member], *(obs[rows, member, span] for span in self._spans[member])]
            for part, seen in enumerate(parts):
                first = self._first.setdefault((member, part), seen[0].copy())
                if not (np.allclose(seen, first, ROUNDING, 1e-5) if part else (seen == first).all()):
                    self._is_done = True
                    return
        self._steps += int(acting.any(1).sum())
        if self._steps >= WATCHED_STEPS:
            self._is_done = True
            found = "have not changed" if any(map(np.any, self._first.values())) else "have been black"
            logger.warning(f"The images that {self._name!r} sees {found} for {self._steps:,} steps. {ADVICE}")

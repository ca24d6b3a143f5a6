"""Noticing an env that does not draw its images, so that its agents train blind."""

import logging

import numpy as np

from marl.envs.specs.groups import Group

logger = logging.getLogger("marl")
WATCHED_STEPS = 1000
ADVICE = (
    "Check that the env draws them. Some, such as PettingZoo's cooperative_pong, do so only with "
    "env_config.render_mode=rgb_array."
)


class StillImageWatch:
    """Warns if no image that a group's agents see changes in the first WATCHED_STEPS env steps."""

    def __init__(self, group: Group) -> None:
        self._name, self._is_done, self._steps = group.name, not group.image_bytes, 0
        self._first: dict[int, np.ndarray] = {}  # by the agent's place in the group

    def add(self, pixels: np.ndarray, acting: np.ndarray) -> None:
        """Takes the images `[steps, N, bytes]` of the agents that are `acting` `[steps, N]`."""
        if self._is_done:
            return
        for member in np.flatnonzero(acting.any(0)).tolist():
            seen = pixels[acting[:, member], member]
            if (seen != self._first.setdefault(member, seen[0].copy())).any():
                self._is_done = True
                return
        self._steps += int(acting.any(1).sum())
        if self._steps >= WATCHED_STEPS:
            self._is_done = True
            found = "have not changed" if any(map(np.any, self._first.values())) else "have been black"
            logger.warning(f"The images that {self._name!r} sees {found} for {self._steps:,} steps. {ADVICE}")

"""Actions as a recording holds them: flat, and in the env's own units."""

from collections.abc import Iterator

import numpy as np

from marl.envs.specs.actions import Actions
from marl.envs.specs.groups import Team
from marl.envs.specs.spaces import EnvValue, plain_array


class ActionUnits:
    """Converts a team's actions `[..., N, K]` between a policy's scale and the env's units."""

    def __init__(self, team: Team) -> None:
        self._agents, self._continuous = team.agents, team.everyone.continuous
        ranges = np.zeros((4, *self._continuous.shape))
        for slot, agent in enumerate(team.agents):
            ranges[:, slot, : agent.actions.width] = agent.actions.ranges()
        self._centre, self._scale, self._low, self._high = ranges

    def to_env(self, rows: np.ndarray) -> np.ndarray:
        """What the env is given for a policy's actions."""
        return np.minimum(np.maximum(self._centre + self._scale * rows, self._low), self._high)

    def to_policy(self, values: np.ndarray) -> np.ndarray:
        """The inverse of `to_env`. A value beyond its bounds is clipped to them."""
        return (values.clip(self._low, self._high) - self._centre) / np.where(self._scale, self._scale, 1)

    def are_invalid(self, values: np.ndarray) -> np.ndarray:
        """Which actions `[..., N]` hold a value that is not finite, or a choice that does not exist."""
        is_no_choice = values != np.round(values).clip(self._low, self._high)
        return (~np.isfinite(values) | (is_no_choice & ~self._continuous)).any(-1)

    def flatten(self, slot: int, action: EnvValue) -> np.ndarray:
        """The row `[K]` of one agent's action, given as the env takes it. ValueError if it does not fit."""
        agent, row = self._agents[slot], np.zeros(self._continuous.shape)
        try:
            leaves = sorted(_leaves(agent.actions, action), key=lambda leaf: not leaf[0].choices)
            values = [plain_array(value).astype(float).reshape(space.width) for space, value in leaves]
            row[slot, : agent.actions.width] = np.concatenate(values)
        except (ValueError, TypeError, LookupError):
            row[slot] = np.nan
        if self.are_invalid(row)[slot]:
            raise ValueError(f"The action {action!r} of {agent.name} does not fit its space.")
        return row[slot]


def _leaves(space: Actions, action: EnvValue) -> Iterator[tuple[Actions, EnvValue]]:
    if space.parts is None:
        yield space, action
    for key, part in space.parts or ():
        yield from _leaves(part, action[key])

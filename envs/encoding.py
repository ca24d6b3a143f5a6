"""Between one env's dicts and the rows of the team's arrays."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from marl.envs.groups import Team, agent_name
from marl.envs.spaces import find_mask, writer_of
from marl.errors import EnvError

NOT_AGENTS = ("__all__", "__common__")


@dataclass
class Sight:
    """What E envs show, flat and padded. An absent agent's row is zero."""

    obs: np.ndarray  # float32 [E, N, D]
    state: np.ndarray  # float32 [E, S]; S may be 0
    present: np.ndarray  # bool [E, N]
    action_mask: np.ndarray  # bool [E, N, A]; the networks mask padded actions themselves

    @classmethod
    def empty(cls, team: Team, count: int) -> "Sight":
        shape = (count, len(team.agents))
        return cls(
            np.zeros((*shape, team.everyone.obs_size), np.float32),
            np.zeros((count, team.state_size), np.float32),
            np.zeros(shape, bool),
            np.ones((*shape, team.everyone.choices), bool),
        )

    def rows(self, indices: np.ndarray) -> "Sight":
        return Sight(*(array[indices] for array in vars(self).values()))

    def put(self, indices: np.ndarray, rows: "Sight") -> None:
        for name, array in vars(self).items():
            array[indices] = getattr(rows, name)


class _Slots(dict[Hashable, int]):
    """Agent ids to slots. A team knows only names, since it may come from a checkpoint."""

    def __init__(self, team: Team) -> None:
        self._by_name = {agent.name: slot for slot, agent in enumerate(team.agents)}

    def __missing__(self, id: Hashable) -> int:
        if agent_name(id) not in self._by_name:
            raise EnvError(f"There is no agent {id!r}. The possible agents are: {', '.join(self._by_name)}.")
        self[id] = self._by_name[agent_name(id)]
        return self[id]


class Encoder:
    def __init__(self, team: Team) -> None:
        self.slots = _Slots(team)
        self._writers = [writer_of(agent.observation) for agent in team.agents]
        self._decoders = [agent.actions.single_decoder() for agent in team.agents]
        self._choices = [
            agent.actions.choices[0] if agent.actions.is_discrete else 0 for agent in team.agents
        ]

    def write(
        self, sight: Sight, env: int, observations: Mapping[Any, Any], infos: Mapping[Any, Any], over: bool
    ) -> None:
        obs, present = sight.obs[env], sight.present[env]
        for agent, observation in observations.items():
            slot = self.slots[agent]
            try:
                self._writers[slot](observation, obs[slot])
            except (ValueError, KeyError, IndexError, TypeError) as error:
                problem = f"it lacks the key {error}" if isinstance(error, KeyError) else error
                raise EnvError(f"The observation of {agent!r} does not fit its space: {problem}.") from error
            present[slot] = True
            if (mask := find_mask(observation, infos.get(agent))) is not None:
                choices, mask = self._choices[slot], np.asarray(mask)
                if mask.shape != (choices,):
                    wanted = f"shape ({choices},)" if choices else "a Discrete action space"
                    raise EnvError(f"The action mask of {agent!r} has shape {mask.shape}; it needs {wanted}.")
                if mask.any():
                    sight.action_mask[env, slot, :choices] = mask
                elif not over:
                    raise EnvError(f"The action mask of {agent!r} allows no action, yet that agent must act.")

    def actions(self, agents: Any, rows: list[list[Any]]) -> dict[Any, Any]:
        """The env's own actions for `agents`, from the team's `[N][width]` rows."""
        slots, decoders = self.slots, self._decoders
        return {agent: decoders[slots[agent]](rows[slots[agent]]) for agent in agents}

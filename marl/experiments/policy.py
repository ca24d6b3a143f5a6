"""A trained policy, which needs no Ray, no simulator and no GPU."""

import os
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from marl.algorithms.actors import restore_actor
from marl.envs.encoding import NOT_AGENTS, Encoder, Sight, Slots
from marl.rllib.acting import TeamActor
from marl.rllib.checkpoint import Checkpoint


class Policy:
    def __init__(self, saved: Checkpoint, encoder: Callable[..., Any] | None) -> None:
        self._team = team = saved.team
        actors = {name: restore_actor(each, encoder) for name, each in saved.actors().items()}
        self._played = {slot for name in actors for slot in team.members[name]}
        self._actor, self._encoder = TeamActor(team, {}, actors), Encoder(team)
        self.reset()

    def reset(self) -> None:
        """Call at each episode's start: a recurrent policy forgets the last one."""
        self._memory, self._slots = self._actor.blank_memory(1), Slots(self._team)

    def act(
        self, observations: Mapping[Any, Any], infos: Mapping[Any, Any] | None = None
    ) -> dict[Hashable, Any]:
        """The greedy action of each agent in `observations`, but for those that a script or chance played.

        `infos` matters only if it holds masks.
        """
        if not isinstance(observations, Mapping):
            names = ", ".join(agent.name for agent in self._team.agents)
            raise TypeError(f"act() takes a dict from agent to observation. The agents are: {names}.")
        slots, sight = self._slots, Sight.empty(self._team, 1)
        own = {
            id: seen
            for id, seen in observations.items()
            if id not in NOT_AGENTS and slots[id] in self._played
        }
        self._encoder.write(sight, 0, slots, own, infos or {})
        actions, _, self._memory = self._actor.act(sight, self._memory, None)
        (decoded,) = self._encoder.decode(actions)
        return {id: decoded[slots[id]] for id in own}


def load_policy(path: str | os.PathLike[str], *, encoder: Callable[..., Any] | None = None) -> Policy:
    """The latest policy of a run folder or a Tune trial, or the policy of one checkpoint.

    One that was trained with `model_config.encoder` needs that class or function again.
    """
    return Policy(Checkpoint(path), encoder)

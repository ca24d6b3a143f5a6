"""A trained policy, which needs no Ray, no simulator and no GPU."""

import os
from collections.abc import Hashable, Mapping
from typing import Any

import torch

from marl.algorithms.actors import Actor, QActor, stochastic_actor
from marl.algorithms.settings import SETTINGS, QSettings
from marl.envs.encoding import NOT_AGENTS, Encoder, Sight
from marl.rllib.checkpoint import Checkpoint
from marl.rllib.sampler import TeamActor


class Policy:
    def __init__(self, saved: Checkpoint) -> None:
        self._team, weights = saved.team, saved.read("policy")
        by_value = issubclass(SETTINGS[saved.manifest["algorithm"]], QSettings)
        actors: dict[str, Actor] = {}
        for group in self._team.groups:
            actors[group.name] = actor = (QActor if by_value else stochastic_actor)(
                group, saved.manifest["network"]
            )
            actor.load_state_dict(
                {k.removeprefix("actor."): torch.tensor(v) for k, v in weights[group.name].items()}
            )
        self._actor, self._encoder = TeamActor(self._team, actors), Encoder(self._team)
        self.reset()

    def reset(self) -> None:
        """Call at each episode's start: a recurrent policy forgets the last one."""
        self._memory = self._actor.blank_memory(1)

    def act(
        self, observations: Mapping[Any, Any], infos: Mapping[Any, Any] | None = None
    ) -> dict[Hashable, Any]:
        """The greedy action of each agent in `observations`. `infos` matters only if it holds masks."""
        if not isinstance(observations, Mapping):
            names = ", ".join(agent.name for agent in self._team.agents)
            raise TypeError(f"act() takes a dict from agent to observation. The agents are: {names}.")
        observations = {key: value for key, value in observations.items() if key not in NOT_AGENTS}
        sight = Sight.empty(self._team, 1)
        self._encoder.write(sight, 0, observations, infos or {}, over=False)
        actions, _, self._memory = self._actor.act(sight, self._memory, None)
        return self._encoder.actions(observations, actions[0].tolist())


def load_policy(path: str | os.PathLike[str]) -> Policy:
    """The latest policy of a run folder or a Tune trial, or the policy of one checkpoint."""
    return Policy(Checkpoint(path))

"""A trained policy, which needs no Ray, no simulator and no GPU."""

import os
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from marl.algorithms.restoring import restore_actor
from marl.envs.adapters.results import NOT_AGENTS
from marl.envs.specs.encoding import Encoder, ObsBatch, Slots
from marl.envs.specs.groups import Team, agent_name, is_nameless
from marl.envs.specs.preprocessing import Preprocessor, raw_team
from marl.envs.specs.spaces import MASK_KEY, MASK_KEYS, find_mask, resized
from marl.errors import ConfigError
from marl.runs.checkpoint import Checkpoint, acting_of
from marl.runs.perception import saved_model
from marl.sampling.acting import TeamActor


class Policy:
    """A team's trained actors, which play one episode at a time."""

    def __init__(
        self,
        saved: Checkpoint,
        encoder: Callable[..., object] | None,
        seed: int = 0,
        actor: type | None = None,
        perception: object = None,
    ) -> None:
        self._actor_class, self._see = actor, saved_model(saved, perception)
        self._saved, self._build_encoder, self._seed = saved.actors(), encoder, seed
        self.acting = acting_of(saved.manifest)
        network = saved.manifest["network"]
        self._any_size = network["attention_dim"] and network["share_weights"] and len(saved.team.groups) == 1
        self._mask_keys = MASK_KEYS if saved.manifest["format"] > 5 else (MASK_KEY,)  # as in its training
        self._set_team(saved.team)

    def reset(self) -> None:
        """Starts an episode: a recurrent policy, or one that stacks frames, forgets the last."""
        self._memory, self._slots = self._actor.blank_memory(1), Slots(self._team)
        self._preprocessor, self._begun = Preprocessor(self._team, 1, self._see), False
        self._has_acted = False

    def act(
        self, observations: Mapping[Any, object], infos: Mapping[Any, object] | None = None
    ) -> dict[Hashable, Any]:
        """The action of each agent in `observations`, except those that a script or random play controlled.

        `infos` matters only for masks. A policy that was trained with those refuses to act without them.
        """
        if not isinstance(observations, Mapping):
            names = ", ".join(agent.name for agent in self._team.agents)
            raise TypeError(f"act() takes a dict from agent to observation. The agents are: {names}.")
        observations = {id: seen for id, seen in observations.items() if id not in NOT_AGENTS}
        if self._any_size and not self._begun:
            self._resize(observations)
        slots, obs_batch = self._slots, ObsBatch.empty(self._raw_team, 1)
        own = {id: seen for id, seen in observations.items() if slots[id] in self._played}
        self._check_masks(own, infos)
        self._encoder.write(obs_batch, 0, slots, own, infos or {})
        obs_batch = self._preprocessor.advance(obs_batch, np.array([0]))
        chosen = self._actor.act(obs_batch, self._memory, None)
        self._memory = chosen["memory"]
        (decoded,) = self._encoder.decode(chosen["action"])
        return {id: decoded[slots[id]] for id in own}

    def _check_masks(self, observations: Mapping[Any, object], infos: Mapping[Any, object] | None) -> None:
        """Refuses to act without masks. Some envs leave them out of a later info while all is legal."""
        for id, seen in observations.items():
            if find_mask(seen, (infos or {}).get(id)) is not None:
                continue
            source = self._team.agents[slot := self._slots[id]].masks
            is_due = source == "method" or (source and not self._has_acted)
            if is_due or (infos is None and (source or slot in self._met_masks)):
                by_method = f'act(observations, {{{id!r}: {{"action_mask": mask}}}})'
                cure = {"observation": "the whole observation", "method": f"the env's: {by_method}"}.get(
                    source
                )
                raise ConfigError(
                    f"This policy was trained with action masks, and {id!r} has none, so its action could be "
                    f"illegal. Give {cure or 'the infos too: act(observations, infos)'}."
                )
        self._has_acted = True

    def _set_team(self, team: Team) -> None:
        actors = {
            name: restore_actor(replace(each, group=team.group(name)), self._build_encoder, self._actor_class)
            for name, each in self._saved.items()
        }
        self._team, self._played = team, {slot for name in actors for slot in team.members[name]}
        self._raw_team = raw_team(team)
        masked = [team.members[name] for name, actor in actors.items() if actor.met_masks > 0]
        # Where the team says which of a group's agents have masks, the others need none.
        self._met_masks = {s for own in masked if not any(team.agents[s].masks for s in own) for s in own}
        self._actor, self._encoder = (
            TeamActor(team, {}, actors, self._seed),
            Encoder(self._raw_team, self._mask_keys),
        )
        self.reset()

    def _resize(self, observations: Mapping[Hashable, object]) -> None:
        """Fits a policy with attention to the agents and set sizes that an episode begins with."""
        team, new = self._team, [agent_name(id) for id in observations if not is_nameless(id)]
        with suppress(LookupError, TypeError, StopIteration):  # the encoder explains what does not fit
            layout = resized(team.agents[0].observation, next(iter(observations.values())))
            names = dict.fromkeys([*(agent.name for agent in team.agents), *new])
            agents = [replace(team.agents[0], name=name, observation=layout) for name in names]
            if agents != team.agents:
                members = {team.groups[0].name: list(range(len(agents)))}
                self._set_team(replace(team, agents=agents, members=members))
        self._begun = True


def load_policy(
    path: str | os.PathLike[str],
    *,
    encoder: Callable[..., object] | None = None,
    actor: type | None = None,
    perception: object = None,
    seed: int = 0,
) -> Policy:
    """The latest policy of a run folder or a Tune trial, or that of one checkpoint or of a preset.

    One that was trained with `model_config.encoder` needs that class or function again, as `encoder`. One
    of a custom policy class needs that class, as `actor`. `seed` is for one that acts by sampling.

    It takes raw frames, and loads the run's `perception` model itself. Give `perception` if that model has
    moved, or if it is a program and was trained elsewhere.
    """
    return Policy(Checkpoint(path), encoder, seed, actor, perception)

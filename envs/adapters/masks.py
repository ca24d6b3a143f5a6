"""Reads action masks that an env gives for all agents at once, or through a method or an attribute."""

import inspect
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from marl.envs.adapters.results import COMMON, ByAgent, Outcome
from marl.envs.specs.actions import Actions
from marl.envs.specs.encoding import flat_mask
from marl.envs.specs.spaces import MASK_KEY, MASK_KEYS, EnvValue, find_mask, plain_array, sample_of
from marl.errors import BadSample, ConfigError

NAMES = ("action_masks", "action_mask", "avail_actions", "get_avail_actions", "get_avail_agent_actions")


class MaskReader:
    """Finds an env's action masks, and copies each agent's into its info as `action_mask`."""

    def __init__(
        self, layers: Sequence[Any], actions: Mapping[Hashable, Actions], first: Outcome, numbered: bool
    ) -> None:
        """`layers` is the env and its wrappers, outermost first. `numbered` agents are known by position."""
        self._actions, self._numbered = actions, numbered
        self.name, self._holder, self._takes_agent = "", None, False
        given = [find_mask(seen, first.infos.get(agent)) for agent, seen in first.observations.items()]
        given.append(find_mask(None, first.infos.get(COMMON)))
        if any(each.choices for each in actions.values()) and all(mask is None for mask in given):
            found = ((name, env) for env in layers for name in NAMES if hasattr(env, name))
            self.name, self._holder = next(found, ("", None))
        if self.name and callable(method := getattr(self._holder, self.name)):
            self._takes_agent = _takes_agent(method)

    def misses(self, agents: Iterable[Hashable]) -> bool:
        """Whether a new reader is needed, because the env has made new agent ids at this reset."""
        return bool(self.name) and not self._actions.keys() >= set(agents)

    def added(self, outcome: Outcome) -> Outcome:
        """The outcome with the masks in its infos."""
        try:
            masks = self._read(outcome)
        except Exception:
            if not outcome.truncated:  # nobody acts after a truncation, and some envs have no masks then
                raise
            return outcome
        infos = {agent: {**(outcome.infos.get(agent) or {}), MASK_KEY: mask} for agent, mask in masks.items()}
        return outcome._replace(infos={**outcome.infos, **infos}) if infos else outcome

    def _read(self, outcome: Outcome) -> ByAgent:
        acting = [
            agent
            for agent, seen in outcome.observations.items()
            if agent in self._actions
            and self._actions[agent].choices
            and find_mask(seen, outcome.infos.get(agent)) is None
        ]
        if not acting:
            return {}
        common = outcome.infos.get(COMMON, {})
        if name := next((key for key in MASK_KEYS if key in common), ""):
            masks = self._by_agent(common[name], acting)
        elif not (name := self.name):
            return {}
        elif self._takes_agent:
            method, order = getattr(self._holder, name), list(self._actions)
            by_number = self._numbered or name == "get_avail_agent_actions"
            masks = {agent: method(order.index(agent) if by_number else agent) for agent in acting}
        else:
            value = getattr(self._holder, name)
            masks = self._by_agent(value() if callable(value) else value, acting)
        return {agent: self._checked(name, agent, mask) for agent, mask in masks.items() if mask is not None}

    def _by_agent(self, masks: EnvValue, acting: list[Hashable]) -> ByAgent:
        """Splits masks by agent: from a dict, a row per agent, rows concatenated, or one mask for all."""
        everyone, masks = list(self._actions), plain_array(masks) if hasattr(masks, "detach") else masks
        if isinstance(masks, Mapping):
            if self._numbered:
                masks = dict(masks) | {id: masks[i] for i, id in enumerate(everyone) if i in masks}
            if not masks.keys().isdisjoint(everyone):
                return {agent: masks.get(agent) for agent in acting}
        elif isinstance(masks, list | tuple | np.ndarray) and self._flat(acting[0], masks) is None:
            sizes = [sum(each.choices) for each in self._actions.values()]
            if len(masks) == sum(sizes) != len(everyone):
                masks = np.split(np.asarray(masks), np.cumsum(sizes)[:-1])
            for agents in (everyone, acting, everyone[: len(masks)] if self._numbered else []):
                if len(masks) == len(agents) and set(acting) <= set(agents):
                    return {agent: masks[agents.index(agent)] for agent in acting}
        if masks is not None and len(acting) > 1 and hasattr(self._holder, "agent_selection"):
            raise ConfigError(
                f"The env's `{self.name}` covers only the current agent, but the env is parallelizable, "
                "so all agents act at once. Make it a method that takes the agent."
            )
        return dict.fromkeys(acting, masks)

    def _flat(self, agent: Hashable, mask: object) -> np.ndarray | None:
        """The agent's mask as one flat row of 0s and 1s, or None if `mask` is not valid for it."""
        actions = self._actions[agent]
        try:
            flat = flat_mask(mask, actions)
        except (TypeError, ValueError):
            return None
        return flat if len(flat) == sum(actions.choices) and ((flat == 0) | (flat == 1)).all() else None

    def _checked(self, name: str, agent: Hashable, mask: object) -> np.ndarray:
        if (flat := self._flat(agent, mask)) is None:
            raise BadSample(
                f"The env's `{name}` must give {agent!r} a 0 or a 1 for each of its "
                f"{sum(self._actions[agent].choices)} actions, not {repr(mask)[:100]}. If it is not an "
                f"action mask, rename it, or hide it behind a wrapper with `{name} = None`.",
                sample_of(mask, "mask"),
            )
        return flat.astype(np.int8)


def _takes_agent(method: Any) -> bool:
    try:
        first = next(iter(inspect.signature(method).parameters.values()), None)
    except ValueError:  # compiled, with no signature
        return False
    if first is None or first.kind > first.POSITIONAL_OR_KEYWORD:
        return False
    return first.default is first.empty or first.name.startswith("agent")

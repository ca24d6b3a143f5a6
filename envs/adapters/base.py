"""The one interface, of dicts keyed by agent, that every kind of single env is brought to."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from marl.envs.adapters import results
from marl.envs.adapters.results import ByAgent, Results
from marl.envs.specs.spaces import sample_of
from marl.errors import BadSample, EnvError

NOBODY: ByAgent = {}


class Outcome(NamedTuple):
    """A reset or a step, as the team sees it."""

    observations: ByAgent  # of the agents that act next, or would but for a truncation
    infos: ByAgent
    rewards: ByAgent = NOBODY
    terminated: bool = False
    truncated: bool = False
    cut: ByAgent = NOBODY  # the last observations of agents truncated while the others go on


class Adapter(ABC):
    """One env. Its agents and spaces are asked for only after a first `reset`."""

    groups: Mapping[str, Sequence[Any]] | None = None  # the env's own
    time_limit: int | None = None  # from this step on, a termination is a truncation

    def __init__(self, env: Any) -> None:
        self.env, self._takes_seed, self._steps = env, True, 0
        self._names_seed = "seed" in inspect.signature(env.reset).parameters

    @abstractmethod
    def agents(self, first: Outcome) -> list[Hashable]:
        """Every agent that can ever act."""

    @abstractmethod
    def spaces_of(self, agent: Hashable) -> tuple[Any, Any]:
        """Observation and action space, as Gymnasium's."""

    @abstractmethod
    def reset(self, seed: int) -> Outcome:
        """Begins an episode."""

    @abstractmethod
    def step(self, actions: dict[Any, Any]) -> Outcome:
        """Takes an action for each agent in the last outcome's observations."""

    @property
    def inner(self) -> Any:
        """The object that may have `state()` and `state_space`."""
        return self.env

    @property
    def core(self) -> Any:
        """The env inside its wrappers."""
        return getattr(self.env, "unwrapped", self.env)

    def render(self, insist: bool) -> np.ndarray | None:
        """An RGB picture, if the env draws one. `insist` switches it to `rgb_array`, if it can."""
        core = self.core
        if getattr(core, "render_mode", None) != "rgb_array":
            metadata = getattr(core, "metadata", {})
            modes = metadata.get("render_modes") or metadata.get("render.modes")
            if not insist or (modes and "rgb_array" not in modes) or not hasattr(core, "render"):
                return None
            core.render_mode = "rgb_array"
        try:  # on the core, since wrappers may hold on to the old mode
            if "mode" in inspect.signature(core.render).parameters:
                return core.render(mode="rgb_array")
            return core.render()
        except NotImplementedError:
            return None

    def _seeded_reset(self, seed: int) -> Any:
        """What the env's `reset` returns. An older env gets its seed through `seed()`."""
        self._steps = 0
        set_seed = getattr(self.env, "seed", None) or getattr(self.core, "seed", None)
        if callable(set_seed) and not (self._names_seed and self._takes_seed):
            set_seed(seed)
        if self._takes_seed:
            try:
                return self.env.reset(seed=seed)
            except TypeError as error:
                # Its signature cannot tell: a wrapper may pass `**kwargs` to an env that takes none.
                if "reset() got an unexpected keyword argument" not in str(error):
                    raise
                self._takes_seed = False
                if callable(set_seed) and self._names_seed:
                    set_seed(seed)
        return self.env.reset()

    def _dict_reset(self, seed: int) -> tuple[ByAgent, ByAgent]:
        """The observations and infos of an env that keys them by agent."""
        result = self._seeded_reset(seed)
        if isinstance(result, Mapping):
            return result, {}
        if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[0], Mapping)):
            raise EnvError(
                "reset() must return (observation, info), with a dict from agent to observation, not "
                f"{repr(result)[:100]}."
            )
        return result[0], results.infos_by_agent(result[1], list(result[0]))

    def _results(
        self, result: Sequence[Any], agents: Sequence[Hashable], acted: Sequence[Hashable]
    ) -> Results:
        """A step's five results by agent, with any time limit as a truncation. Rows follow `agents`."""
        observations, rewards, terminated, truncated, infos = result
        step = Results(
            results.observations_by_agent(observations, agents),
            results.rewards_by_agent(rewards, agents, acted),
            results.flags_by_agent(terminated, agents, acted, "terminated flag"),
            results.flags_by_agent(truncated, agents, acted, "truncated flag"),
            results.infos_by_agent(infos, agents, acted),
        )
        self._steps += 1
        if not any(step.terminated.values()):
            return step
        involved = list(dict.fromkeys([*acted, *step.observations]))
        late = self.time_limit is not None and self._steps >= self.time_limit
        return step.with_time_limit(involved if late else results.out_of_time(step, involved))


def living_outcome(step: Results, acted: Iterable[Hashable], candidates: Iterable[Hashable]) -> Outcome:
    """The outcome where the episode goes on while any of the `candidates` has no flag."""
    living = [agent for agent in candidates if not (step.terminated.get(agent) or step.truncated.get(agent))]
    cut = truncated_among(acted, step)
    if living:
        return Outcome(only(step.observations, living), step.infos, step.rewards, cut=last(step, cut))
    return Outcome(last(step, cut), step.infos, step.rewards, not cut, bool(cut))


def only(observations: ByAgent, agents: Iterable[Hashable]) -> dict[Any, Any]:
    """The observations of these agents, who must each have one."""
    try:
        return {agent: observations[agent] for agent in agents}
    except KeyError as error:
        sample = sample_of(dict(observations), "observation")
        raise BadSample(f"The agent {error} is alive, but has no observation.", sample) from None


def truncated_among(agents: Iterable[Hashable], step: Results) -> list[Hashable]:
    """Those of the `agents` that are truncated and not terminated."""
    return [agent for agent in agents if step.truncated.get(agent) and not step.terminated.get(agent)]


def last(step: Results, agents: Iterable[Hashable]) -> dict[Any, Any]:
    """Their last observations, which some envs leave out."""
    return {agent: step.observations[agent] for agent in agents if agent in step.observations}

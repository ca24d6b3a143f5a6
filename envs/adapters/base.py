"""`Adapter`: the common interface, with dicts keyed by agent, for every kind of unbatched env."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from gymnasium.spaces import Space

from marl.envs.adapters import results
from marl.envs.adapters.masks import MaskReader
from marl.envs.adapters.results import AgentIds, ByAgent, Outcome, Results
from marl.envs.adapters.wrappers import classes_from, layers, overrides
from marl.envs.calling import reset_with
from marl.envs.curriculum import Heard, Listener, Options
from marl.envs.specs.actions import Actions
from marl.envs.specs.options import Grouping
from marl.envs.specs.spaces import EnvValue
from marl.errors import EnvError

UserEnv: TypeAlias = Any  # an env of any library and version


class Adapter(ABC):
    """Wraps one env. Call `reset` once before asking for its agents or spaces."""

    groups: Grouping | None = None  # groups that the env itself declares
    time_limit: int | None = None  # from this step on, a termination is a truncation
    reset_options: Mapping[str, object] | None = None  # from the current curriculum stage
    reads_state = False  # whether each outcome holds the env's `state()`
    wrappers: Sequence[UserEnv] = ()  # RLlib wrappers, outermost first; subclasses may add methods
    is_rllibs = False  # whether the user gave a MultiAgentEnv
    numbers_agents = False  # whether the env identifies agents by position, not by id

    def __init__(self, env: UserEnv) -> None:
        self.env, self._takes_seed, self._steps = env, True, 0
        self._names_seed = "seed" in inspect.signature(env.reset).parameters
        self._masks: MaskReader | None = None
        self._listener: Listener | None = None  # until the env is known to read its options

    @abstractmethod
    def agents(self, first: Outcome) -> list[Hashable]:
        """Every agent that can ever act."""

    @abstractmethod
    def spaces_of(self, agent: Hashable) -> tuple[Space, Space]:
        """An agent's observation space and action space, as Gymnasium spaces."""

    def reset(self, seed: int) -> Outcome:
        """Begins an episode."""
        if self._listener and self._listener.is_satisfied(self.reset_options):
            self._listener = None
        outcome = self._reset(seed)
        if self._masks is None or self._masks.misses(outcome.observations):
            actions = {agent: Actions.of(self.spaces_of(agent)[1]) for agent in self.agents(outcome)}
            holders = [*self.wrappers, *layers(self.env), self.core]
            self._masks = MaskReader(holders, actions, outcome, self.numbers_agents)
        return self._completed(outcome)

    def step(self, actions: dict[Hashable, object]) -> Outcome:
        """Steps the env. `actions` has one for each agent in the last outcome's observations."""
        return self._completed(self._step(actions))

    def try_options(self, options: Options, seed: int) -> Heard:
        """Resets with a curriculum's `options`, and reports which of them the env reads."""
        self._listener = self._listener or Listener(self.env)
        self._call_reset(options, seed)
        return self._listener.heard()

    @property
    def mask_method(self) -> str:
        """The name of the env's method or attribute that gives action masks, or "". Valid after `reset`."""
        return self._masks.name if self._masks else ""

    @cached_property
    def inner(self) -> UserEnv:
        """The object that may have `state()` and `state_space`."""
        holders = self._state_holders()
        return next((each for each in holders if callable(getattr(each, "state", None))), holders[-1])

    @property
    def core(self) -> UserEnv:
        """The unwrapped env."""
        return getattr(self.env, "unwrapped", self.env)

    def render(self, insist: bool) -> np.ndarray | None:
        """An RGB frame, or None. With `insist`, first switches the env to `rgb_array` mode if it can."""
        core = self.core
        drawer = next((each for each in self.wrappers if overrides(each, "render")), core)
        if getattr(core, "render_mode", None) != "rgb_array":
            metadata = getattr(core, "metadata", None) or {}
            modes = metadata.get("render_modes") or metadata.get("render.modes")
            if not insist or (modes and "rgb_array" not in modes) or not hasattr(drawer, "render"):
                return None
            core.render_mode = "rgb_array"
        try:  # use the unwrapped env, since wrappers may have cached the old mode
            if "mode" in inspect.signature(drawer.render).parameters:
                return drawer.render(mode="rgb_array")
            return drawer.render()
        except NotImplementedError:
            return None

    def _completed(self, outcome: Outcome) -> Outcome:
        """Adds the action masks and the global state that the env gives apart from its results."""
        if outcome.terminated:  # nothing is learned from either then, and some envs have none
            return outcome
        if self._masks and (self._masks.name or results.COMMON in outcome.infos):
            outcome = self._masks.added(outcome)
        if self.reads_state and (outcome.observations or outcome.truncated):
            outcome = outcome._replace(state=self.inner.state())
        return outcome

    def _reset(self, seed: int) -> Outcome:
        """Resets the env. `reset` then adds any masks that are not in the observations or infos."""
        raise NotImplementedError

    def _step(self, actions: dict[Hashable, object]) -> Outcome:
        """Steps the env. `step` then adds any masks that are not in the observations or infos."""
        raise NotImplementedError

    def _state_holders(self) -> list[UserEnv]:
        """The objects on which to look for `state()`, outermost first."""
        return [*self.wrappers, self.env]

    def _call_reset(self, options: Options | None, seed: int) -> EnvValue:
        """Calls the env's `reset`. An older env that takes no `seed` argument is seeded through `seed()`."""
        self._steps = 0
        reset = self._listener.around(self.env.reset) if self._listener else self.env.reset
        set_seed = getattr(self.env, "seed", None) or getattr(self.core, "seed", None)
        if callable(set_seed) and not (self._names_seed and self._takes_seed):
            set_seed(seed)
        if self._takes_seed:
            try:
                return reset_with(options, reset, seed=seed)
            except TypeError as error:
                # Checking the signature is not enough: a wrapper may forward `**kwargs` that the env rejects.
                if "reset() got an unexpected keyword argument" not in str(error):
                    raise
                self._takes_seed = False
                if callable(set_seed) and self._names_seed:
                    set_seed(seed)
        return reset_with(options, reset)

    def _dict_reset(self, seed: int) -> tuple[ByAgent, ByAgent]:
        """The observations and infos of an env that keys them by agent."""
        result = self._call_reset(self.reset_options, seed)
        if isinstance(result, Mapping):
            return result, {}
        if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[0], Mapping)):
            raise EnvError(
                "reset() must return (observation, info), with a dict from agent to observation, not "
                f"{repr(result)[:100]}."
            )
        return result[0], results.infos_by_agent(result[1], list(result[0]))

    def _results(self, result: Sequence[EnvValue], agents: AgentIds, acted: AgentIds) -> Results:
        """Keys a step's five results by agent, and turns a time limit into a truncation."""
        self._steps += 1
        if results.is_uneventful(step := Results._make(result)):
            return step
        observations, rewards, terminated, truncated, infos = step
        terminations = results.flags_by_agent(terminated, agents, acted, "terminated flag")
        truncations = results.flags_by_agent(truncated, agents, acted, "truncated flag")
        if observations is None and any([*terminations.values(), *truncations.values()]):
            observations = {}  # some envs return no final observation
        step = Results(
            results.observations_by_agent(observations, agents),
            results.rewards_by_agent(rewards, agents, acted),
            terminations,
            truncations,
            results.infos_by_agent(infos, agents, acted),
        )
        if not any(step.terminated.values()):
            return step
        involved = list(dict.fromkeys([*acted, *step.observations]))
        late = self.time_limit is not None and self._steps >= self.time_limit
        return step.with_time_limit(involved if late else step.out_of_time(involved))


def close_env(env: UserEnv) -> None:
    """Closes an env of any kind. RLlib's group wrapper never closes the one inside it."""
    if "GroupAgentsWrapper" in classes_from("ray.rllib", env) and not overrides(env, "close"):
        env = env.env
    if hasattr(env, "close"):
        env.close()

"""The fixed set of commands that a worker runs on its env, in whichever process the env lives.

Arguments and results are plain data, so each command costs one message to an env in its own process.
"""

import logging
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from marl.devices.context import context
from marl.envs.adapters.detection import adapt
from marl.envs.adapters.old_gym import as_gymnasium
from marl.envs.adapters.results import Outcome
from marl.envs.batched import BatchedEnv, Observation, Step
from marl.envs.calling import reset_with
from marl.envs.curriculum import Heard, Listener, Options
from marl.envs.engines.arenas import Arenas
from marl.envs.engines.game import Game
from marl.envs.specs import targets
from marl.envs.specs.actions import Actions
from marl.envs.specs.groups import Agent, Team, agent_names, form_team
from marl.envs.specs.options import EnvOptions
from marl.envs.specs.spaces import (
    MASK_KEY,
    Layout,
    carries_state,
    find_mask,
    layout_of,
    plain_array,
    sample_of,
    space_like,
)
from marl.errors import ConfigError

logger = logging.getLogger("marl")
COMMANDS = {"describe", "reset", "step", "render", "try_options", "warm_up", "baseline", "restart"}
WHICH_STATE = (
    "Say what it is: `observed_state: own` for each agent's own reading, which its policy sees, or "
    "`observed_state: global` for the global state, which only mixers and critics see."
)


class Description(NamedTuple):
    """What a first reset shows of an env."""

    team: Team
    agent_ids: list[Hashable]
    observation_spaces: list[spaces.Space]  # by slot
    state_space: spaces.Space
    state_source: str = ""  # of a single env: "observation", "method", or "" if it has no global state
    baselines: Sequence[str] = ()  # this and the next two are a BatchedEnv's
    stand_in: bool = False
    restarts_alone: bool = False


class SingleEnvCommands:
    """The commands of one env of any library."""

    def __init__(self, env: object, options: EnvOptions) -> None:
        self.adapter, self._options = adapt(env, options), options
        self.step, self.render = self.adapter.step, self.adapter.render
        self.try_options = self.adapter.try_options

    def describe(self, seed: int) -> Description:
        """Resets the env, since many envs know their agents and their state only after a reset."""
        adapter, options = self.adapter, self._options
        first = adapter.reset(seed)
        ids = adapter.agents(first)
        pairs = [adapter.spaces_of(id) for id in ids]
        observed = [space for space, _ in pairs]
        is_global = self._observes_global_state(observed, first)
        layout = partial(layout_of, rows=options.max_observed_rows, hides_state=is_global)
        agents = [
            Agent(name, layout(seen), Actions.of(acted), self._mask_source(first, id, seen))
            for id, name, (seen, acted) in zip(ids, agent_names(ids), pairs, strict=True)
        ]
        agents = [agent if agent.actions.choices else replace(agent, masks="") for agent in agents]
        source, state_space = self._find_state(observed, is_global)
        groups, declared = options.groups or adapter.groups, targets.declared_by(adapter.core)
        team = form_team(agents, groups, layout(state_space), declared, options.self_play)
        return Description(team, ids, observed, state_space, source)

    def reset(
        self, seed: int, options: Options | None, reads_state: bool, lists_agents: bool
    ) -> tuple[Outcome, list[Hashable] | None]:
        """Begins an episode. Returns its first outcome, and with `lists_agents` the ids of all its agents."""
        self.adapter.reset_options, self.adapter.reads_state = options, reads_state
        first = self.adapter.reset(seed)
        return first, self.adapter.agents(first) if lists_agents else None

    def warm_up(self, seed: int) -> None:
        """Resets a new env, since some envs launch their simulator only then."""
        self.adapter.reset(seed)

    def _mask_source(self, first: Outcome, agent: Hashable, observed: spaces.Space) -> str:
        """Where an agent's action masks are, as far as a first reset shows."""
        if isinstance(observed, spaces.Dict) and find_mask(observed.spaces, None) is not None:
            return "observation"
        if find_mask(first.observations.get(agent), first.infos.get(agent)) is None:
            return ""
        return "method" if self.adapter.mask_method else "info"

    def _observes_global_state(self, observed: Sequence[spaces.Space], first: Outcome) -> bool:
        """Whether a `state` beside `obs` is the global state. Refuses an env that could mean either."""
        adapter, options = self.adapter, self._options
        if options.observed_state:
            return options.observed_state == "global"
        if len(observed) == 1 or not any(map(carries_state, observed)):
            return False
        # The convention of RLlib's former QMIX.
        is_grouped = adapter.is_rllibs and (adapter.groups or options.mixes)
        if not (is_grouped and all(map(carries_state, observed))):
            raise ConfigError(f"The agents observe a `state` beside `obs`. {WHICH_STATE}")
        seen = [each for each in first.observations.values() if isinstance(each, Mapping)]
        states = [sample_of(each.get("state"), "state") for each in seen]
        for state in states:
            if not all(np.array_equal(part, state.get(key, ())) for key, part in states[0].items()):
                raise ConfigError(f"The `state` beside `obs` differs from agent to agent. {WHICH_STATE}")
        return True

    def _find_state(self, observed: list[spaces.Space], is_observed: bool) -> tuple[str, spaces.Space]:
        """Where the env gives its global state, and that state's space."""
        if is_observed and observed and all(map(carries_state, observed)):
            return "observation", observed[0]["state"]  # type: ignore[index]
        inner = self.adapter.inner
        try:
            state = inner.state() if callable(getattr(inner, "state", None)) else None
        except (NotImplementedError, AttributeError) as error:
            # PettingZoo's stub reads `metadata` to word its refusal, and many envs have none, or None.
            stubs = ("metadata", "get") if getattr(inner, "metadata", {}) is None else ("metadata",)
            if getattr(error, "name", "metadata") not in stubs:
                raise
            state = None
        if state is None:
            return "", spaces.Tuple([])
        declared = as_gymnasium(getattr(inner, "state_space", None))
        return "method", declared if isinstance(declared, spaces.Space) else space_like(state)


class BatchedEnvCommands:
    """The commands of a BatchedEnv that is meant to hold `num_envs` envs."""

    def __init__(self, env: BatchedEnv, options: EnvOptions, num_envs: int) -> None:
        self._env, self._options = env, options
        self._layout, self._actions = _checked_spaces(env, num_envs, options)
        self._listener: Listener | None = None  # until the env is known to read a curriculum's options

    def describe(self, seed: int) -> Description:
        """Resets the first env, whose observation shows whether there are masks and a state."""
        env, options = self._env, self._options
        first = reset_with(options.reset_options, env.reset, np.array([0]), [seed])
        for error in first.failed.values():
            raise error
        state = space_like(() if first.state is None else plain_array(first.state)[0])
        masks = "" if first.action_mask is None else "info"
        if not masks and mask_of(first, self._actions) is not None:
            masks = "observation"
        ids = list(env.possible_agents)
        agents = [Agent(name, self._layout, self._actions, masks) for name in agent_names(ids)]
        team = form_team(
            agents, options.groups, layout_of(state), targets.declared_by(env), options.self_play
        )
        observed, baselines = [env.observation_space] * len(ids), list(self._baselines)
        restarts_alone = type(env).restart is not BatchedEnv.restart
        return Description(team, ids, observed, state, "", baselines, env.stand_in, restarts_alone)

    def reset(self, indices: np.ndarray, seeds: Sequence[int], options: Options | None) -> Observation:
        """Begins episodes in the envs at `indices`."""
        if self._listener and self._listener.is_satisfied(options):
            self._listener = None
        reset = self._listener.around(self._env.reset) if self._listener else self._env.reset
        return reset_with(options, reset, indices, seeds)

    def step(self, actions: np.ndarray) -> Step:
        """Advances every env."""
        return self._env.step(actions)

    def render(self, index: int) -> np.ndarray | None:
        """A picture of one env."""
        return self._env.render(index)

    def restart(self, index: int) -> None:
        """Relaunches one env."""
        self._env.restart(index)

    def try_options(self, options: Options, seed: int) -> Heard:
        """Resets the first env with a curriculum's `options`, to find out which of them it reads."""
        self._listener = self._listener or Listener(self._env)
        reset_with(options, self._listener.around(self._env.reset), np.array([0]), [seed])
        return self._listener.heard()

    def warm_up(self, seed: int) -> None:
        """Resets all the envs, since some launch their simulators only then."""
        indices = np.arange(self._env.num_envs)
        self.reset(indices, (seed + indices).tolist(), self._options.reset_options)

    def baseline(self, name: str, seen: Observation) -> np.ndarray:
        """The actions of one of the env's own baselines."""
        return self._baselines[name](seen)

    @cached_property
    def _baselines(self) -> Mapping[str, Callable[[Observation], np.ndarray]]:
        return self._env.baselines()


class GameCommands:
    """The commands of a game engine's process, of whose arenas at most `num_envs` are used."""

    def __init__(self, game: Game, options: EnvOptions, num_envs: int) -> None:
        if options.max_agents:
            raise ConfigError("max_agents is for envs whose spaces are lists. A game's agents are fixed.")
        self._game, self._options = game, options
        arenas = Arenas(game, num_envs, options.time_limit)
        self.reset, self.step, self.render = arenas.reset, arenas.step, arenas.render

    def describe(self, seed: int) -> Description:
        """The agents of one arena, as the game has declared them."""
        game, options, here = self._game, self._options, context()
        for warning in game.warnings if here.runner_index <= 1 and not here.evaluation else ():
            logger.warning(warning)
        ids, observed = list(game.spaces), list[spaces.Space](seen for seen, _ in game.spaces.values())
        if not options.observed_state and len(ids) > 1 and any(map(carries_state, observed)):
            raise ConfigError(f"The agents observe a `state` beside `obs`. {WHICH_STATE}")
        is_global = options.observed_state == "global" and all(map(carries_state, observed))
        agents = [
            Agent(
                name,
                layout_of(seen, hides_state=is_global),
                Actions.of(acted),
                "observation" * (MASK_KEY in seen.spaces),
            )
            for name, (seen, acted) in zip(agent_names(ids), game.spaces.values(), strict=True)
        ]
        state = game.spaces[ids[0]][0]["state"] if is_global else spaces.Tuple([])
        needs_sides = options.self_play and len(game.groups) == 1
        groups = options.groups or (None if needs_sides else game.groups)
        team = form_team(agents, groups, layout_of(state), opposed=options.self_play)
        return Description(team, ids, observed, state, "observation" if is_global else "")

    def try_options(self, options: Options, seed: int) -> Heard:
        """Refuses options that the game cannot be sent. Which of them it reads cannot be seen."""
        self._game.check_parameters(options)
        return list(options), False

    def warm_up(self, seed: int) -> None:
        """Does nothing, since a game is launched when it is built."""


def kind_of(env: object) -> tuple[bool, int]:
    """Whether an env is a BatchedEnv, and the number of its arenas if it is a game, or else 0."""
    return isinstance(env, BatchedEnv), env.num_arenas if isinstance(env, Game) else 0


def commands_of(
    env: object, options: EnvOptions, num_envs: int
) -> SingleEnvCommands | BatchedEnvCommands | GameCommands:
    """The commands that suit an env."""
    if isinstance(env, Game):
        return GameCommands(env, options, num_envs)
    if isinstance(env, BatchedEnv):
        return BatchedEnvCommands(env, options, num_envs)
    return SingleEnvCommands(env, options)


def mask_of(seen: Observation, actions: Actions) -> object:
    """A BatchedEnv's action masks: its `action_mask`, or else a key of `obs` such as `avail_actions`."""
    return find_mask(seen.obs, None) if seen.action_mask is None and actions.choices else seen.action_mask


def _checked_spaces(env: BatchedEnv, num_envs: int, options: EnvOptions) -> tuple[Layout, Actions]:
    """One agent's layout and actions. Refuses an env that breaks the protocol."""
    name = type(env).__name__
    for attribute in ("num_envs", "possible_agents", "observation_space", "action_space"):
        if not hasattr(env, attribute):
            raise ConfigError(f"{name} is a BatchedEnv, so it must set `{attribute}`.")
    if env.num_envs != num_envs:
        raise ConfigError(
            f"{name} holds {env.num_envs} envs, but num_envs_per_env_runner is {num_envs}. "
            "Size it by marl.context().num_envs."
        )
    space = env.observation_space
    boxes = space.spaces if isinstance(space, spaces.Dict) else {None: space}
    if not all(isinstance(each, spaces.Box) for each in boxes.values()):
        raise ConfigError(f"A BatchedEnv observes through a Box or a Dict of them, but {name} has {space}.")
    hides_state = options.observed_state == "global"
    if carries_state(space) and not options.observed_state and len(env.possible_agents) > 1:
        raise ConfigError(
            f"{name} observes a `state` beside `obs`. If it is each agent's own reading, set "
            "`observed_state: own`. Give a global state as the Observation's own field."
        )
    layout, actions = layout_of(space, hides_state=hides_state), Actions.of(env.action_space)
    if actions.parts:
        raise ConfigError(f"A BatchedEnv takes its actions as one array, but {name} has {env.action_space}.")
    if options.max_agents:
        raise ConfigError(f"max_agents is for envs whose spaces are lists, and {name} is a BatchedEnv.")
    if dict(layout.get("entries", [(None, layout)])).keys() != boxes.keys():
        raise ConfigError(f"{name} must give its masks and state as the Observation's own fields.")
    return layout, actions

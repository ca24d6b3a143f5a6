"""`smax` and `overcooked`: two of JaxMARL's envs, each as a BatchedEnv. Needs marl-sim[jaxmarl]."""

import importlib
import io
import math
import os
import sys
import threading
import warnings
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from typing import Any, Literal
from unittest import mock

import numpy as np
from gymnasium import spaces

from marl.devices.context import context
from marl.envs.batched import BatchedEnv, Observation, Step
from marl.envs.registry import check_name
from marl.errors import ConfigError, nearest
from marl.files import cache_folder
from marl.schema import values as kinds
from marl.schema.section import Section, setting

Tree = Any  # JAX arrays, perhaps nested
# marl reads a uint8 image as 0 to 1. Most of Overcooked's layers are binary, but these count up.
LARGEST_IN_LAYER = {16: 3, 17: 3, 18: 3, 19: 3, 20: 19}
LAYER_SCALES = np.array([255 // LARGEST_IN_LAYER.get(layer, 1) for layer in range(26)], np.uint8)
_importing = threading.Lock()  # shards are built on several threads


class SmaxOptions(Section):
    """The `env_config` of `smax`. The defaults are JaxMARL's."""

    map_name: str = setting("2s3z", "The scenario.")
    max_steps: kinds.PositiveCount = setting(100, "The time limit. A battle may last one step more.")
    see_enemy_actions: bool = setting(True, "Whether a unit sees the last action of an enemy in sight.")
    walls_cause_death: bool = setting(True, "Whether a unit dies at the edge of the map.")
    attack_mode: Literal["closest", "random"] = setting("closest", "How the enemy picks its target.")


class OvercookedOptions(Section):
    """The `env_config` of `overcooked`. The defaults are JaxMARL's."""

    layout: str = setting("cramped_room", "The kitchen.")
    max_steps: kinds.PositiveCount = setting(400, "The length of an episode.")
    random_reset: bool = setting(False, "Starts the cooks anywhere, with random items in hands and pots.")
    image: bool = setting(True, "Gives the kitchen as an image, for a CNN. If false, it is a flat vector.")


class _JaxMarlEnv(BatchedEnv):
    """Copies of a JaxMARL env whose agents share one reward. Each copy has a random key of its own.

    The time limit is a termination, since JaxMARL's own learners do not bootstrap there.
    """

    def __init__(self, env: Any) -> None:
        import jax

        self._env, self.possible_agents, self.num_envs = env, list(env.agents), context().num_envs
        self.action_space = spaces.Discrete(env.action_spaces[env.agents[0]].n)
        chosen, seeds = np.zeros(self.num_envs, bool), np.zeros(self.num_envs, np.uint32)
        actions = np.zeros((self.num_envs, len(env.agents)), np.int32)
        shapes, _ = jax.eval_shape(jax.vmap(self._begin), seeds)
        self._carry = jax.tree.map(lambda each: np.zeros(each.shape, each.dtype), shapes)
        # Compiled now, or the first step would take seconds, and might be taken for a hang.
        self._reset_all = jax.jit(jax.vmap(self._reset_one)).lower(self._carry, chosen, seeds).compile()
        self._step_all = jax.jit(jax.vmap(self._step_one)).lower(self._carry, actions).compile()

    def reset(self, indices: np.ndarray, seeds: Sequence[int]) -> Observation:
        # All are reset and only some are kept, since each other number of envs would be compiled anew.
        chosen, all_seeds = np.zeros(self.num_envs, bool), np.zeros(self.num_envs, np.uint32)
        chosen[indices], all_seeds[indices] = True, [int(seed) % 2**32 for seed in seeds]
        self._carry, seen = self._reset_all(self._carry, chosen, all_seeds)
        return Observation(*(np.asarray(part)[indices] for part in seen))

    def step(self, actions: np.ndarray) -> Step:
        self._carry, seen, reward, done, flags = self._step_all(self._carry, actions.astype(np.int32))
        parts: list[Any] = [np.array(part) for part in seen]
        return Step(
            Observation(*parts),
            np.array(reward),
            np.array(done),
            np.zeros(self.num_envs, bool),
            flags={name: np.array(flag) for name, flag in flags.items()},
        )

    @abstractmethod
    def _view(self, obs: Mapping[str, Tree], state: Tree) -> tuple[Tree, ...]:
        """One env's part of an Observation, in the order of its fields."""

    def _flags(self, state: Tree) -> dict[str, Tree]:
        return {}

    def _by_agent(self, values: Mapping[str, Tree]) -> Tree:
        import jax

        return jax.numpy.stack([values[agent] for agent in self._env.agents])

    def _begin(self, seed: Tree) -> tuple[Tree, Tree]:
        import jax

        key, first = jax.random.split(jax.random.PRNGKey(seed))
        obs, state = self._env.reset(first)
        return (key, state), self._view(obs, state)

    def _reset_one(self, carry: Tree, chosen: Tree, seed: Tree) -> tuple[Tree, Tree]:
        import jax

        new, seen = self._begin(seed)
        return jax.tree.map(partial(jax.numpy.where, chosen), new, carry), seen

    def _step_one(self, carry: Tree, actions: Tree) -> tuple[Tree, ...]:
        import jax

        (key, now), agents = jax.random.split(carry[0]), self._env.agents
        obs, state, rewards, done, _ = self._env.step_env(
            now, carry[1], dict(zip(agents, actions, strict=True))
        )
        return (key, state), self._view(obs, state), rewards[agents[0]], done["__all__"], self._flags(state)


class Smax(_JaxMarlEnv):
    """A battle of SMAX against its scripted enemy. Dead units are absent, and `won` is the win rate."""

    def __init__(self, **config: object) -> None:
        options, smax = SmaxOptions.check(config, "env_config."), _imported("smax")
        scenario = _chosen("map_name", options.map_name, smax.smax_env.MAP_NAME_TO_SCENARIO)
        env = smax.HeuristicEnemySMAX(scenario=scenario, **options.model_dump(exclude={"map_name"}))
        self.observation_space = spaces.Box(-np.inf, np.inf, (env.obs_size,))
        super().__init__(env)

    def _view(self, obs: Mapping[str, Tree], state: Tree) -> tuple[Tree, ...]:
        alive, masks = state.state.unit_alive[: self._env.num_allies], self._env.get_avail_actions(state)
        return self._by_agent(obs), obs["world_state"], alive, self._by_agent(masks) > 0

    def _flags(self, state: Tree) -> dict[str, Tree]:
        alive, allies = state.state.unit_alive, self._env.num_allies
        return {"won": alive[:allies].any() & ~alive[allies:].any()}


class Overcooked(_JaxMarlEnv):
    """Two cooks, who earn 20 for each soup that they serve, and nothing else."""

    def __init__(self, **config: object) -> None:
        options, overcooked = OvercookedOptions.check(config, "env_config."), _imported("overcooked")
        layout = _chosen("layout", options.layout, overcooked.overcooked_layouts)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "OvercookedV2")  # an advertisement
            env = overcooked.Overcooked(layout, options.random_reset, options.max_steps)
        shape, self._as_image = (env.width, env.height, len(LAYER_SCALES)), options.image
        if options.image:
            self.observation_space = spaces.Box(0, 255, shape, np.uint8)
        else:
            self.observation_space = spaces.Box(0, max(LARGEST_IN_LAYER.values()), (math.prod(shape),))
        super().__init__(env)

    def _view(self, obs: Mapping[str, Tree], state: Tree) -> tuple[Tree, ...]:
        if not self._as_image:
            return (self._by_agent(obs).reshape(len(obs), -1).astype(np.float32),)
        # Width first: no kitchen is higher than wide, and a shortest first axis is taken for the channels.
        return (self._by_agent(obs).swapaxes(1, 2).astype(np.uint8) * LAYER_SCALES,)


def _imported(name: str) -> Any:
    """JaxMARL's package of one env. Its import starts JAX, so that is set up first."""
    check_name(name, [])
    # Left alone, JAX takes most of the memory of every GPU that it can see.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    if not jax.config.jax_platforms:
        jax.config.update("jax_platforms", "cpu")
    if not jax.config.jax_compilation_cache_dir:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "jax"))
    # The import prints, and first resets both streams to the process's original ones.
    quiet = io.StringIO()
    with _importing, redirect_stdout(quiet), redirect_stderr(sys.stderr), mock.patch("sys.__stdout__", quiet):
        return importlib.import_module(f"jaxmarl.environments.{name}")


def _chosen(key: str, name: str, choices: Mapping[str, object]) -> object:
    if name not in choices:
        raise ConfigError(
            f"env_config.{key} cannot be {name!r}.{nearest(name, choices)} Choose from {', '.join(choices)}."
        )
    return choices[name]

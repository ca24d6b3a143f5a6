"""Support for the old `gym` package's spaces and ids. marl never imports it; only user code does."""

import copy
import sys
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any

from gymnasium import spaces

from marl.envs.adapters.results import five_results
from marl.envs.hosting.remote import class_names


def as_gymnasium(space: Any) -> Any:
    """Converts a space to this process's Gymnasium. A list of spaces becomes a Tuple, and a dict a Dict."""
    if isinstance(space, spaces.Space):
        return space
    if isinstance(space, list | tuple):
        return _joined(spaces.Tuple, list(map(as_gymnasium, space)), space)
    names = (name for name in class_names(space) if name.startswith(("gym.spaces", "gymnasium.spaces")))
    kinds = {name.rpartition(".")[2] for name in names}
    if "Dict" in kinds or isinstance(space, dict):
        parts = space.spaces if hasattr(space, "spaces") else space
        return _joined(spaces.Dict, OrderedDict((key, as_gymnasium(parts[key])) for key in parts), space)
    if "Tuple" in kinds:
        return as_gymnasium(space.spaces)
    if "Box" in kinds:
        return spaces.Box(space.low, space.high, space.low.shape, space.dtype)
    if "Discrete" in kinds:
        return spaces.Discrete(space.n, start=getattr(space, "start", 0))
    if "MultiDiscrete" in kinds:
        return spaces.MultiDiscrete(space.nvec)
    if "MultiBinary" in kinds:
        return spaces.MultiBinary(space.n)
    if "Sequence" in kinds:
        return spaces.Sequence(as_gymnasium(space.feature_space))
    return space  # unsupported; the caller reports it by name


def _joined(kind: type, parts: Iterable[object], whole: object) -> object:
    """Builds `kind(parts)`. If a part is not a space, returns that part, so that the error can name it."""
    for part in parts.values() if isinstance(parts, dict) else parts:
        if not isinstance(part, spaces.Space):
            return part
    return kind(parts) if parts else whole


def registered_specs() -> Mapping[str, object]:
    """The specs that have been registered with `gym.register` in this process, by id."""
    if "gym.envs.registration" not in sys.modules:
        return {}
    registry = sys.modules["gym.envs.registration"].registry
    return getattr(registry, "env_specs", registry)  # an object until gym 0.24


def make(spec: Any, config: Mapping[str, Any]) -> object:
    """Builds an env from a `gym` spec without gym's wrappers, which each assume one version's API."""
    config, bare = dict(config), copy.copy(spec)
    steps = config.pop("max_episode_steps", spec.max_episode_steps)
    bare.max_episode_steps, bare.order_enforce, bare.disable_env_checker = None, False, True
    env = bare.make(**config)
    return TimeLimit(env, steps) if steps else env


class TimeLimit:
    """Truncates episodes after `steps` steps. Works with both the old and the new gym API."""

    def __init__(self, env: Any, steps: int) -> None:
        self.env, self._limit, self._steps = env, steps, 0

    def __getattr__(self, name: str) -> object:
        return getattr(self.env, name)

    def reset(self, **options: object) -> object:
        """Resets the step count and the env."""
        self._steps = 0
        return self.env.reset(**options)

    def step(self, action: object) -> tuple[object, ...]:
        """Steps the env, and returns five results even if it gave four."""
        observation, reward, terminated, truncated, info = five_results(self.env.step(action))
        self._steps += 1
        return observation, reward, terminated, True if self._steps >= self._limit else truncated, info

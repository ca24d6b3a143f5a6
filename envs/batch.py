"""A runner's envs behind one array interface, whatever their kind."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from marl.envs.encoding import Sight
from marl.envs.groups import Team
from marl.envs.host import Host
from marl.envs.scripts import Script
from marl.errors import ConfigError, EnvError

Groups = Mapping[str, Sequence[Any]] | None


class Transition(NamedTuple):
    sight: Sight
    reward: np.ndarray  # float32 [E, N]
    terminated: np.ndarray  # bool [E]
    truncated: np.ndarray
    metrics: Mapping[str, np.ndarray]  # each [E]; NaN where an env gave none


class EnvBatch(ABC):
    """The arrays that it returns are new, and the caller's to keep."""

    team: Team
    num_envs: int
    hosts: list[Host]
    observation_spaces: list[gymnasium.Space]  # the env's own, by slot
    baselines: Sequence[str] = ()
    scripts: Sequence[Script] = ()  # their actions replace those given to `step`

    @abstractmethod
    def reset(self, indices: np.ndarray, seeds: Sequence[int]) -> Sight: ...

    @abstractmethod
    def step(self, actions: np.ndarray) -> Transition:
        """`actions` is `[E, N, width]`."""

    @abstractmethod
    def observed(self, env: int) -> dict[int, Any]:
        """The latest observations as the env gave them, by slot."""

    def check_finite(self, rows: Mapping[str, np.ndarray]) -> None:
        """One NaN would poison the normalisers and every later gradient. `rows["env"]` says whose each is."""
        for name, noun in (("obs", "observation"), ("state", "state"), ("reward", "reward")):
            if not np.isfinite(rows[name]).all():
                row, *rest = np.argwhere(~np.isfinite(rows[name]))[0]
                whose = "" if name == "state" else f" of {self.team.agents[rest[0]].name}"
                raise EnvError(
                    f"The {noun}{whose} holds a NaN or an infinity, in env {rows['env'][row]} of runner "
                    f"{self.hosts[0].context.runner_index}."
                )

    def step_baseline(self, name: str, sight: Sight) -> Transition:
        raise ConfigError(f"The env has no baseline {name!r}.")

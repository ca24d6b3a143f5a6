"""A runner's envs behind one array interface, whatever their kind."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, Self

import gymnasium
import numpy as np

from marl.envs.specs.encoding import ObsBatch
from marl.envs.specs.groups import Team
from marl.envs.specs.options import EnvOptions
from marl.envs.specs.preprocessing import Preprocessor, processed_team
from marl.envs.specs.spaces import bounds_of
from marl.envs.specs.targets import spans
from marl.envs.vector.scripts import Script
from marl.envs.vector.worker import START_UP, EnvWorker
from marl.errors import BadSample, ConfigError


class Transition(NamedTuple):
    """The result of one step of a pool."""

    obs_batch: ObsBatch
    reward: np.ndarray  # float32 [E, N]
    terminated: np.ndarray  # bool [E]
    truncated: np.ndarray
    metrics: dict[str, np.ndarray]  # each [E]; NaN where an env gave none
    targets: np.ndarray  # float32 [E, N, T]: auxiliary ones, NaN likewise
    one_reward: np.ndarray  # bool [E]: the env gave one number, which `reward` repeats for each agent
    flags: set[str]  # the metrics that were given as true or false

    @classmethod
    def blank(cls, team: Team, count: int) -> "Transition":
        """A step of `count` envs in which nothing happened."""
        reward = np.zeros((count, len(team.agents)), np.float32)
        ends = np.zeros(count, bool), np.zeros(count, bool)
        obs_batch, one_reward = ObsBatch.empty(team, count), np.zeros(count, bool)
        return cls(obs_batch, reward, *ends, {}, no_targets(team, count), one_reward, set())

    def replace_bad_ends(self, before: ObsBatch) -> None:
        """Replaces NaNs and infinities in last observations by the readings `before`.

        Nobody acts on those, and a fault would lose the step's reward, which is often a crash's penalty.
        """
        after, over = self.obs_batch, (self.terminated | self.truncated)[:, None]
        if (last := over | after.cut).any():
            np.copyto(after.obs, before.obs, where=last[..., None] & ~np.isfinite(after.obs))
            np.copyto(after.state, before.state, where=over & ~np.isfinite(after.state))


def no_targets(team: Team, count: int) -> np.ndarray:
    """Auxiliary targets for `count` envs, all NaN."""
    size = sum(each["size"] for each in team.targets.values())
    return np.full((count, len(team.agents), size), np.nan, np.float32)


class Fault(NamedTuple):
    """An error, and the envs whose episodes it ends."""

    envs: list[int]
    error: Exception


def _raise(fault: Fault) -> None:
    raise fault.error


class EnvPool(ABC):
    """A runner's envs, stepped as arrays. Those that it returns are new, and the caller's to keep."""

    team: Team  # as the policy sees it
    raw_team: Team  # before resizing and stacking
    observation_spaces: list[gymnasium.Space]  # the env's own, by slot
    steps_apart: bool  # whether it can step while some envs are idle
    together = False  # whether its envs run side by side, on their threads
    baselines: Sequence[str] = ()
    has_simulators = False  # of a BatchedEnv: whether each env has one that restarts alone
    stand_in = False  # as in BatchedEnv
    scripts: Sequence[Script] = ()  # their actions replace those given to `step`
    reset_options: Mapping[str, object] | None = None  # of a curriculum, for the next resets

    def __init__(self, workers: list[EnvWorker], num_envs: int) -> None:
        self.workers, self.num_envs = workers, num_envs
        self.idle: set[int] = set()  # `step` passes these over
        self.on_fault: Callable[[Fault], None] = _raise  # if it returns, those envs' rows mean nothing
        self.on_rebuilt: Callable[[EnvWorker], None] = lambda worker: None

    @property
    def _is_first(self) -> bool:
        """Whether it holds the run's first env, on which checks are made that would cost the others time."""
        here = self.workers[0].context
        return here.runner_index <= 1 and not here.env_index

    def _set_team(self, team: Team, state_space: gymnasium.Space, options: EnvOptions) -> None:
        """Sets the teams from the env's own. `observation_spaces` must be known."""
        self.raw_team, self.team = team, processed_team(team, options)
        self.reset_options = options.reset_options
        self._preprocessor = Preprocessor(self.team, self.num_envs)
        self._target_columns = spans(team.targets)
        # Two rows, for the lower and the upper bounds, that are 1 in the columns that have none.
        unbounded = ObsBatch.empty(team, 2)
        unbounded.present[:] = True
        unbounded.state[:] = np.isinf(bounds_of(state_space, team.state))
        for slot, (agent, space) in enumerate(zip(team.agents, self.observation_spaces, strict=True)):
            bounds = bounds_of(space, agent.observation)
            unbounded.obs[:, slot, : bounds.shape[1]] = np.isinf(bounds)
        self._unbounded = Preprocessor(self.team, 2).begin(unbounded, np.arange(2))

    @abstractmethod
    def reset(self, indices: np.ndarray, seeds: Sequence[int]) -> ObsBatch:
        """Starts new episodes in the envs at `indices`, and returns one row for each."""

    @abstractmethod
    def step(self, actions: np.ndarray) -> Transition:
        """Advances the envs that are not idle. `actions` is `[E, N, width]`."""

    @abstractmethod
    def observed(self, env: int) -> dict[int, Any]:
        """The latest observations as the env gave them, by slot."""

    @abstractmethod
    def take(self, index: int) -> None:
        """Begins to use the object that `workers[index]` has built."""

    @abstractmethod
    def render(self, env: int, insist: bool) -> np.ndarray | None:
        """An RGB picture, if the env draws one. `insist` switches it to `rgb_array`, if it can."""

    def unsupervised(self) -> Self:
        """The same pool, now with no idle env, and raising its faults."""
        self.on_fault, self.idle = _raise, set()
        return self

    def begin_resets(self, indices: np.ndarray, seeds: Sequence[int]) -> list[Future[ObsBatch]]:
        """Starts resets that each give one row. Only for envs that run `together`."""
        raise NotImplementedError

    def worker_of(self, env: int) -> EnvWorker:
        """The worker that holds this env."""
        return self.workers[min(env, len(self.workers) - 1)]

    def restarted_with(self, envs: list[int]) -> list[int]:
        """All the envs that must restart if these do."""
        return envs

    def relaunch(self, envs: list[int]) -> Future[None]:
        """Starts to restart these envs: by default, it closes their object and builds another."""
        old = self.worker_of(envs[0])
        index = self.workers.index(old)
        self.workers[index] = new = old.successor()

        def rebuild() -> None:
            old.close(failed=True)
            new.build()
            self.take(index)
            self.on_rebuilt(new)

        return new.start(START_UP, rebuild)

    def non_finite(self, obs_batch: ObsBatch, indices: np.ndarray, reward: np.ndarray) -> list[Fault]:
        """A fault for each env with a NaN, or an infinity outside its space: it would spoil all gradients."""
        faults: dict[int, Fault] = {}
        for noun, values, unbounded in (
            ("observation", obs_batch.obs, self._unbounded.obs),
            ("state", obs_batch.state, self._unbounded.state),
            ("reward", reward, np.zeros(2)),
        ):
            if values.size and not np.isfinite(values).all():
                below, above = unbounded > 0
                allowed = np.isfinite(values) | (below & (values < 0)) | (above & (values > 0))
                for row, slot in np.argwhere(~allowed)[:, :2].tolist():
                    if row not in faults:
                        whose = "" if noun == "state" else f" of {self.team.agents[slot].name}"
                        sample = {name: array[row].copy() for name, array in vars(obs_batch).items()}
                        message = f"The {noun}{whose} holds a NaN or an infinity."
                        error = BadSample(message, sample | {"reward": reward[row].copy()})
                        faults[row] = Fault([int(indices[row])], error)
        return list(faults.values())

    def step_baseline(self, name: str, obs_batch: ObsBatch) -> Transition:
        """Advances the envs with the actions of the env's own baseline `name`."""
        raise ConfigError(f"The env has no baseline {name!r}.")

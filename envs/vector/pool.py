"""A runner's envs behind one interface, `send` and `recv`, whatever their kind and wherever they run."""

import statistics
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from functools import partial
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from marl.envs.curriculum import check_options
from marl.envs.hosting.commands import Description
from marl.envs.specs.encoding import ObsBatch
from marl.envs.specs.groups import Team
from marl.envs.specs.options import EnvOptions
from marl.envs.specs.preprocessing import Preprocessor, See, processed_marks, processed_team
from marl.envs.specs.spaces import bounds_of
from marl.envs.specs.targets import spans
from marl.envs.vector.scripts import Script
from marl.envs.vector.worker import START_UP, Call, EnvWorker
from marl.errors import BadSample, ConfigError

POLL_S = 0.02  # the longest that `recv` waits with no call to wait for, so that restarts move on
QUICK_RESET_S = 0.02  # such resets are waited for, so that envs stay in step and a seed repeats
QUICK_RESET_WAIT_S = 0.25  # for a reset whose latest ones were quick
LEAST_OVERDUE_S = 1.0
ALL_BOUNDED = np.zeros(2)  # as `_unbounded`, for values that must always be finite
# What `recv` waits for: every call, every call but slow resets, or the first call to end.
Wait = Literal["all", "quick", "first"]


class Transition(NamedTuple):
    """What E envs returned from a step, or from a reset, which pays nothing and ends nothing."""

    envs: np.ndarray  # [E]: their indices in the pool, in ascending order
    obs_batch: ObsBatch
    reward: np.ndarray  # float32 [E, N]
    terminated: np.ndarray  # bool [E]
    truncated: np.ndarray
    targets: np.ndarray  # float32 [E, N, T]: auxiliary targets; NaN where an env gave none
    one_reward: np.ndarray  # bool [E]: the env gave one number, which `reward` repeats for each agent
    metrics: dict[str, np.ndarray]  # each [E]; NaN where an env gave none
    flags: set[str]  # the metrics that were given as true or false

    @classmethod
    def blank(cls, team: Team, envs: np.ndarray, obs_batch: ObsBatch) -> "Transition":
        """A transition to these observations in which nothing else happened."""
        count, shape = len(envs), obs_batch.present.shape
        targets = np.full((*shape, sum(each["size"] for each in team.targets.values())), np.nan, np.float32)
        reward, ends = np.zeros(shape, np.float32), (np.zeros(count, bool), np.zeros(count, bool))
        return cls(envs, obs_batch, reward, *ends, targets, np.zeros(count, bool), {}, set())

    def rows(self, kept: np.ndarray) -> "Transition":
        """A copy with only the rows that `kept` selects."""
        metrics = {name: values[kept] for name, values in self.metrics.items()}
        arrays = (self.reward, self.terminated, self.truncated, self.targets, self.one_reward)
        reward, terminated, truncated, targets, one_reward = (array[kept] for array in arrays)
        first = self.envs[kept], self.obs_batch.rows(kept)
        return Transition(*first, reward, terminated, truncated, targets, one_reward, metrics, self.flags)

    def replace_bad_ends(self, before: ObsBatch) -> None:
        """Replaces NaNs and infinities in the last observations of episodes by the values `before`.

        Nobody acts on those, and a fault would lose the step's reward, which is often a crash's penalty.
        """
        after, over = self.obs_batch, (self.terminated | self.truncated)[:, None]
        if (last := over | after.cut).any():
            np.copyto(after.obs, before.obs, where=last[..., None] & ~np.isfinite(after.obs))
            np.copyto(after.state, before.state, where=over & ~np.isfinite(after.state))


class Fault(NamedTuple):
    """An error, and the envs whose episodes it ends."""

    envs: list[int]
    error: Exception


def _raise(fault: Fault) -> None:
    raise fault.error


class EnvPool(ABC):
    """A runner's envs, as arrays. Each worker holds one env, a BatchedEnv of several, or a game.

    `send_resets` and `send` begin calls, and `recv` returns those that have ended. An env is `idle` until
    its reset has been received, and again after a fault. The arrays that `recv` returns are the caller's.
    """

    is_batched: bool
    scripts: Sequence[Script] = ()  # their actions replace those that are sent

    def __init__(
        self, workers: list[EnvWorker], sizes: list[int], options: EnvOptions, together: bool
    ) -> None:
        """`sizes` has each worker's number of envs. Only the first worker need exist yet.

        With `together`, calls run side by side on the workers' threads. Otherwise `recv` runs them in turn.
        """
        self.workers, self.together, self.num_envs = workers, together, sum(sizes)
        self.all_envs, self._worker_size = np.arange(self.num_envs), sizes[0]
        self._envs_of = np.split(self.all_envs, np.cumsum(sizes)[:-1])  # by worker
        self.idle = set(range(self.num_envs))
        self.lengths = np.zeros(self.num_envs, int)  # of the episodes under way
        self.reset_options: Mapping[str, object] | None = options.reset_options  # of a curriculum's stage
        # If it returns, the fault's envs become idle, as do any more that it returns.
        self.on_fault: Callable[[Fault], list[int] | None] = _raise
        self.on_rebuilt: Callable[[EnvWorker], None] = lambda worker: None
        self.on_raw: Callable[[Transition], None] | None = None  # gets each one before it is preprocessed
        self._calls: dict[int, Call] = {}  # by worker
        self._faults: list[Fault] = []
        self._interrupt: Future[None] = Future()
        first, here = workers[0], workers[0].context
        if here.runner_index <= 1 and not here.env_index:  # one env's check serves the whole run
            check_options(options.stages, partial(first.call, "reset", first.execute, "try_options"))
        self._take_description(first.call("the first reset", first.execute, "describe", here.seed), options)

    def _take_description(self, description: Description, options: EnvOptions) -> None:
        self.raw_team = team = description.team  # as the env gives it
        self.observation_spaces = description.observation_spaces  # the env's own, by slot
        self.baselines, self.stand_in = description.baselines, description.stand_in
        self.restarts_alone = description.restarts_alone  # whether a BatchedEnv can restart one of its envs
        self._target_columns = spans(team.targets)
        # Two rows, for the lower and the upper bounds, that are 1 in the columns that have no such bound.
        self._raw_unbounded = unbounded = ObsBatch.empty(team, 2)
        unbounded.present[:] = True
        unbounded.state[:] = np.isinf(bounds_of(description.state_space, team.state))
        for slot, (agent, space) in enumerate(zip(team.agents, self.observation_spaces, strict=True)):
            bounds = bounds_of(space, agent.observation)
            unbounded.obs[:, slot, : bounds.shape[1]] = np.isinf(bounds)
        self.preprocess(processed_team(team, options))

    def preprocess(self, team: Team, see: See | None = None) -> None:
        """From the next resets on, gives observations in this team's layouts. `see` is `perception`."""
        self.team = team  # as the policy sees it
        self._preprocessor = Preprocessor(team, self.num_envs, see) if team != self.raw_team else None
        self._unbounded = processed_marks(team, self._raw_unbounded)

    def send_resets(self, envs: np.ndarray, seeds: Sequence[int]) -> None:
        """Begins new episodes in these envs, given in ascending order."""
        self.lengths[envs] = 0
        self._send(self._reset_calls(envs, seeds))

    def send(self, envs: np.ndarray, actions: np.ndarray) -> None:
        """Begins a step of these envs, which must be `ready`. `actions` is `[E, N, width]`."""
        self._send(self._step_calls(envs, actions))

    def send_baseline(self, envs: np.ndarray, name: str) -> None:
        """Begins a step with the actions of the env's own baseline `name`."""
        raise ConfigError(f"The env has no baseline {name!r}.")

    def recv(self, wait_for: Wait) -> tuple[Transition | None, Transition | None]:
        """The resets and the steps that have ended. Faults go to `on_fault`, and their envs are left out."""
        self._wait(wait_for)
        ended: dict[str, list[int]] = {"reset": [], "step": []}
        for index, call in sorted(self._calls.items()):
            if call.is_dropped:
                self._discard(index, call)
            elif call.future is None or call.future.done():
                ended[call.command].append(index)
        starts, step = self._receive(ended["reset"], ended["step"])
        if self.on_raw:
            for each in filter(None, (starts, step)):
                self.on_raw(each)
        if starts:
            self.idle.difference_update(starts.envs.tolist())
            if self._preprocessor:
                starts = self._processed(starts, self._preprocessor.begin)
        if step:
            self.lengths[step.envs] += 1
            if self._preprocessor:
                step = self._processed(step, self._preprocessor.advance)
        if not self._faults:
            return starts, step
        faults, self._faults = self._faults, []
        self._handle(faults)
        return starts and self._without_idle(starts), step and self._without_idle(step)

    def interrupt(self) -> None:
        """Makes another thread's `recv` return soon, if it waits for the "first" call."""
        if not self._interrupt.done():
            self._interrupt.set_result(None)

    def screen(self, step: Transition) -> Transition | None:
        """The transition without the envs that gave a NaN or an infinity, whose faults go to `on_fault`."""
        if not (faults := self.non_finite(step.obs_batch, step.envs, step.reward)):
            return step
        self._handle(faults)
        return self._without_idle(step)

    def ready(self, paused: Collection[int] = ()) -> np.ndarray:
        """The envs that can take a step now. Those of one BatchedEnv are ready together, or not at all."""
        if not (self.idle or self._calls or paused):
            return self.all_envs
        return self._except(self._workers_of([*self.idle, *paused]), range(self.num_envs))

    def resettable(self, restarting: Iterable[int]) -> np.ndarray:
        """The idle envs whose workers are free, and hold none of the `restarting` envs."""
        return self._except(self._workers_of(restarting), sorted(self.idle))

    def busy(self, command: str) -> list[int]:
        """The envs in a "reset" or a "step", but for those that have taken 3 times their usual step."""
        now, busy = time.monotonic(), []
        for index, call in self._calls.items():
            if call.command == command and not call.is_dropped:
                usual = statistics.median_high(self.workers[index].durations["step"].copy() or [0.0])
                is_late = now - call.sent_at > max(3 * usual, LEAST_OVERDUE_S)
                if not is_late or (call.future and call.future.done()):
                    busy += self._envs_of[index].tolist()
        return busy

    def drop_episodes(self) -> None:
        """Makes every env idle. One that is in a call can be reset once that has ended."""
        self.idle.update(range(self.num_envs))
        for call in self._calls.values():
            call.is_dropped = True

    def settle(self) -> None:
        """Returns once no env is in a call. The results wait for `recv`."""
        for index, call in self._calls.items():
            self.workers[index].poll(call)
        wait(self._futures())

    def unsupervised(self) -> Self:
        """The same pool, for `reset` and `step`: from now on it raises its faults."""
        self.settle()
        self.on_fault, self._calls = _raise, {}
        return self

    def reset(self, envs: np.ndarray, seeds: Sequence[int]) -> ObsBatch:
        """Resets these envs and waits. Returns one row for each."""
        self.send_resets(envs, seeds)
        starts, _ = self.recv("all")
        assert starts is not None
        return starts.obs_batch

    def step(self, actions: np.ndarray) -> Transition:
        """Steps all the envs and waits."""
        self.send(self.all_envs, actions)
        _, step = self.recv("all")
        assert step is not None
        return step

    @abstractmethod
    def observed(self, env: int) -> dict[int, Any]:
        """An env's latest observations in its own structure, by slot."""

    @abstractmethod
    def render(self, env: int, insist: bool) -> np.ndarray | None:
        """An RGB picture, if the env draws one. `insist` switches it to `rgb_array`, if it can."""

    def worker_of(self, env: int) -> EnvWorker:
        """The worker that holds this env."""
        return self.workers[env // self._worker_size]

    def restarted_with(self, envs: list[int]) -> list[int]:
        """All the envs that must restart if these do."""
        if len(envs) == 1 and self.restarts_alone and not self.worker_of(envs[0]).abandoned:
            return envs
        return self._envs_of[envs[0] // self._worker_size].tolist()

    def relaunch(self, envs: list[int]) -> Future[None]:
        """Begins to restart these envs: one env of a BatchedEnv, or all that a worker holds."""
        index, place = divmod(envs[0], self._worker_size)
        old = self.workers[index]
        if len(envs) < len(self._envs_of[index]):
            return old.start(START_UP, old.execute, "restart", place)
        self.workers[index] = new = old.successor()

        def rebuild() -> None:
            old.close(failed=True)
            new.build()
            self.on_rebuilt(new)

        return new.start(START_UP, rebuild)

    def non_finite(self, obs_batch: ObsBatch, envs: np.ndarray, reward: np.ndarray) -> list[Fault]:
        """A fault for each env with a NaN, or an infinity outside its space: it would spoil all gradients."""
        faults: dict[int, Fault] = {}
        for noun, values, unbounded in (
            ("observation", obs_batch.obs, self._unbounded.obs),
            ("state", obs_batch.state, self._unbounded.state),
            ("reward", reward, ALL_BOUNDED),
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
                        faults[row] = Fault([int(envs[row])], error)
        return list(faults.values())

    @abstractmethod
    def _reset_calls(self, envs: np.ndarray, seeds: Sequence[int]) -> dict[int, Call]:
        """The calls that reset these envs, by worker."""

    @abstractmethod
    def _step_calls(self, envs: np.ndarray, actions: np.ndarray) -> dict[int, Call]:
        """The calls that step these envs, by worker."""

    @abstractmethod
    def _read(self, indices: list[int], is_reset: bool) -> Transition | None:
        """Takes these workers' calls out of `_calls`, and returns their results. Errors go to `_faults`."""

    def _processed(
        self, step: Transition, process: Callable[[ObsBatch, np.ndarray], ObsBatch]
    ) -> Transition | None:
        """The preprocessed transition. If a vision model fails, that is a fault of all the envs in it."""
        try:
            return step._replace(obs_batch=process(step.obs_batch, step.envs))
        except Exception as error:
            self._faults += [Fault([env], error) for env in step.envs.tolist()]
            return None

    def _reset_call(self, envs: list[int], *arguments: object) -> Call:
        """One worker's reset of these envs, which first resets any scripts that play in them."""
        return Call("reset", arguments, partial(self._reset_scripts, envs) if self.scripts else None)

    def _reset_scripts(self, envs: list[int]) -> None:
        for script in self.scripts:
            for env in envs:
                script.reset(env)

    def _split(self, envs: np.ndarray) -> dict[int, slice]:
        """By worker: the part of `envs` that it holds."""
        if len(self.workers) == 1:
            return {0: slice(None)}
        indices, starts, counts = np.unique(envs // self._worker_size, return_index=True, return_counts=True)
        return dict(zip(indices.tolist(), map(slice, starts, starts + counts), strict=True))

    def _receive(self, resets: list[int], steps: list[int]) -> tuple[Transition | None, Transition | None]:
        """The results of the workers whose resets have ended, and of those whose steps have."""
        starts = self._read(resets, is_reset=True) if resets else None
        return starts, self._read(steps, is_reset=False) if steps else None

    def _send(self, calls: dict[int, Call]) -> None:
        self._calls |= calls
        if self.together:
            for index, call in calls.items():  # all first, or the first to reach a model would not wait
                self.workers[index].expect(call)
            for index, call in calls.items():
                call.sent_at = time.monotonic()
                self.workers[index].send(call)

    def _wait(self, wait_for: Wait) -> None:
        if self._calls and not self.together:
            return
        for index, call in self._calls.items():
            self.workers[index].poll(call)
        if wait_for != "first":
            for index, call in self._calls.items():
                if call.future and not call.is_dropped:
                    with suppress(TimeoutError):
                        call.future.exception(self._timeout(index, call) if wait_for == "quick" else None)
            if any(future.done() for future in self._futures()) or len(self.ready()):
                return
        if wait([*self._futures(), self._interrupt], POLL_S, FIRST_COMPLETED).done and wait_for == "quick":
            wait(self._futures(), QUICK_RESET_S)  # for the resets just behind the first
        if self._interrupt.done():
            self._interrupt = Future()

    def _timeout(self, index: int, call: Call) -> float | None:
        """How long to wait for a call, where a slow reset is to sit out the other envs' steps."""
        if call.command == "step":
            return None
        latest = list(self.workers[index].durations["reset"].copy())[-2:]  # one may be an outlier
        is_quick = min(latest, default=0) < QUICK_RESET_S
        return max(call.sent_at + QUICK_RESET_WAIT_S - time.monotonic(), 0) if is_quick else 0

    def _futures(self) -> list[Future[Any]]:
        return [call.future for call in self._calls.values() if call.future]

    def _discard(self, index: int, call: Call) -> None:
        """Forgets a dropped call, unless it is still running. An error in it is still a fault."""
        if call.future is None or call.future.done():
            del self._calls[index]
            if call.future and isinstance(error := call.future.exception(), Exception):
                self._faults.append(Fault(self._envs_of[index].tolist(), error))

    def _handle(self, faults: list[Fault]) -> None:
        lost: set[int] = set()
        for fault in faults:
            if not lost.issuperset(fault.envs):
                lost.update(self.on_fault(fault) or fault.envs)
                self.idle |= lost

    def _without_idle(self, step: Transition) -> Transition | None:
        kept = ~np.isin(step.envs, list(self.idle))
        return step.rows(kept) if kept.any() else None

    def _workers_of(self, envs: Iterable[int]) -> set[int]:
        return {env // self._worker_size for env in envs}

    def _except(self, workers: set[int], envs: Iterable[int]) -> np.ndarray:
        """Those of the envs whose workers are neither among `workers` nor in a call."""
        blocked = workers | self._calls.keys()
        return np.array([env for env in envs if env // self._worker_size not in blocked], int)

"""The base learner: its device, its optimisers, and gradient steps shared with other learners."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any, ClassVar, cast

import numpy as np
import torch
from torch import Tensor, distributed

from marl.config.migrations import upgrade_optimizer
from marl.config.settings import Settings
from marl.devices.assignment import DeviceAssignment
from marl.devices.cuda import deterministic, prepare_determinism
from marl.devices.plan import Plan
from marl.devices.transfer import to_device
from marl.envs.hosting.server import seed_globals
from marl.envs.specs.groups import Team
from marl.errors import ConfigError
from marl.learning.compiling.compiled_updates import CompiledUpdates
from marl.learning.compiling.cpu_build import has_compiler
from marl.learning.compiling.tracing import Number, is_tracing
from marl.learning.diagnostics import SUMS
from marl.learning.optimizer import OUTCOME, ModuleOptimizer
from marl.learning.parts import Modules, Parts
from marl.learning.recorded_rows import RecordedRows
from marl.learning.value_range import RewardRange
from marl.processes.memory import keep_freed_memory
from marl.processes.process_state import own_generators
from marl.sampling.batch import Batch, columns, map_columns
from marl.sampling.rollout import Rollout
from marl.schema.values import scheduled

LAST_STEPS = "last_env_steps"  # among a round's counters: where the run will stop, or 0 if that is unknown
GATHERED_BYTES = 2**21  # of batches at a time: little enough to stay in the cache
NORMALIZED_BYTES = 2**22  # of `input` at a time, since a normaliser makes wider copies
Layouts = dict[str, dict[str, tuple[tuple[int, ...], np.dtype]]]  # of a replay, by group and column
Statistics = dict[str, dict[str, float]]  # of the last update, by group
State = dict[str, Any]
Components = str | Collection[str] | None  # names of a state's parts


@dataclass(frozen=True)
class LearnerSpec:
    """What every learner of a run is built from."""

    settings: Settings
    parts: Parts
    plan: Plan
    team: Team
    seed: int  # the run's, or a random one that all learners share


class TeamLearner:
    """Trains every group. Each learner gets the whole rollout, so normalisers agree, and fits its share."""

    adam_epsilon = 1e-5
    settings_base: ClassVar[type[Settings]] = Settings  # the class that declares the keys which it reads
    config: Any = None  # the AlgorithmConfig, when RLlib runs it

    def __init__(
        self, *, spec: LearnerSpec, assignment: DeviceAssignment, rank: int = 0, peers: int = 1
    ) -> None:
        self.spec, self.settings, self.assignment = spec, spec.settings, assignment
        self.rank, self.peers = rank, peers
        self.build()

    def build(self) -> None:
        """Creates the networks and their optimisers."""
        keep_freed_memory()
        seed_process(self.settings.seed)
        wanted = "auto" if self.settings.num_gpus_per_learner else "cpu"
        self.device = torch.device(self.assignment.assign("learner", wanted))
        self.rng = np.random.default_rng(self.spec.seed)  # the same on every learner
        self._torch_seed = int(self.rng.integers(2**31))
        torch.manual_seed(self._torch_seed)
        self._optimizers: dict[str, ModuleOptimizer] = {}
        self._reward_ranges: dict[str, RewardRange] = defaultdict(RewardRange)
        self.recorded: dict[str, RecordedRows] = {}  # each group's steps in `input`
        self.module = self._build_modules()
        for name in self.module.keys():  # noqa: SIM118 (RLlib's MultiRLModule is not a dict)
            self.configure_optimizers_for_module(module_id=name, config=self.config)
        # Only a run that can repeat needs the compiled code to take over at a fixed update.
        at_once = self.settings.compile_update is True
        waits = at_once or (self.settings.seed is not None and self.settings.sampling == "lockstep")
        self.compiled = {
            name: CompiledUpdates(
                name, partial(self._update_of_tensors, name), partial(self._tensors, name), at_once, waits
            )
            for name in self._optimizers
            if self._may_compile(name)
        }

    def configure_optimizers_for_module(self, module_id: str, config: object = None) -> None:
        """Moves a group's networks to the device, and creates their optimisers."""
        module = self.module[module_id].to(self.device)
        groups = module.objective.parameter_groups(module.actor)
        if module.perception and isinstance(groups, Sequence):  # the optimiser refuses anything else
            groups = [*groups, module.perception.parameter_group()]
        self._optimizers[module_id] = ModuleOptimizer(
            module, groups, self.settings, self.adam_epsilon, self.peers
        )

    def get_optimizer(self, module_id: str, *_: str, **__: str) -> torch.optim.Optimizer:
        """The torch optimiser of a group's parameters that have none of their own."""
        return self._optimizers[module_id].optimizers[0]

    def learn_from(self, rollout: Rollout, timesteps: dict[str, int]) -> Statistics:
        """Trains every group on a rollout, and returns their statistics."""
        self.timesteps, self.env_steps = timesteps, timesteps["num_env_steps_sampled_lifetime"]
        results = Statistics()
        for name, stream in rollout.streams.items():
            if name in self.compiled:
                self.compiled[name].begin_round(self.env_steps, rollout.steps, self.last_steps())
            with self._round_of(name, results):
                self.learn(name, stream)
                self._reward_ranges[name].widen(stream["reward"][stream["acted"]])
        return results

    def check_takes_input(self) -> None:
        """Refuses `input`, unless this learner and its policies can learn from recorded steps."""
        if type(self).learn_recorded is TeamLearner.learn_recorded:
            raise ConfigError(
                f"The learner {type(self).__name__} cannot learn from `input`. Extend OnPolicyLearner or "
                "OffPolicyLearner, or remove `input`."
            )

    def take_recorded(self, streams: Mapping[str, Batch[np.ndarray]], folder: Path, is_new: bool) -> None:
        """Keeps some of `input`, in a file in `folder`. If it `is_new`, the normalisers learn from it."""
        for name, stream in streams.items():
            module = self.module[name]
            if name not in self.recorded:
                self.recorded[name] = RecordedRows(folder, module.actor.memory_size)
            self.recorded[name].add(stream)
            self._reward_ranges[name].widen(stream["reward"][stream["acted"]])
            rows = max(NORMALIZED_BYTES // sum(each[:1].nbytes for each in columns(stream).values()), 1)
            for start in range(0, len(stream["acted"]), rows) if is_new else ():
                some = map_columns(itemgetter(slice(start, start + rows)), stream)
                module.objective.update_normalizers(module.actor, self.tensors(some))

    def drop_recorded(self) -> None:
        """Forgets `input`, and frees its files."""
        while self.recorded:
            self.recorded.popitem()[1].close()

    def learn_from_input(self, done: int, updates: int) -> Statistics:
        """Trains every group on `input` alone, after `done` such updates, and returns their statistics."""
        self.timesteps, self.env_steps, results = {}, self.recorded_clock(done), Statistics()
        for name in self.recorded:
            with self._round_of(name, results):
                self.learn_recorded(name, done, updates)
        return results

    def recorded_clock(self, updates: int) -> int:
        """The env steps that schedules count for so many updates on `input` alone."""
        raise NotImplementedError

    def learn_recorded(self, name: str, done: int, updates: int) -> None:
        """Makes `updates` of one group on `input` alone, after `done` earlier ones."""
        raise NotImplementedError

    @contextmanager
    def _round_of(self, name: str, results: Statistics) -> Iterator[None]:
        """A context for one group's updates, which then adds their statistics to `results`."""
        self._optimizers[name].begin_round(self.env_steps)
        self.statistics: dict[str, float | Tensor] = {"lr": scheduled(self.settings.lr, self.env_steps)}
        # On several threads, some CPU kernels add in an order that varies, and a seed would not repeat.
        is_threaded = self.device.type == "cpu" and torch.get_num_threads() > 1
        must_repeat = self.settings.devices.deterministic or (is_threaded and self.settings.seed is not None)
        repeatable = deterministic() if must_repeat else nullcontext()
        with repeatable, own_generators([self._torch_seed, self.env_steps, len(results)], self.device):
            yield
        results[name] = self._optimizers[name].end_round(name, self.statistics)
        value = results[name].get("q_mean", results[name].get("value_mean", 0.0))
        is_bounded = self.module[name].objective.values_are_returns
        if is_bounded and self._reward_ranges[name].is_exceeded_by(value, self.settings.gamma):
            low, high = self._reward_ranges[name].values(self.settings.gamma)
            results[name] |= {"impossible_value": value, "lowest_value": low, "highest_value": high}

    def last_steps(self) -> int | None:
        """The env steps up to which the updates will go on as they are now, if that is known."""
        return self.timesteps.get(LAST_STEPS)

    def uses_state(self) -> bool:
        """Whether any group's loss reads the env's global state."""
        return any(module.objective.uses_state for module in self.module.values())

    def learn(self, name: str, stream: Batch[np.ndarray]) -> None:
        """Trains one group on its new rows, by calls to `optimizer_step`."""
        raise NotImplementedError

    def compute_loss_for_module(self, *, module_id: str, batch: Batch[Tensor], **_: object) -> Tensor:
        """The loss on windows of a stream. It is RLlib's hook to change the loss, or to stop in it."""
        module = self.module[module_id]
        loss, statistics = module.objective.checked_loss(module.actor, batch, self.env_steps)
        self.statistics |= statistics
        return loss

    def tensors(self, arrays: Batch[np.ndarray]) -> Batch[Tensor]:
        """The arrays on the learner's device. Read-only ones, from Ray's object store, are copied."""
        on_host = map_columns(lambda array: torch.from_numpy(np.require(array, None, "W")), arrays)
        rows = map_columns(lambda column: to_device(column, self.device), on_host)
        if self.settings.recurrent and self.device.type != "cpu":
            rows["fresh_on_host"] = on_host["fresh"]
        return rows

    def mean_over_learners(self, values: Tensor) -> Tensor:
        """`values`, overwritten with the mean of all the learners' own."""
        if self.peers > 1:
            distributed.all_reduce(values)
            values /= self.peers
        return values

    def optimizer_step(self, name: str, batch: Batch[Tensor]) -> None:
        """Takes one step on the mean gradient of all learners, or skips it if that is not finite."""
        if perception := self.module[name].perception:
            batch = perception(batch)
        loss = self.compute_loss_for_module(module_id=name, config=self.config, batch=batch, fwd_out={})
        sums: dict[str, Any] = {key: self.statistics.pop(key) for key in SUMS if key in self.statistics}
        self._optimizers[name].step(loss, sums)

    def run_update(self, name: str, batch: Batch[Tensor], *rates: float) -> None:
        """Does what `eager_update` does, by compiled code where there is any."""
        optimizer, results = self._optimizers[name], None
        if name in self.compiled:
            numbers: list[Any] = [self.env_steps, *optimizer.learning_rates, *rates]
            objective = self.module[name].objective
            options = optimizer.switches(), objective.switches(self.env_steps), torch.get_num_threads()
            results = self.compiled[name].run(columns(batch), numbers, options)
        if results is None:
            return self.eager_update(name, batch, *rates)
        optimizer.outcomes.append({key: results.pop(key) for key in OUTCOME if key in results})
        self.statistics |= results

    def eager_update(self, name: str, batch: Batch[Tensor], *rates: Number) -> None:
        """One whole update. A subclass adds what follows the gradient step, and the `rates` of that."""
        self.optimizer_step(name, batch)

    def forget_compiled(self) -> None:
        """Drops the compiled updates, and ends any compiler. They are made again when needed."""
        for compiled in self.compiled.values():
            compiled.forget()

    def get_state(
        self,
        components: Components = None,
        *,
        not_components: Components = None,
        inference_only: bool = False,
    ) -> State:
        """Its weights as `rl_module`, and its `optimizer` with its counters. A subclass adds `replay`."""
        state: State = {}
        if is_wanted("rl_module", components, not_components):
            state["rl_module"] = self.module.get_state(inference_only=inference_only)
        if is_wanted("optimizer", components, not_components):
            state["optimizer"] = {name: each.get_state() for name, each in self._optimizers.items()}
            state["random"] = self.rng.bit_generator.state
            state["reward_ranges"] = {name: vars(each).copy() for name, each in self._reward_ranges.items()}
        return state

    def snapshot(self, key: str) -> tuple[State, Layouts]:
        """Its state without the replay, and the replay's layout. The replay is frozen under `key`."""
        return self.get_state(), {}

    def read_snapshot(self, key: str, group: str, column: str) -> np.ndarray | None:
        """The next piece of a frozen replay's column, or None after the last."""
        raise NotImplementedError

    def drop_snapshot(self, key: str) -> None:
        """Frees the replay that was frozen under `key`."""

    def drop_replay(self) -> bool:
        """Empties any replay. Returns whether it has one."""
        return False

    def set_state(self, state: State) -> None:
        """Loads whichever parts of `get_state`'s result `state` has."""
        self.forget_compiled()
        before = {name: set(self.module[name].parameters()) for name in self._optimizers}
        self.module.set_state(self._trained_groups(state, "rl_module"))
        for name, parameters in before.items():
            if set(self.module[name].parameters()) != parameters:  # a network took its saved size
                self.configure_optimizers_for_module(module_id=name, config=self.config)
        for name in self._trained_groups(state, "optimizer"):
            self._optimizers[name].set_state(
                upgrade_optimizer(state, name, self.module[name].trained_names())
            )
        for name, saved in self._trained_groups(state, "reward_ranges").items():
            self._reward_ranges[name] = RewardRange(**saved)
        if "random" in state:
            self.rng.bit_generator.state = state["random"]

    def _may_compile(self, name: str) -> bool:
        """Whether a group's update may be compiled. It never is with several learners, or fine-tuning."""
        settings = self.settings
        if settings.compile_update is False or self.peers > 1 or settings.fine_tunes:
            return False
        if settings.compile_update is True:
            return True
        # Python code runs only while it is traced, so a counter or a print in a user's would stop unnoticed.
        classes = [type(self), *map(type, self.module[name].modules())]
        is_ours = not settings.extra_loss and all(
            each.__module__.startswith(("marl.", "torch.")) for each in classes
        )
        return is_ours and not settings.local and (self.device.type == "cuda" or has_compiler())

    def _tensors(self, name: str) -> dict[str, list[Tensor]]:
        """All that a group's update reads or changes, apart from its batch."""
        module = self.module[name]
        # The kinds are checked apart, since a large change of one would hide an error in another.
        return {
            "weights": [each for each in module.parameters() if each.requires_grad],
            "targets and averages": [each for each in module.parameters() if not each.requires_grad],
            "buffers": list(module.buffers()),
        } | self._optimizers[name].tensors()

    def _update_of_tensors(
        self, name: str, batch: Mapping[str, Tensor], numbers: Tensor
    ) -> dict[str, Tensor]:
        """`eager_update` as a function of `run_update`'s numbers. It only returns its statistics."""
        optimizer = self._optimizers[name]
        kept = self.statistics, self.env_steps, optimizer.learning_rates, optimizer.outcomes
        given: list[Any] = list(numbers.unbind()) if is_tracing() else numbers.tolist()
        self.env_steps, *rates = given
        self.statistics, optimizer.outcomes, count = {}, [], len(optimizer.learning_rates)
        try:
            optimizer.learning_rates = rates[:count]
            self.eager_update(name, cast("Batch[Tensor]", batch), *rates[count:])
            (outcome,) = optimizer.outcomes
            results = self.statistics | outcome
            return {
                key: torch.as_tensor(value, device=self.device).view(()) for key, value in results.items()
            }
        finally:
            self.statistics, self.env_steps, optimizer.learning_rates, optimizer.outcomes = kept

    def _trained_groups(self, state: State, part: str) -> State:
        """A part of a state, without groups that learned then but are fixed now."""
        return {name: saved for name, saved in state.get(part, {}).items() if name in self.module}

    def _build_modules(self) -> Modules:
        return self.spec.parts.build_modules(self.spec.team, self.settings, inference_only=False)


def is_wanted(part: str, components: Components, not_components: Components) -> bool:
    """Whether a state should have this part: it is among any `components`, and not in `not_components`."""
    wanted, unwanted = ([each] if isinstance(each, str) else each for each in (components, not_components))
    return (wanted is None or part in wanted) and part not in (unwanted or ())


def seed_process(seed: int | None, offset: int = 0) -> None:
    """Seeds the global generators, and has cuDNN and cuBLAS repeat their results. None does nothing."""
    if seed is not None:
        seed_globals(seed + offset)
        prepare_determinism()
        torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False


def split(gathered: Batch[Tensor], sizes: int | list[int]) -> list[Batch[Tensor]]:
    """Splits rows into batches. They are gathered together, since one large copy beats many small ones."""
    parts = map_columns(lambda column: column.split(sizes), gathered)
    return [map_columns(itemgetter(index), parts) for index in range(len(parts["acted"]))]

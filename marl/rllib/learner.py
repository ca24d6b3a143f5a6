"""The base learner: its device, its optimisers, and gradient steps shared with other learners."""

import os
import socket
from collections import defaultdict
from contextlib import ExitStack, nullcontext
from datetime import timedelta
from operator import itemgetter
from pathlib import Path
from typing import ClassVar

import numpy as np
import psutil
import ray
import torch
import torch.distributed as distributed
from ray.rllib.core.learner.learner import Learner
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from ray.rllib.core.learner.training_data import TrainingData
from ray.rllib.utils.typing import StateDict
from torch import Tensor

from marl.cluster.compat import Components, LearnerInternals
from marl.cluster.process_setup import folders_of, set_up_process
from marl.config.migrations import upgrade_optimizer
from marl.config.settings import Settings
from marl.devices.assignment import DeviceAssignment, current_assignment
from marl.devices.cuda import deterministic
from marl.devices.transfer import to_device
from marl.processes.memory import keep_freed_memory
from marl.processes.process_state import own_generators
from marl.processes.watchdog import Watchdog
from marl.sampling.batch import Batch, map_columns
from marl.sampling.rollout import Rollout
from marl.schema.values import scheduled
from marl.training.loop import Statistics
from marl.training.optimizer import ModuleOptimizer
from marl.training.value_range import RewardRange

GATHERED_BYTES = 2**21  # of batches at a time: little enough to stay in the cache
Layouts = dict[str, dict[str, tuple[tuple[int, ...], np.dtype]]]  # of a replay, by group and column


class TeamLearner(LearnerInternals, TorchLearner):
    """Trains every group. Each learner gets the whole rollout, so normalisers agree, and fits its share."""

    adam_epsilon = 1e-5
    settings_base: ClassVar[type[Settings]] = Settings  # whose keys it reads

    def build(self) -> None:
        given = self.config.learner_config_dict
        self.settings = settings = given["settings"]
        self.rank, self.peers = self._rank, max(self.config.num_learners, 1)
        self._exit_stack = ExitStack()
        assignment = None if self.config.num_learners else current_assignment()
        self.assignment: DeviceAssignment = assignment or self._exit_stack.enter_context(
            set_up_process(settings, folders_of(self.config), given["plan"], "learner", self.rank)
        )
        keep_freed_memory()
        wanted = "auto" if settings.num_gpus_per_learner else "cpu"
        self._use_device(torch.device(self.assignment.assign("learner", wanted)))
        self.rng = np.random.default_rng(given["seed"])  # the same on every learner
        self._torch_seed = int(self.rng.integers(2**31))
        torch.manual_seed(self._torch_seed)
        self._optimizers: dict[str, ModuleOptimizer] = {}
        self._reward_ranges: dict[str, RewardRange] = defaultdict(RewardRange)
        if self.config.num_learners:  # only to be ended if it is stopped; an update may take any time
            Watchdog(settings.step_timeout_s, None, Path(os.devnull)).start(always_starting=True)
        Learner.build(self)  # TorchLearner's would choose the device again, and wrap the modules for DDP

    def configure_optimizers_for_module(self, module_id: str, config: object = None) -> None:
        module = self.module[module_id].to(self.device)
        groups = module.objective.parameter_groups(module.actor)
        self._optimizers[module_id] = ModuleOptimizer(
            module, groups, self.settings, self.adam_epsilon, self.peers
        )

    def get_optimizer(self, module_id: str, *_: str, **__: str) -> torch.optim.Optimizer:
        """The torch optimiser of a group's parameters that have none of their own."""
        return self._optimizers[module_id].optimizers[0]

    def update(self, *, training_data: TrainingData, timesteps: dict[str, int], **_: object) -> Statistics:
        return self.learn_from(training_data.batch or training_data.batches[0], timesteps)

    def learn_from(self, rollout: Rollout, timesteps: dict[str, int]) -> Statistics:
        """Trains every group on a rollout, and returns their statistics."""
        self.timesteps, self.env_steps = timesteps, timesteps["num_env_steps_sampled_lifetime"]
        lr, results = scheduled(self.settings.lr, self.env_steps), Statistics()
        for name, stream in rollout.streams.items():
            self._optimizers[name].begin_round(self.env_steps)
            self.statistics: dict[str, float | Tensor] = {"lr": lr}
            repeatable = deterministic() if self.settings.devices.deterministic else nullcontext()
            with repeatable, own_generators([self._torch_seed, self.env_steps, len(results)], self.device):
                self.learn(name, stream)
            self._reward_ranges[name].widen(stream["reward"][stream["acted"]])
            results[name] = self._optimizers[name].end_round(name, self.statistics)
            value = results[name].get("q_mean", results[name].get("value_mean", 0.0))
            if self._reward_ranges[name].is_exceeded_by(value, self.settings.gamma):
                low, high = self._reward_ranges[name].values(self.settings.gamma)
                results[name] |= {"impossible_value": value, "lowest_value": low, "highest_value": high}
        return results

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
        loss = self.compute_loss_for_module(module_id=name, config=self.config, batch=batch, fwd_out={})
        self._optimizers[name].step(loss)

    def get_state(
        self, components: Components = None, *, not_components: Components = None, **options: object
    ) -> StateDict:
        state = {}
        if self._is_wanted("rl_module", components, not_components):
            inner = self._parts_wanted("rl_module", components)
            state["rl_module"] = self.module.get_state(components=inner, **options)
        if self._is_wanted("optimizer", components, not_components):
            state["optimizer"] = {name: each.get_state() for name, each in self._optimizers.items()}
            state["random"] = self.rng.bit_generator.state
            state["reward_ranges"] = {name: vars(each).copy() for name, each in self._reward_ranges.items()}
        return state

    def snapshot(self, key: str) -> tuple[StateDict, Layouts]:
        """Its state without any replay, and that one's layout. The present replay is held under `key`."""
        return self.get_state(), {}

    def read_snapshot(self, key: str, group: str, column: str) -> np.ndarray | None:
        """The next piece of a held column, or None after the last."""
        raise NotImplementedError

    def drop_snapshot(self, key: str) -> None:
        """Lets go of a held replay."""

    def drop_replay(self) -> bool:
        """Empties any replay. Returns whether it has one."""
        return False

    def set_state(self, state: StateDict) -> None:
        """Loads what `get_state` gave. Unlike RLlib's, this also goes back to older weights."""
        self.module.set_state(self._trained_groups(state, "rl_module"))
        for name in self._trained_groups(state, "optimizer"):
            self._optimizers[name].set_state(
                upgrade_optimizer(state, name, self.module[name].trained_names())
            )
        for name, saved in self._trained_groups(state, "reward_ranges").items():
            self._reward_ranges[name] = RewardRange(**saved)
        if "random" in state:
            self.rng.bit_generator.state = state["random"]

    def _trained_groups(self, state: StateDict, part: str) -> StateDict:
        """A part of a state, without groups that learned then but are fixed now."""
        return {name: saved for name, saved in state.get(part, {}).items() if name in self.module}

    def open_rendezvous(self) -> tuple[str, int]:
        """Listens for the other learners, on this node's Ray address alone; returns where."""
        host = ray.util.get_node_ip_address()
        listener = socket.create_server((host, 0))
        port = listener.getsockname()[1]
        self._store = distributed.TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        return host, port

    def join_rendezvous(self, host: str, port: int) -> None:
        """Joins the learners' process group, at the address that `open_rendezvous` gave."""
        # Left to itself, Gloo takes the address of the host's name, which peers often cannot reach.
        mine = "127.0.0.1" if host.startswith("127.") else ray.util.get_node_ip_address()
        for interface, addresses in psutil.net_if_addrs().items():
            if any(each.address == mine for each in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        # Gloo, because NCCL refuses two learners on one card.
        distributed.init_process_group(
            "gloo",
            store=distributed.TCPStore(host, port),
            rank=self.rank,
            world_size=self.peers,
            timeout=timedelta(minutes=5),
        )


def split(gathered: Batch[Tensor], sizes: int | list[int]) -> list[Batch[Tensor]]:
    """The batches that were gathered together, since one large copy is cheaper than many small ones."""
    parts = map_columns(lambda column: column.split(sizes), gathered)
    return [map_columns(itemgetter(index), parts) for index in range(len(parts["acted"]))]

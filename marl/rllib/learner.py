"""The base learner: its device, its optimisers, and gradient steps shared with other learners."""

import math
import os
import socket
from collections import Counter
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import ray
import torch
import torch.distributed as distributed
from ray.rllib.core.learner.learner import Learner
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from torch import Tensor

from marl.cluster.process_setup import folders_of, set_up_process
from marl.devices.assignment import DeviceAssignment, current_assignment
from marl.devices.plan import Plan
from marl.errors import ConfigError, MarlError
from marl.processes.watchdog import Watchdog
from marl.sampling.rollout import Rollout, Stream
from marl.schema.values import scheduled
from marl.training.flat_weights import FlatWeights

MOST_SKIPPED = 200  # updates in a row
GATHERED_BYTES = 2**21  # of batches at a time: little enough to stay in the cache


class TeamLearner(TorchLearner):
    """Every learner gets the whole rollout, so their normalisers agree, and trains on its own part of it."""

    adam_epsilon = 1e-5

    def build(self) -> None:
        self.settings = settings = self.config.learner_config_dict["settings"]
        self._place = ExitStack()
        plan: Plan = self.config.learner_config_dict["plan"]
        assignment = None if self.config.num_learners else current_assignment()
        self.assignment: DeviceAssignment = assignment or self._place.enter_context(
            set_up_process(settings, folders_of(self.config), plan, "learner", self._learner_index)
        )
        self._device = torch.device(
            self.assignment.assign("learner", "auto" if settings.num_gpus_per_learner else "cpu")
        )
        self.rank, self.peers = self._learner_index, max(self.config.num_learners, 1)
        self.rng = np.random.default_rng(self.config.learner_config_dict["seed"])  # the same on every learner
        torch.manual_seed(int(self.rng.integers(2**31)))
        self._skipped_in_a_row: Counter[str] = Counter()
        self._weights: dict[str, FlatWeights] = {}
        self._optimised: set[str] = set()
        if self.config.num_learners:  # only to be ended if it is stopped; an update may take any time
            Watchdog(settings.step_timeout_s, None, Path(os.devnull)).start(patient=True)
        Learner.build(self)  # TorchLearner's would choose the device again, and wrap the modules for DDP

    def configure_optimizers_for_module(self, module_id: str, config: Any = None) -> None:
        self._weights[module_id] = FlatWeights(self.module[module_id].to(self._device))

    def get_optimizer(self, module_id: str, *arguments: Any, **keywords: Any) -> Any:
        """Made at first use: torch takes seconds to import what its first optimiser needs."""
        if module_id not in self._optimised:
            self._optimised.add(module_id)
            parameters = [self._weights[module_id].vector]
            optimizer = torch.optim.Adam(parameters, eps=self.adam_epsilon, fused=True)
            self.register_optimizer(module_id=module_id, optimizer=optimizer, params=parameters)
        return super().get_optimizer(module_id, *arguments, **keywords)

    def update(self, *, training_data: Any, timesteps: dict[str, int], **_: Any) -> dict[str, Any]:
        return self.learn_from(training_data.batch or training_data.batches[0], timesteps)

    def learn_from(self, rollout: Rollout, timesteps: dict[str, int]) -> dict[str, Any]:
        self.env_steps, self.lag = (
            timesteps["num_env_steps_sampled_lifetime"],
            timesteps.get("weights_lag", 0),
        )
        lr, results = scheduled(self.settings.lr, self.env_steps), {}
        for name, stream in rollout.streams.items():
            self.get_optimizer(name).param_groups[0]["lr"] = lr
            self.statistics: dict[str, Any] = {"lr": lr, "skipped_updates": 0}
            self.learn(name, stream)  # type: ignore[arg-type]
            results[name] = {key: float(value) for key, value in self.statistics.items()}
        self._weights_seq_no += 1
        return results

    def learn(self, name: str, stream: Stream) -> None:
        """Trains one group on its new rows, by calls to `descend`."""
        raise NotImplementedError

    def compute_loss_for_module(self, *, module_id: str, batch: dict[str, Tensor], **_: Any) -> Tensor:
        """RLlib's hook to change the loss, or to stop in it. `batch` is windows of a stream."""
        module = self.module[module_id]
        loss, statistics = module.objective.loss(module.actor, batch, self.env_steps)
        self.statistics |= statistics
        return loss

    def tensors(self, arrays: Stream) -> dict[str, Tensor]:
        # Arrays from Ray's object store are read-only.
        return {
            key: torch.from_numpy(np.require(a, requirements="W")).to(self._device)
            for key, a in arrays.items()
        }

    def optimizer_step(self, name: str, batch: dict[str, Tensor]) -> None:
        loss = self.compute_loss_for_module(module_id=name, config=self.config, batch=batch, fwd_out={})
        gradient = self._weights[name].gradient(loss)
        if not math.isfinite(loss.item()):  # through the gradient, every learner comes to know
            gradient.fill_(math.nan)
        if self.peers > 1:
            distributed.all_reduce(gradient)
            gradient /= self.peers
        if math.isfinite(norm := torch.linalg.vector_norm(gradient).item()):
            if norm > (limit := self.settings.grad_clip or math.inf):
                gradient *= limit / norm
            self.get_optimizer(name).step()
            self.statistics["total_loss"], self._skipped_in_a_row[name] = loss.detach(), 0
            return
        self.statistics["skipped_updates"] += 1
        self._skipped_in_a_row[name] += 1
        if self._skipped_in_a_row[name] >= MOST_SKIPPED:
            raise MarlError(
                f"The loss of the group {name!r}, or its gradient, was not finite in {MOST_SKIPPED} updates "
                "in a row. Check the size of the rewards and observations, `lr`, and any network of your own."
            )

    def get_state(
        self, components: Any = None, *, not_components: Any = None, **options: Any
    ) -> dict[str, Any]:
        state = {}
        if self._check_component("rl_module", components, not_components):
            inner = self._get_subcomponents("rl_module", components)
            state["rl_module"] = self.module.get_state(components=inner, **options)
        if self._check_component("optimizer", components, not_components):
            state["optimizer"] = {
                name: {
                    str(index): {key: value.cpu().numpy().copy() for key, value in moments.items()}
                    for index, moments in self.get_optimizer(name).state_dict()["state"].items()
                }
                for name in self.module.keys()  # noqa: SIM118 (not a dict)
            }
            state["random"] = self.rng.bit_generator.state
        return state

    def set_state(self, state: dict[str, Any]) -> None:
        """Unlike RLlib's, this also goes back to older weights."""
        self.module.set_state(self._own(state, "rl_module"))
        for name, saved in self._own(state, "optimizer").items():
            optimizer = self.get_optimizer(name)
            moments = {
                int(i): {key: torch.tensor(a) for key, a in entry.items()} for i, entry in saved.items()
            }
            sizes = {entry["exp_avg"].shape for entry in moments.values()}
            if sizes - {self._weights[name].vector.shape}:  # the fused step would write past their ends
                raise ConfigError(f"The saved optimiser of {name!r} belongs to a network of another size.")
            optimizer.load_state_dict({**optimizer.state_dict(), "state": moments})
        if "random" in state:
            self.rng.bit_generator.state = state["random"]

    def _own(self, state: dict[str, Any], part: str) -> dict[str, Any]:
        """A group that learned then may be fixed now."""
        return {name: saved for name, saved in state.get(part, {}).items() if name in self.module}

    def open_rendezvous(self) -> tuple[str, int]:
        """Listens for the other learners, on this node's Ray address alone."""
        host = ray.util.get_node_ip_address()
        listener = socket.create_server((host, 0))
        port = listener.getsockname()[1]
        self._store = distributed.TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        return host, port

    def join_rendezvous(self, host: str, port: int) -> None:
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


def split(columns: dict[str, Tensor], sizes: int | list[int]) -> list[dict[str, Tensor]]:
    """Batches that were gathered together, since one large copy is cheaper than many small ones."""
    parts = zip(*(column.split(sizes) for column in columns.values()), strict=True)
    return [dict(zip(columns, part, strict=True)) for part in parts]

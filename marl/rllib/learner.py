"""The base learner: its device, its optimisers, and gradient steps shared with other learners."""

import os
import socket
from collections.abc import Callable
from contextlib import ExitStack
from datetime import timedelta
from typing import TYPE_CHECKING, Any
from unittest import mock

import numpy as np
import ray
import torch
import torch.distributed as distributed
from ray.rllib.core.learner import learner_group
from ray.rllib.core.learner.learner import Learner
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from ray.train.backend import BackendConfig
from torch import Tensor

from marl.devices.holding import Holding, current_holding
from marl.devices.plan import Plan
from marl.envs.groups import Team
from marl.rllib.rollout import Stream
from marl.rllib.site import take_place
from marl.rllib.values import scheduled

if TYPE_CHECKING:
    from marl.rllib.config import TeamConfig


class TeamLearner(TorchLearner):
    """Every learner gets the whole rollout, so their normalisers agree, and trains on its own part of it."""

    def build(self) -> None:
        self.settings = settings = self.config.settings()
        self._place = ExitStack()
        plan: Plan = self.config.learner_config_dict["plan"]
        holding = None if self.config.num_learners else current_holding()
        self.holding: Holding = holding or self._place.enter_context(
            take_place(self.config, plan, "learner", self._learner_index)
        )
        self._device = torch.device(
            self.holding.assign("learner", "auto" if settings.num_gpus_per_learner else "cpu")
        )
        self.rank, self.peers = self._learner_index, max(self.config.num_learners, 1)
        self.random = np.random.default_rng(
            self.config.learner_config_dict["seed"]
        )  # the same on every learner
        torch.manual_seed(int(self.random.integers(2**31)))
        Learner.build(self)  # TorchLearner's would choose the device again, and wrap the modules for DDP

    def configure_optimizers_for_module(self, module_id: str, config: Any = None) -> None:
        module = self.module[module_id].to(self._device)
        parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
        optimizer = torch.optim.Adam(parameters, eps=1e-5, fused=True)
        self.register_optimizer(module_id=module_id, optimizer=optimizer, params=parameters)

    def update(self, *, training_data: Any, timesteps: dict[str, int], **_: Any) -> dict[str, Any]:
        rollout = training_data.batch or training_data.batches[0]
        self.env_steps = timesteps["num_env_steps_sampled_lifetime"]
        lr, results = scheduled(self.settings.lr, self.env_steps), {}
        for name, stream in rollout.streams.items():
            self.get_optimizer(name).param_groups[0]["lr"] = lr
            self.statistics: dict[str, Any] = {"lr": lr}
            self.learn(name, stream)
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

    def descend(self, name: str, batch: dict[str, Tensor]) -> None:
        loss = self.compute_loss_for_module(module_id=name, config=self.config, batch=batch, fwd_out={})
        self.statistics["total_loss"] = loss.detach()
        optimizer = self.get_optimizer(name)
        optimizer.zero_grad()
        loss.backward()
        parameters = [each for each in optimizer.param_groups[0]["params"] if each.grad is not None]
        if self.peers > 1:
            total = torch.cat([each.grad.flatten() for each in parameters])
            distributed.all_reduce(total)
            for each, part in zip(
                parameters, total.split([each.numel() for each in parameters]), strict=True
            ):
                each.grad.copy_(part.view_as(each) / self.peers)
        if self.settings.grad_clip is not None:
            torch.nn.utils.clip_grad_norm_(parameters, self.settings.grad_clip, foreach=True)
        optimizer.step()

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
            state["random"] = self.random.bit_generator.state
        return state

    def set_state(self, state: dict[str, Any]) -> None:
        """Unlike RLlib's, this also goes back to older weights."""
        self.module.set_state(self._own(state, "rl_module"))
        for name, saved in self._own(state, "optimizer").items():
            optimizer = self.get_optimizer(name)
            moments = {
                int(i): {key: torch.tensor(a) for key, a in entry.items()} for i, entry in saved.items()
            }
            optimizer.load_state_dict({**optimizer.state_dict(), "state": moments})
        if "random" in state:
            self.random.bit_generator.state = state["random"]

    def _own(self, state: dict[str, Any], part: str) -> dict[str, Any]:
        """A group that learned then may be fixed now."""
        return {name: saved for name, saved in state.get(part, {}).items() if name in self.module}

    def open_meeting(self) -> tuple[str, int]:
        """Listens for the other learners, on this node's Ray address alone."""
        host = ray.util.get_node_ip_address()
        listener = socket.create_server((host, 0))
        port = listener.getsockname()[1]
        self._store = distributed.TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        return host, port

    def join_meeting(self, host: str, port: int) -> None:
        if host.startswith("127."):
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        # Gloo, because NCCL refuses two learners on one card.
        distributed.init_process_group(
            "gloo",
            store=distributed.TCPStore(host, port),
            rank=self.rank,
            world_size=self.peers,
            timeout=timedelta(minutes=5),
        )


def start_learners(config: "TeamConfig", plan: Plan, team: Team) -> learner_group.LearnerGroup:
    config, settings = config.copy(copy_frozen=False), config.settings()
    config.learner_config_dict = {"plan": plan, "seed": np.random.SeedSequence(settings.seed).entropy}
    config.num_learners = 0 if settings.local else settings.num_learners
    config.num_cpus_per_learner = settings.num_cpus_per_learner
    # Ray Train's process group listens on every interface, and needs real GPUs where there is a share.
    with mock.patch.object(learner_group, "_get_backend_config", lambda _: BackendConfig()):
        learners = config.build_learner_group(rl_module_spec=config.module_spec(team, inference_only=False))
    if config.num_learners > 1:
        (meeting,) = on_learners(learners, TeamLearner.open_meeting, remote_actor_ids=[0])
        on_learners(learners, lambda learner: learner.join_meeting(*meeting))
    return learners


def on_learners(
    learners: learner_group.LearnerGroup, function: Callable[[Any], Any], **options: Any
) -> list[Any]:
    results = [result.get() for result in learners.foreach_learner(function, **options)]
    for result in results:
        if isinstance(result, Exception):
            raise result
    return results

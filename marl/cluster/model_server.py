"""The model server for `perception_sharing: gpu`, one Ray actor per GPU, and the runners' client.

This module does not import RLlib, so that a server restarts quickly.
"""

import os
import sys
import threading
import time
import warnings
from collections.abc import Hashable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.actor import ActorHandle
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from marl.cluster.failure import Failure, crash_reason, unwrap
from marl.cluster.scheduling import showing_only
from marl.cluster.shipping import Folders
from marl.config.settings import Settings
from marl.devices.assignment import DeviceAssignment
from marl.devices.context import Context, process_default
from marl.devices.plan import Plan
from marl.devices.report import ProcessReport
from marl.errors import EnvError
from marl.perception import batches
from marl.perception.model import core_of
from marl.perception.store import ModelStore
from marl.perception.threads import threads_held_to
from marl.processes import events, watchdog
from marl.processes.child_tracker import ChildTracker
from marl.processes.env_vars import actor_options

ROLE = "model server"
POLL_S = 0.2


class ModelServer:
    """The Ray actor that holds one GPU's vision models."""

    def __init__(
        self, settings: Settings, planned: ProcessReport, visible: str, folders: Folders, log_dir: Path
    ) -> None:
        index, ids = planned["index"], visible.split(",") if visible else []
        simulated, capped = bool(settings.simulated_gpus), settings.limit_gpu_memory
        self._assignment = DeviceAssignment(ROLE, index, planned["gpu_share"], ids, simulated, capped)
        folders.enter()
        self._kept = ExitStack()
        cores = max(1, int(len(planned["serves"]) * settings.num_cpus_per_env_runner))
        self._kept.enter_context(threads_held_to(cores, own_process=True))
        self._note = note = log_dir / f"model-server{index}.last-words"
        with warnings.catch_warnings(action="ignore"):  # Ray warns of its own use of a deprecated name
            restarted = ray.get_runtime_context().was_current_actor_reconstructed
        if restarted:
            cause = crash_reason(note) or "Its process died."
            events.report(
                "model_server_restart", f"Model server {index} has restarted. {cause}", server=index
            )
        device = self._assignment.assign("perception", settings.devices.perception)
        self._kept.enter_context(process_default(Context(device)))
        guard = watchdog.Watchdog(settings.step_timeout_s, settings.start_timeout_s, note)
        guard.chores.append(ChildTracker(everything=True).adopt)
        guard.start()
        self._store = ModelStore(device, guard)

    def ask(self, caller: Hashable, method: str, *arguments: object) -> tuple[object, list[events.Event]]:
        """Calls a ModelStore method. Returns its result or Failure, and any new events."""
        try:
            return self._store.ask(caller, method, *arguments), events.drain()
        except Exception as error:
            if "CUDA error" in str(error) and method == "infer":  # CUDA cannot recover from these
                with suppress(OSError):
                    self._note.write_text(events.cause_of(error))
                os._exit(1)
            self._assignment.explain(error)
            return Failure(error), events.drain()

    def report(self) -> ProcessReport:
        """The server's devices and models, and its counts of calls and batches."""
        store = self._store
        models = [
            {"class": type(core_of(each.module)).__name__, "device": each.device}
            for each in store.models.values()
        ]
        return self._assignment.report() | {"models": models, "calls": store.calls, "batches": store.batches}


@dataclass
class ModelClient:
    """A runner's client for its model server. It retries a call if the server dies during it."""

    server: ActorHandle
    settings: Settings

    def __call__(self, method: str, *arguments: object) -> Any:
        deaths, timeout_s = 0, self.settings.start_timeout_s or sys.float_info.max
        deadline, pending = time.monotonic() + timeout_s, None
        while deaths <= min(self.settings.max_restarts, 2) and time.monotonic() < deadline:
            pending = pending or self.server.ask.remote(
                (os.getpid(), threading.get_ident()), method, *arguments
            )
            try:
                answer, happened = ray.get(pending, timeout=POLL_S)
            except ray.exceptions.GetTimeoutError:
                watchdog.extend(POLL_S)  # the server has a deadline of its own
                continue
            except ray.exceptions.RayError:
                deaths, pending = deaths + 1, None
                self._await_restart(deadline)
                continue
            events.forward(happened)
            # Arrays from Ray are read-only, but callers may write to a local model's outputs.
            return batches.map_leaves(
                lambda leaf: leaf.copy() if hasattr(leaf, "flags") else leaf, unwrap(answer)
            )
        problem = f"died {deaths} times on one call" if deaths else f"gave no answer in {timeout_s:g} s"
        raise EnvError(f"The model server {problem}.")

    def _await_restart(self, deadline: float) -> None:
        while time.monotonic() < deadline:
            watchdog.progress()
            try:
                ray.get(self.server.report.remote(), timeout=0.2)
                return
            except ray.exceptions.ActorDiedError as error:
                raise EnvError(f"The model server died and cannot be restarted.\n{error}") from error
            except ray.exceptions.RayError:
                time.sleep(0.1)


class ModelServers:
    """A run's model servers. The trainer owns them, so that they outlive any runner."""

    def __init__(self, settings: Settings, plan: Plan, folders: Folders, log_dir: Path) -> None:
        self._settings, self._folders, self._log_dir = settings, folders, log_dir
        self._planned = [each for each in plan.to_json()["processes"] if each["role"] == ROLE]
        self._servers: dict[tuple[str, str], ActorHandle] = {}

    def client_for(self, runner: str, node: str, visible: str) -> ModelClient | None:
        """The client for a runner with this node and CUDA_VISIBLE_DEVICES. None if there are no servers."""
        if not self._planned:
            return None
        if (node, visible) not in self._servers:
            planned = next(each for each in self._planned if runner in each["serves"])
            planned = planned | {"index": len(self._servers) + 1}
            self._servers[node, visible] = ray.remote(
                num_cpus=0,
                max_restarts=-1,
                max_concurrency=256,
                enable_task_events=False,  # or Ray's head would keep a record of the last 100,000 calls
                scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
                **actor_options(self._settings.env_vars | (showing_only(visible) if visible else {})),
            )(ModelServer).remote(self._settings, planned, visible, self._folders, self._log_dir)
        return ModelClient(self._servers[node, visible], self._settings)

    def reports(self, timeout_s: float) -> list[ProcessReport]:
        """The report of each server that answers in time."""
        found = []
        for pending in [server.report.remote() for server in self._servers.values()]:
            with suppress(ray.exceptions.RayError):
                found.append(ray.get(pending, timeout=timeout_s))
        return found

    def stop(self) -> None:
        """Kills all the servers."""
        while self._servers and ray.is_initialized():
            ray.kill(self._servers.popitem()[1])

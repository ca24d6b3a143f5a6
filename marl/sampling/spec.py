"""What any runner, ours or RLlib's, gives its envs and reports of them."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ray.rllib.env.env_context import EnvContext

from marl.config.settings import Settings
from marl.devices.assignment import DeviceAssignment
from marl.devices.context import Context
from marl.devices.plan import Plan
from marl.devices.report import ProcessReport
from marl.envs.vector.pool import EnvPool
from marl.perception.loading import loaded_models
from marl.processes.events import Event
from marl.runs.checkpoint import SavedActor
from marl.simulators.process import simulators_of


@dataclass(frozen=True)
class RunnerSpec:
    """What a runner needs beyond its config."""

    plan: Plan
    role: str
    creator: bytes | None
    log_dir: Path
    policies: dict[str, SavedActor]  # of fixed groups
    assignment: DeviceAssignment | None = None  # the trainer's, for a runner in that process

    def crash_reason(self, index: int) -> Path:
        return self.log_dir / f"{self.role.replace(' ', '-')}{index}.last-words"


class Answer(NamedTuple):
    """What a remote runner returns from any call."""

    value: Any  # or a Failure
    events: list[Event]
    steps: int  # taken during this call
    episodes: int
    recycle_reason: str  # why it should be recycled, if it should
    held_up: bool  # it needs time to `mend`


def env_contexts(
    settings: Settings,
    assignment: DeviceAssignment,
    runner_index: int,
    evaluation: bool,
    log_dir: Path,
    salt: Sequence[int] = (),
) -> list[Context]:
    count = settings.evaluation_envs if evaluation else settings.num_envs_per_env_runner
    entropy = None if settings.seed is None else [settings.seed, runner_index, evaluation, *salt]
    seed = int(np.random.default_rng(entropy).integers(2**30 - count))
    device = assignment.assign("perception", settings.devices.perception)
    render_gpu = assignment.render_gpu(settings.devices.render)
    return [
        Context(device, runner_index, env, count, seed + env, evaluation, render_gpu, log_dir)
        for env in range(count)
    ]


def creator_argument(settings: Settings, here: Context) -> EnvContext:
    values = settings.env_config | (settings.evaluation_config.env_config if here.evaluation else {})
    runners = here.evaluation and settings.evaluation_num_env_runners
    return EnvContext(
        copy.deepcopy(values),
        here.runner_index,
        here.env_index,
        num_workers=runners or settings.num_env_runners,
    )


def runner_report(assignment: DeviceAssignment, batches: Sequence[EnvPool]) -> ProcessReport:
    """What a runner really got."""
    simulators = simulators_of([worker.context for batch in batches for worker in batch.workers])
    return assignment.report() | {
        "envs": sum(batch.num_envs for batch in batches),
        "batched": not all(batch.steps_apart for batch in batches),
        "simulators": [{"pid": simulator.pid, "port": simulator.port} for simulator in simulators],
        "models": [
            {"class": type(model.module).__name__, "device": model.device} for model in loaded_models()
        ],
    }


def placement_report(plan: Plan, reports: Sequence[Any]) -> dict[str, Any]:
    processes: dict[tuple[str, int], dict[str, Any]] = {}
    for report in reports:  # the trainer may be runners and a learner too
        blank: dict[str, Any] = {**report, "envs": 0, "simulators": [], "models": []}
        known = processes.setdefault((report["role"], report["index"]), blank)
        known |= report | {key: known[key] + report[key] for key in ("envs", "simulators") if key in report}
    return plan.to_json() | {"processes": list(processes.values())}

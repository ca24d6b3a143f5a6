"""The specification that a runner is built from, and the contexts that it gives its envs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from marl.config.settings import Settings
from marl.devices.assignment import DeviceAssignment
from marl.devices.context import TRAINING_SEEDS, Context
from marl.devices.plan import Plan
from marl.recordings.format import Header
from marl.runs.checkpoint import SavedActor
from marl.sampling.opponents import PastActors


@dataclass
class NextEpisodes:
    """The curriculum stage and the opponents that the trainer has set for new training episodes."""

    stage: int = 0  # of any curriculum
    opponents: Mapping[str, PastActors] = field(default_factory=dict)  # of each group, in self-play


@dataclass(frozen=True)
class RunnerSpec:
    """All that the runners of one role need, already checked."""

    settings: Settings
    plan: Plan
    log_dir: Path
    role: str = "runner"
    in_evaluation: bool = False  # it has no training envs
    creator: bytes | None = None  # the env's, pickled, unless a runner can find it by name
    policies: Mapping[str, SavedActor] = field(default_factory=dict)  # of fixed groups
    assignment: DeviceAssignment | None = None  # the trainer's, for a runner in that process
    recorded: Header | None = None  # in an offline run it gives the team, and envs are built only to score

    def crash_note(self, index: int) -> Path:
        """The file in which a runner's watchdog says why it ended the process."""
        return self.log_dir / f"{self.role.replace(' ', '-')}{index}.last-words"

    def env_contexts(
        self, assignment: DeviceAssignment, index: int, evaluation: bool, salt: Sequence[int] = ()
    ) -> list[Context]:
        """A context for each of a runner's envs. `salt` changes their seeds."""
        settings = self.settings
        count = settings.evaluation_envs if evaluation else settings.num_envs_per_env_runner
        entropy = None if settings.seed is None else [settings.seed, index, evaluation, *salt]
        seed = int(np.random.default_rng(entropy).integers(TRAINING_SEEDS - count))
        device = assignment.assign("perception", settings.devices.perception)
        render_gpu = assignment.render_gpu(settings.devices.render)
        return [
            Context(device, index, env, count, seed + env, evaluation, render_gpu, self.log_dir)
            for env in range(count)
        ]

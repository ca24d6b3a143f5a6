"""Taking up a run where its last whole checkpoint left it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from marl.config.experiment import Experiment, check_experiment
from marl.runs.checkpoint import Checkpoint
from marl.runs.folder import RunFolder, enter_working_folder, read_config, read_run

if TYPE_CHECKING:
    from marl.rllib.algorithm import TeamAlgorithm


@dataclass(frozen=True)
class Resumption:
    experiment: Experiment
    recorded: Experiment  # for config.yaml: without what holds for this launch alone
    saved: Checkpoint | None  # None if the run ended before its first

    @classmethod
    def of(cls, folder: RunFolder, overrides: Sequence[str], local: bool) -> "Resumption":
        """Changes nothing in the folder."""
        (values, places), name = read_config(folder.path), folder.path.name
        saved = Checkpoint(folder.path, "training") if folder.checkpoints else None
        enter_working_folder(read_run(folder.path))
        recorded = check_experiment(name, values, overrides, places)
        values = saved.with_own_opponents(values) if saved else values
        return cls(check_experiment(name, values, [*overrides, *["local=true"] * local]), recorded, saved)

    @property
    def env_steps(self) -> int:
        return self.saved.manifest["run"].get("env_steps", 0) if self.saved else 0

    @property
    def seconds(self) -> float:
        return self.saved.manifest["run"].get("seconds", 0.0) if self.saved else 0.0

    def is_over(self, folder: RunFolder) -> bool:
        run = self.experiment.run
        unscored = run.final_evaluation_episodes and not (folder.path / "evaluation.json").exists()
        return run.stop.reached(self.env_steps, self.seconds) and not unscored

    def apply(self, algorithm: "TeamAlgorithm", folder: RunFolder) -> str:
        """The folder changes only once the checkpoint has been found to fit. Returns what happened."""
        message = "The run has no checkpoint, so it starts again from step 0."
        if self.saved:
            algorithm.load_checkpoint(self.saved)
            message = f"Resumed at {algorithm.env_steps:,} env steps, from {self.saved.folder.name}."
            if self.saved.damaged:
                folder.log_event("checkpoint_damaged", self.saved.excuse())
                folder.set_aside(self.saved.damaged)
        folder.metrics.rewind(algorithm.env_steps)
        folder.write_config(self.recorded.to_json())
        (folder.path / "evaluation.json").unlink(missing_ok=True)
        folder.log_event("resumed", message)
        return message

"""The trainer, which runs an algorithm. It needs no RLlib, and Ray only for remote runners or learners."""

import logging
import tempfile
import time
from contextlib import ExitStack
from operator import methodcaller
from pathlib import Path
from typing import Any, Protocol

from marl.cluster.process_setup import launch_folders
from marl.cluster.shipping import Folders
from marl.config.run_settings import CheckpointSettings
from marl.config.settings import Settings
from marl.devices.report import Placement
from marl.envs.specs.spaces import NOTHING
from marl.learning.learner import State
from marl.processes.events import cause_of
from marl.runs.checkpoint import keep_acting
from marl.runs.folder import RunFolder
from marl.runs.pushing import serve_pushes
from marl.runs.recorder import Recorder
from marl.sampling.opponents import Weights, learning_groups
from marl.sampling.runner import PolicyState
from marl.training.checkpointer import Checkpointer, Saved
from marl.training.deployment import Deployment, Recipe
from marl.training.evaluator import Evaluator
from marl.training.loop import STEPS, UPDATES, VERSION, Loop
from marl.training.opponent_pool import OpponentPool
from marl.training.recordings import Input, Output
from marl.training.vision_weights import VisionWeights

logger = logging.getLogger("marl")


class Hooks(Protocol):
    """The methods that a user's callbacks or subclass can extend. Trainer and TeamAlgorithm have them."""

    def train(self) -> Any:
        """Runs and records one iteration."""

    def training_step(self) -> None:
        """Runs one round of sampling and learning."""

    def evaluate(self) -> Any:
        """Runs one evaluation."""

    def load_checkpoint(self, path: Any, /) -> None:
        """Resumes a run from a checkpoint."""


class Trainer:
    """Owns a run's runners, learners, loop and recorder. Its constructor starts them, and `stop` ends them.

    Logs and events go to `folder`. `folders` are the user's, for imports and relative paths. With
    `in_evaluation` the runners build only evaluation envs.
    """

    def __init__(
        self,
        recipe: Recipe,
        settings: Settings,
        folder: Path,
        folders: Folders | None = None,
        in_evaluation: bool = False,
    ) -> None:
        self.settings = settings
        self.hooks: Hooks = self  # the RLlib Algorithm puts itself here
        self.recorder: Recorder | None = None
        folders = folders or Folders(*launch_folders())
        with ExitStack() as undo:
            self.deployment = deployment = Deployment(recipe, settings, folder, folders, in_evaluation)
            undo.callback(deployment.stop)
            self.team, self.event_log = deployment.team, deployment.event_log
            self.runners, self.learners = deployment.runners, deployment.learners
            self._has_announced = False
            for warning in settings.warnings():
                logger.warning(warning)
            self.loop = Loop(settings, self.runners, self.learners.update, self.event_log)
            if settings.self_play and not in_evaluation:
                groups = [group.name for group in learning_groups(self.team, settings)]
                self.loop.opponents = OpponentPool(settings.self_play, groups, settings.seed)
            self.evaluator, self.vision = (
                Evaluator(deployment, self.loop),
                VisionWeights(deployment, self.loop),
            )
            self.checkpointer = Checkpointer(deployment, self.loop, self.vision, self.evaluator.choice)
            self._input, self._output = None, None
            if deployment.sources:
                self._input = Input(
                    deployment, self.loop, folder, settings.replays_rewards and self.uses_state
                )
            if settings.output and not in_evaluation:
                self._output = Output(deployment, settings.output, folder)
                self.loop.on_recorded = self._output.keep
            self._share_weights()
            undo.pop_all()

    @property
    def env_steps(self) -> int:
        """The env steps sampled so far."""
        return self.loop.counts[STEPS]

    @property
    def has_learned_offline(self) -> bool:
        """Whether it is an offline run that has made its `input_updates`."""
        settings = self.settings
        return settings.is_offline and self.loop.counts[UPDATES] >= settings.updates_on_input

    @property
    def uses_state(self) -> bool:
        """Whether any loss reads the env's global state."""
        return self.learners.first(methodcaller("uses_state"))

    def announce_learning(self) -> None:
        """Says, once, what a loss uses in place of a missing state. A trainer that only plays need not."""
        if not self._has_announced and self.team.state == NOTHING and self.uses_state:
            name = self.deployment.recipe.name.upper()
            logger.warning("The env has no state(), so %s uses the joined observations.", name)
        self._has_announced = True

    def placement(self) -> Placement:
        """Each process's role, node, GPU share and devices, as it reports them itself."""
        return self.deployment.report()

    def train(self) -> Any:
        """Runs one iteration, records it if there is a recorder, and returns its results."""
        self.record(result := self.step())
        return result

    def step(self) -> Any:
        """Runs rounds until they fill an iteration, and then any evaluation that is due."""
        settings, loop, progress = self.settings, self.loop, self.checkpointer.progress
        loop.begin_iteration()
        start, enough_steps = time.monotonic(), self.env_steps + settings.min_sample_timesteps_per_iteration
        is_sampling = not (self._input and self._input.is_due)  # or else one round is an iteration
        self.hooks.training_step()
        while is_sampling and (
            self.env_steps < enough_steps
            or time.monotonic() - start < (settings.min_time_s_per_iteration or 0)
        ):
            self.hooks.training_step()
        result: dict[str, Any] = {"env_runners": loop.summary(), "learners": loop.statistics}
        if (
            settings.evaluation_interval
            and (progress["training_iteration"] + 1) % settings.evaluation_interval == 0
        ):
            result["evaluation"] = self.hooks.evaluate()
        progress["training_iteration"] += 1
        progress["time_total_s"] += time.monotonic() - start
        if settings.curriculum:
            result["curriculum_stage"] = loop.stage
        if UPDATES in loop.counts:
            result[UPDATES] = loop.counts[UPDATES]
        if loop.opponents:
            result |= loop.opponents.summary()
        if settings.simulated_gpus:
            result["simulated_gpus"] = settings.simulated_gpus
        counts = {STEPS: self.env_steps, "events": dict(self.event_log.counts)}
        return result | progress | counts | {"time_split": loop.split.seconds()}

    def training_step(self) -> None:
        """Runs one round of sampling and learning."""
        self.announce_learning()
        self.vision.check_opponents()
        if self.loop.advance_stage():
            self._share_weights()
        if self._input:
            self._input.prepare()
        if self._input and self._input.is_due:
            self._input.run_round()
        else:
            self.loop.run_round()
        self._share_weights()
        self.deployment.write_report()

    def evaluate(self) -> Any:
        """Runs one evaluation, and returns its statistics under `env_runners`."""
        self.choose_acting()
        return {"env_runners": self.evaluator.evaluate()[0]}

    def choose_acting(self, is_last: bool = False, episodes: int = 0) -> None:
        """Chooses between greedy play and sampling, on `episodes` or else if that is due.

        With `is_last`, training is over, so its envs may be used.
        """
        if self.evaluator.choose_acting(is_last, episodes):
            self._share_weights()

    def start_recording(self, folder: RunFolder, rules: CheckpointSettings, seconds: float) -> Recorder:
        """From now on writes metrics and checkpoints to a run folder. Earlier launches took `seconds`."""
        self.recorder = Recorder(folder, self.checkpointer, self.event_log, rules, seconds)
        return self.recorder

    def record(self, result: Any) -> None:
        """Gives an iteration's results to any recorder, and answers `marl push` requests in its folder."""
        if self.recorder:
            self.recorder.record(result)
            serve_pushes(self.recorder.folder.path, self.vision.push)

    def get_state(self) -> State:
        """All that training needs in order to continue."""
        return self.checkpointer.get_state()

    def set_state(self, state: State) -> None:
        """Continues from what `get_state` returned."""
        self.checkpointer.set_state(state)
        self._share_weights()

    def set_weights(self, weights: Weights) -> None:
        """Gives the learners and the runners these weights, by group."""
        self.learners.set_state({"rl_module": weights})
        self._share_weights()

    def save_to_path(self, path: str | Path | None = None) -> str:
        """Writes a checkpoint, and returns its folder."""
        folder = Path(path or tempfile.mkdtemp(prefix="marl-checkpoint-")).resolve()
        with self.checkpointer.snapshot({}) as snapshot:
            snapshot.write(folder)
        try:
            self.choose_acting()
        except Exception as error:  # the checkpoint is complete, and `marl eval` can choose for it
            logger.warning(f"Greedy play and sampling could not be compared. {cause_of(error)}")
        keep_acting(folder, self.evaluator.choice.saved)
        return str(folder)

    def restore_from_path(self, path: Saved) -> None:
        """Continues training from a checkpoint."""
        self.checkpointer.restore(path)
        self._share_weights()

    load_checkpoint = restore_from_path  # the name of the hook, under which RLlib also calls callbacks

    def restore_policy(self, path: Saved) -> None:
        """Loads only a checkpoint's acting weights."""
        self.checkpointer.restore_policy(path)
        self._share_weights()

    def start_from(self, path: Saved) -> None:
        """Loads a checkpoint's acting weights, and its critic or mixer if algorithm and team match."""
        self.checkpointer.start_from(path)
        self._share_weights()

    def stop(self) -> None:
        """Saves a last checkpoint if the recorder still needs one, and ends every process."""
        recorder, self.recorder = self.recorder, None
        output, self._output = self._output, None
        with ExitStack() as steps:  # each runs, whatever fails before it
            steps.callback(self.deployment.stop)
            if output:
                steps.callback(output.close)
            if recorder:
                recorder.close()

    def _share_weights(self) -> None:
        loop = self.loop
        with loop.split.timing("transfer"):
            weights = self.learners.acting_weights()
            state: PolicyState = {
                "rl_module": weights,
                "version": loop.counts[VERSION],
                STEPS: self.env_steps,
            }
            state["stage"], state["acting"] = loop.stage, self.evaluator.choice.in_evaluation
            if loop.opponents:
                state["opponents"] = loop.opponents.offer(weights, self.env_steps)
            for pool in self.deployment.pools:
                pool.share({"weights": state})

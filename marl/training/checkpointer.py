"""Taking a run's state into a checkpoint, and back out of one."""

from collections.abc import Iterator
from contextlib import contextmanager
from operator import methodcaller
from pathlib import Path

import numpy as np

from marl.learning.learner import State
from marl.learning.more_rows import with_more_rows
from marl.runs.checkpoint import Checkpoint, PolicyKind, RunProgress, Snapshot, plain, stored_settings
from marl.runs.perception import remember
from marl.sampling.evaluation import ActingChoice
from marl.sampling.opponents import Weights, learning_groups
from marl.training.deployment import Deployment
from marl.training.loop import STEPS, Loop
from marl.training.vision_weights import VisionWeights

Saved = str | Path | Checkpoint


class Checkpointer:
    """Saves and loads the state of the learners and the loop. The trainer then updates the runners."""

    def __init__(
        self, deployment: Deployment, loop: Loop, vision: VisionWeights, choice: ActingChoice
    ) -> None:
        self._deployment, self._loop, self._vision, self._choice = deployment, loop, vision, choice
        self._recipe, self._learners = deployment.recipe, deployment.learners
        self.settings = deployment.settings
        self._groups = [group.name for group in learning_groups(deployment.team, self.settings)]
        self.progress = {"training_iteration": 0, "time_total_s": 0.0}  # the trainer counts these

    @property
    def env_steps(self) -> int:
        """The env steps sampled so far."""
        return self._loop.counts[STEPS]

    @property
    def position(self) -> int:
        """The number in the name of a checkpoint of this moment."""
        return self._loop.position

    def get_state(self) -> State:
        """All that training needs in order to continue."""
        return self._state_with(self._learners.first(methodcaller("get_state")))

    def set_state(self, state: State) -> None:
        """Continues from what `get_state` returned."""
        self._learners.set_state(state["learner_group"]["learner"])
        self._loop.set_state(state)
        if progress := state.get("progress"):
            self.progress = {key: progress[key] for key in self.progress}

    def fixed_weights(self) -> Weights:
        """The weights of each saved policy that plays a fixed group."""
        return {name: each.weights for name, each in self._deployment.spec.policies.items()}

    @contextmanager
    def snapshot(self, progress: RunProgress) -> Iterator[Snapshot]:
        """A checkpoint of this moment. Training may continue while it is written."""
        pins = self._deployment.pins.to_json()
        manifest = {
            "algorithm": self._recipe.name,
            "actor": self._recipe.parts.actor.stored_name(),
            "acting": self._choice.saved,
            "script_parts": list(self._recipe.script_parts),
            "team": self._deployment.team.to_json(),
            "network": plain(self.settings.architecture()),
            "fixed": {
                name: {"actor": each.kind, "network": each.network, "acting": each.acting}
                for name, each in self._deployment.spec.policies.items()
            },
            "settings": stored_settings(self.settings),
            "run": progress,
            "vision_models": pins,
        }
        if perception := self.settings.perception:
            remember(perception, pins, self._deployment.folders.all)
        policy = self._learners.acting_weights() | self.fixed_weights()
        with self._learners.snapshot() as learner:
            parts = {"policy": policy, "training": self._state_with(learner)}
            if pushed := self._vision.pushed:
                parts["perception"] = {name: np.frombuffer(each, np.uint8) for name, each in pushed.items()}
            yield Snapshot(manifest, parts)

    def restore(self, path: Saved) -> None:
        """Loads a checkpoint's whole training state."""
        saved = self._open(path, "training")
        state = saved.read("training")
        if self._vision.restore(saved, "training"):  # its samples came through other vision weights
            state.pop("unlearned", None)
            state["learner_group"]["learner"].pop("replay", None)
        self._choice.take(saved.manifest.get("acting"), saved.env_steps)
        self.set_state(state)

    def restore_policy(self, path: Saved) -> None:
        """Loads only a checkpoint's acting weights."""
        saved = self._open(path)
        weights = saved.read("policy")
        self._choice.take(saved.manifest.get("acting"), 1)  # any training makes this choice stale
        if self._deployment.spec.in_evaluation:  # so that exploration is as it was at that point
            self._loop.counts[STEPS] = saved.env_steps
        self._vision.restore(saved, "policy")
        self._learners.set_state({"rl_module": {name: weights[name] for name in self._groups}})

    def start_from(self, path: Saved) -> None:
        """Loads a checkpoint's acting weights, and its critic or mixer if algorithm and team match."""
        self.restore_policy(saved := self._open(path))
        manifest, mixer = saved.manifest, stored_settings(self.settings).get("mixer")
        same_networks = not saved.network_differences(self.settings.architecture())
        same_learning = (
            manifest["algorithm"] == self._recipe.name and manifest["settings"].get("mixer") == mixer
        )
        if (
            saved.team == self._deployment.team
            and same_networks
            and same_learning
            and "training" in manifest["parts"]
        ):
            learner = saved.read("training")["learner_group"]["learner"]
            self._learners.set_state({"rl_module": learner["rl_module"]})

    def _state_with(self, learner: State) -> State:
        state = self._loop.get_state()
        state["progress"] |= self.progress
        return state | {"learner_group": {"learner": learner}}

    def _open(self, path: Saved, *needed: str) -> Checkpoint:
        """The checkpoint, fitted to any higher `max_observed_rows`. Raises ConfigError if it does not fit."""
        parts, team = self._recipe.parts, self._deployment.team
        saved = path if isinstance(path, Checkpoint) else Checkpoint(path, *needed)
        saved = with_more_rows(saved, parts, self.settings, team)
        kind = PolicyKind(actor=parts.actor.stored_name(), network=self.settings.architecture())
        saved.check_fits(self._recipe.name, kind, team, self._groups, whole=bool(needed))
        return saved

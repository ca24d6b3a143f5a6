"""Changing a run's vision weights: by a push, or by loading a checkpoint that holds pushed ones."""

from operator import methodcaller
from pathlib import Path

from marl.errors import WeightsError
from marl.perception import loading
from marl.runs.checkpoint import Checkpoint, stored_settings
from marl.runs.perception import check_reading, is_perception
from marl.sampling.opponents import their_checkpoints
from marl.training.deployment import Deployment
from marl.training.loop import Loop
from marl.training.vision_pins import Purpose


class VisionWeights:
    """Sends pushed weights to every runner, and checks the envs' models against those of checkpoints."""

    def __init__(self, deployment: Deployment, loop: Loop) -> None:
        self._deployment, self._loop, self._pins = deployment, loop, deployment.pins
        self._pins.drop_replay = self._drop_replay
        self._unchecked_opponents = their_checkpoints(deployment.settings)
        self.pushed: dict[str, bytes] = {}  # the content of weights files, by model

    def push(self, path: str | Path, model: str | None = None, keep_replay: bool = False) -> str:
        """Gives a vision model the weights in a file, and returns the model's name."""
        try:
            weights = Path(path).expanduser().read_bytes()
        except OSError as error:
            raise WeightsError(f"Cannot read {path}: {error.strerror}.") from None
        if self._deployment.sources:
            raise WeightsError(
                "A run with `input` takes no pushed weights: its steps came through the old ones."
            )
        run = self._deployment.spec.log_dir
        name = self._deployment.runners.each(lambda _: loading.model_for(run, weights, model))[0]
        if is_perception(name) and self._deployment.settings.fine_tunes:
            raise WeightsError(f"{name} is being fine-tuned, so it takes no pushed weights. Start a new run.")
        before = self._pins.digests(name)
        self._share({name: weights})
        message, after = f"{name} has new weights, from {Path(path).name}.", self._pins.digests(name)
        if keep_replay:
            message += " Any replay keeps what the old ones saw."
        elif after != before and self._drop_replay():
            self._loop.set_state(self._loop.get_state() | {"unlearned": None})  # also starts new episodes
            message += " The replay now fills again."
        self._deployment.event_log.note("perception_pushed", message, old=before, new=after)
        return name

    def restore(self, saved: Checkpoint, purpose: Purpose) -> bool:
        """Takes a checkpoint's pushed weights, and requires its models. True if its replay is stale."""
        self._pins.forget_checkpoint()
        self._share(saved.pushed())
        self.check_opponents()
        return self._require(saved, purpose)

    def check_opponents(self) -> None:
        """Requires the models of saved opponents. Not done at set-up: a checkpoint may yet push weights."""
        while self._unchecked_opponents:
            self._require(self._unchecked_opponents[-1], "opponent")
            self._unchecked_opponents.pop()

    def _require(self, saved: Checkpoint, purpose: Purpose) -> bool:
        settings = self._deployment.settings
        check_reading(saved, settings.perception, purpose == "training", purpose == "opponent")
        return self._pins.hold_to(saved, stored_settings(settings), purpose)

    def _share(self, weights: dict[str, bytes]) -> None:
        self.pushed |= weights
        self._pins.push(weights)
        for pool in self._deployment.pools:
            if weights:
                pool.share({"perception": dict(self.pushed)})
            if not pool.is_stranded():
                pool.each(methodcaller("models"))  # every reply updates the pins

    def _drop_replay(self) -> bool:
        return any(self._deployment.learners.each(methodcaller("drop_replay")))

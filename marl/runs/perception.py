"""A run's `perception` model: building it from the settings, and finding it again for a saved policy."""

import hashlib
import json
import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from marl.devices.context import Context, entered
from marl.envs.registry import find_callable
from marl.errors import ConfigError, WeightsError
from marl.files import Json, replace_file
from marl.perception.backbone.extractor import NAME, FeatureExtractor
from marl.perception.backbone.settings import HUB, Perception, as_mapping
from marl.perception.engine import SpeedUps
from marl.perception.factories import Factory
from marl.perception.formats import archive_names
from marl.perception.model import LocalModel
from marl.runs.checkpoint import Checkpoint
from marl.schema import secret_store

TUNED = "perception.tuned."  # begins the names of fine-tuned parameters among a group's weights
NAME_AGAIN = "in marl.load_policy(path, perception=...) or with `marl export --perception`"


def extractor_factory(settings: Perception, resized: list[int] | None) -> Factory:
    """What builds the FeatureExtractor of these settings. `resized` is the run's `resize_images`."""
    build = find_callable(settings.model, "perception") if settings.kind == "code" else None
    return partial(FeatureExtractor, settings.with_absolute_paths().to_json(), build, resized)


def own_copy(settings: Perception, resized: list[int] | None) -> LocalModel:
    """A copy of the model on the CPU, which nothing else in this process shares."""
    weights = settings.with_absolute_paths().weights
    with entered(Context()):
        factory = extractor_factory(settings, resized)
        return LocalModel(factory, Path(weights) if weights else None, False, "cpu", SpeedUps())


def tuned_parameters(weights: Mapping[str, Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """The fine-tuned parameters among the groups' weights, by their names in the model."""
    found = ((name, array) for own in weights.values() for name, array in own.items())
    return {
        name.removeprefix(TUNED).replace("/", "."): array for name, array in found if name.startswith(TUNED)
    }


def is_perception(name: str) -> bool:
    """Whether a loaded model of this name is that of `perception`."""
    return name.endswith(f"({NAME})")


def saved_settings(saved: Checkpoint) -> Perception | None:
    """The `perception` that a checkpoint was trained with."""
    values = saved.manifest["settings"].get("perception")
    return Perception.check(values, "perception.") if values else None


def check_reading(
    saved: Checkpoint, settings: Perception | None, is_resuming: bool, is_opponent: bool
) -> None:
    """Refuses a checkpoint whose features would mean something else here. Pins compare the weights."""
    if not (settings and (then := saved_settings(saved))):
        return  # if only one has a model, their spaces differ
    before, now = then.reading(), settings.reading()
    if is_resuming or then.fine_tune:  # a frozen model's policy may go on to fine-tune it
        before["fine_tune"], now["fine_tune"] = then.fine_tune, settings.fine_tune
    if is_opponent and then.fine_tune:
        raise ConfigError(f"{saved.folder} has fine-tuned its `perception`, so it cannot play a fixed group.")
    if keys := sorted(key for key in now if before[key] != now[key]):
        saved_text, now_text = (", ".join(f"{key}={each[key]}" for key in keys) for each in (before, now))
        cure = "\nTo begin fine-tuning, start a new run with `start_from`." * (
            keys == ["fine_tune"] and is_resuming and not then.fine_tune
        )
        raise ConfigError(
            f"{saved.folder} was saved with another `perception`.\n"
            f"  Saved: {saved_text}\n  Now:   {now_text}{cure}"
        )


def remember(settings: Perception, vision_models: Json, folders: Sequence[str]) -> None:
    """Notes in the user's own state folder that they have trained with this model, and where it is.

    A checkpoint may come from anyone, so the code that it names is run only if it is noted here.
    """
    if not (pin := _pin_in(vision_models)):  # every runner was lost during a push
        return
    whole = settings.with_absolute_paths()
    text = json.dumps({"model": whole.model, "weights": whole.weights, "folders": list(folders)})
    with suppress(OSError):  # then the user must name it again
        note = _note_of(settings, pin)
        if not (note.is_file() and note.read_text() == text):
            note.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            note.parent.mkdir(exist_ok=True)
            replace_file(note, text)


def saved_model(saved: Checkpoint, given: object = None) -> LocalModel | None:
    """The model that a saved policy sees through, with any pushed or fine-tuned weights.

    `given` names the model again, or is a mapping with its `model` and `weights`.
    """
    if not (settings := saved_settings(saved)):
        if given:
            raise ConfigError(f"{saved.folder} was trained without `perception`, so do not name a model.")
        return None
    if not (pin := _pin_in(saved.manifest["vision_models"])):
        raise ConfigError(f"{saved.folder} does not record its vision model. Use another checkpoint.")
    try:
        model = own_copy(_located(settings, pin, given), saved.manifest["settings"]["resize_images"])
    except WeightsError as error:
        raise ConfigError(f"{error} If the policy's vision model has moved, name it {NAME_AGAIN}.") from None
    if pushed := saved.pushed().get(pin["name"]):
        model.offer(pushed, take=True)
    if model.identity.sha256 != pin["sha256"]:
        raise ConfigError(
            f"{saved.folder} was trained through other vision weights than those of "
            f"{model.identity.source or settings.model}. Put the old ones back, or name them {NAME_AGAIN}."
        )
    model.set_parameters(tuned_parameters(saved.read("policy")))
    return model


def _located(settings: Perception, pin: Json, given: object) -> Perception:
    """The settings, with the model where the caller or the user's note says, or else where the run had it."""
    places, folders = {}, []
    with suppress(OSError, ValueError, KeyError):
        places = json.loads(_note_of(settings, pin).read_text())
        folders = places.pop("folders")
    named = as_mapping(given) if given else {}
    if not (isinstance(named, Mapping) and named.keys() <= {"model", "weights"}):
        raise ConfigError("`perception` here is the model, or a mapping with only `model` and `weights`.")
    is_trusted = "model" in named or bool(places)
    if not places and (settings.weights or settings.kind == "file") and os.path.exists(pin["source"]):
        places = {"weights" if settings.weights else "model": pin["source"]}
    if settings.kind == "hub" and pin["revision"]:
        places["model"] = f"{HUB}{settings.model.removeprefix(HUB).partition('@')[0]}@{pin['revision']}"
    found = Perception.check(settings.to_json() | places | dict(named), "perception.")
    is_archive = found.kind == "file" and archive_names(Path(found.model).expanduser())
    if (found.kind == "code" or is_archive) and not is_trusted:
        raise ConfigError(
            f"This policy sees through {settings.model}, which is a program that you have not trained with "
            f"here, and a checkpoint never runs code. If you trust it, name it again {NAME_AGAIN}."
        )
    if found.kind == "code":
        sys.path += [folder for folder in folders if folder not in sys.path]
    return found


def _pin_in(vision_models: Json) -> Json | None:
    return next((pin for pin in vision_models["pins"] if is_perception(pin["name"])), None)


def _note_of(settings: Perception, pin: Json) -> Path:
    name = hashlib.sha256(f"{settings.model} {pin['sha256']}".encode()).hexdigest()
    return secret_store.file().with_name("models") / f"{name}.json"

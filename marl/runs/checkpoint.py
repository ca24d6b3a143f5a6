"""The checkpoint format: JSON and safetensors, so that opening one runs no code. See docs/formats.md."""

import json
import logging
import math
import os
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NotRequired, TypedDict, cast

import numpy as np
import safetensors
import safetensors.numpy

import marl.configs
from marl.config.architecture import Architecture
from marl.config.migrations import upgrade_manifest
from marl.config.own_code import named_code
from marl.config.settings import Settings
from marl.envs.specs.groups import Group, Team, module_id
from marl.envs.specs.spaces import resized
from marl.errors import ConfigError
from marl.files import Json, checkpoint_path, flush, replace_file
from marl.runs.results import Acting
from marl.runs.tensor_file import Streamed, write_tensors
from marl.schema.secret_store import hidden, revealed
from marl.schema.secrets import MASK, replaced
from marl.schema.section import Values
from marl.version import __version__

logger = logging.getLogger("marl")
FORMAT = 8
MANIFEST = "checkpoint.json"
SHIPPED = Path(marl.configs.__file__).parent / "policies"  # by preset
# The keys of a network on which no actor depends.
LEARNER_ONLY = ("mixing_embed_dim", "other_mixer", "normalize_values", "critic_encoder")
# The settings in which loaded weights keep the value that they were trained with.
KEPT_BY_WEIGHTS = ("layer_norm", "image_layer_norm", "robust_normalization", "mixer_skip", "min_critic_width")
UNSAVED = "__unsaved__"  # stands in for a value that JSON cannot hold


class RunProgress(TypedDict, total=False):
    """How far a run had come at a checkpoint. It is empty for one saved outside a run folder."""

    env_steps: int
    seconds: float
    score: float | None  # higher is better
    score_by: str
    task: Values  # the settings that the score depends on


class PolicyKind(TypedDict):
    """What is needed to rebuild a saved policy."""

    actor: str
    network: Architecture
    acting: NotRequired[Acting | None]  # greedy until it is chosen


class Manifest(PolicyKind):
    """`checkpoint.json`."""

    algorithm: str
    script_parts: list[str]  # names of the run's code that a checkpoint cannot hold
    format: int
    marl: str
    team: Json
    fixed: dict[str, PolicyKind]
    settings: Values
    run: RunProgress
    parts: dict[str, Json]
    crc32: dict[str, int]
    lacks_replay: NotRequired[bool]  # the disk had no room for it
    vision_models: NotRequired[Json]  # identifies the weights of each vision model that the envs used


def write(folder: Path, manifest: Mapping[str, object], **parts: Mapping[str, object]) -> None:
    """Saves a checkpoint. Each part's arrays go to `<part>.safetensors`, and its nesting to the manifest."""
    folder.mkdir(parents=True, exist_ok=True)
    skeletons, checksums = {}, {}
    manifest = {key: each if key == "team" else hidden(each) for key, each in manifest.items()}
    names = [*(f"{name}.safetensors" for name in parts), MANIFEST]
    try:
        for name, part in parts.items():
            arrays: dict[str, np.ndarray | Streamed] = {}
            skeletons[name] = _split(part, "", arrays)
            checksums[name] = write_tensors(folder / f"{name}.safetensors.part", arrays)
        document = {"format": FORMAT, "marl": __version__, **manifest, "parts": skeletons, "crc32": checksums}
        (folder / f"{MANIFEST}.part").write_text(json.dumps(document, indent=1))
        for name in names:
            flush(folder / f"{name}.part")
        # Only once all is written, so that a full disk leaves an earlier checkpoint here whole.
        for name in names:
            os.replace(folder / f"{name}.part", folder / name)
        flush(folder)
    finally:
        for name in names:
            (folder / f"{name}.part").unlink(missing_ok=True)


def acting_of(manifest: Mapping[str, Any]) -> Acting:
    """How a saved policy acts. It samples until that is chosen. Those of earlier releases are greedy."""
    return manifest.get("acting", "greedy") or "sampling"


def keep_acting(folder: Path, acting: Acting | None) -> None:
    """Records in a saved checkpoint whether its policy is greedy or samples."""
    document = json.loads((folder / MANIFEST).read_bytes())
    if document.get("acting") != acting:
        replace_file(folder / MANIFEST, json.dumps(document | {"acting": acting}, indent=1))


@dataclass(frozen=True)
class Snapshot:
    """A checkpoint that is yet to be written. If it has replay, which is streamed, that works only once."""

    manifest: Mapping[str, object]
    parts: Mapping[str, Json]

    @property
    def size(self) -> int:
        """The bytes of its arrays."""
        arrays: dict[str, np.ndarray | Streamed] = {}
        _split(self.parts, "", arrays)
        return sum(math.prod(each.shape) * each.dtype.itemsize for each in arrays.values())

    def write(self, folder: Path) -> None:
        """Saves the checkpoint in `folder`."""
        write(folder, self.manifest, **self.parts)

    def without_replay(self) -> "Snapshot | None":
        """A copy without the replay, or None if it has no replay."""
        training = self.parts["training"]
        learner = dict(training["learner_group"]["learner"])
        if not learner.pop("replay", None):
            return None
        parts = {**self.parts, "training": training | {"learner_group": {"learner": learner}}}
        return Snapshot({**self.manifest, "lacks_replay": True}, parts)


class Damaged(ConfigError):
    """A checkpoint's file is missing or corrupt."""


@dataclass(frozen=True)
class SavedActor:
    """One group's acting weights, and what is needed to rebuild its network."""

    group: Group
    kind: str
    network: Architecture
    weights: dict[str, np.ndarray]
    acting: Acting = "greedy"


class Checkpoint:
    """A checkpoint that is open for reading."""

    manifest: Manifest

    def __init__(self, path: Any, *needed: str) -> None:
        """`path` is a checkpoint, a run folder or a Tune trial's folder, Tune's Checkpoint, or a preset.

        Of several, this opens the latest whose policy and `needed` parts are intact. `damaged` lists the
        later ones that were not.
        """
        self.damaged: dict[Path, str] = {}
        for self.folder in _locate(checkpoint_path(path)):
            try:
                self._open({"policy", "perception", *needed})
                break
            except Damaged as error:
                self.damaged[self.folder] = str(error)
        else:
            raise Damaged(" ".join(self.damaged.values()))
        if self.damaged:
            logger.warning(self.fallback_message())

    def fallback_message(self) -> str:
        """Which later checkpoints are damaged, and which is used in their place."""
        return f"{' '.join(self.damaged.values())} Falling back to {self.folder.name}."

    def read(self, part: str) -> Json:
        """One part, as the nested dict that was written."""
        file = self.folder / f"{part}.safetensors"
        try:
            return _join(self.manifest["parts"][part], safetensors.numpy.load_file(file))
        except (OSError, KeyError, safetensors.SafetensorError) as error:
            raise Damaged(f"{file} is missing or damaged: {error}.") from error

    def pushed(self) -> dict[str, bytes]:
        """The content of each weights file that was pushed to a vision model, by the model's name."""
        files = self.read("perception") if "perception" in self.manifest["parts"] else {}
        return {name: content.tobytes() for name, content in files.items()}

    def _open(self, needed: set[str]) -> None:
        file = self.folder / MANIFEST
        try:
            stored = revealed(json.loads(file.read_bytes()), needed=False)
            if stored["format"] > FORMAT:
                raise ConfigError(
                    f"{self.folder} has format {stored['format']}, from a newer marl; this one reads "
                    f"up to {FORMAT}. Upgrade marl."
                )
            run = self.folder.resolve().parent.parent  # if it is still in its run's folder
            self.manifest = cast(Manifest, upgrade_manifest(stored, run))
            self.team = Team.from_json(self.manifest["team"])
            for part in sorted(needed & self.manifest["parts"].keys()):
                expected, file = self.manifest["crc32"][part], self.folder / f"{part}.safetensors"
                if _checksum(file) != expected:
                    raise Damaged(f"{file} is damaged: its checksum is wrong.")
        except OSError as error:
            raise Damaged(f"{file} is missing or damaged: {error.strerror}.") from error
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
            raise Damaged(f"{self.folder / MANIFEST} is damaged: {error!r}.") from error

    def actors(self) -> dict[str, SavedActor]:
        """The actors by group: those that learned, and the saved policies that played fixed groups."""
        actors = {}
        for name, weights in self.read("policy").items():
            kind = self.manifest["fixed"].get(name, self.manifest)
            network = revealed({"model_config": kind["network"]})["model_config"]
            acting = acting_of(kind)
            actors[name] = SavedActor(self.team.group(name), kind["actor"], network, weights, acting)
        return actors

    @property
    def env_steps(self) -> int:
        """The env steps that it was trained for."""
        progress = self.manifest["parts"].get("training", {}).get("progress", {})
        return progress.get("num_env_steps_sampled_lifetime") or self.manifest["run"].get("env_steps", 0)

    @property
    def input_updates(self) -> int:
        """The updates that it has had on `input` alone."""
        return self.manifest["parts"].get("training", {}).get("progress", {}).get("input_updates", 0)

    def trained_groups(self) -> list[str]:
        """The groups that learned."""
        return [name for name in self.manifest["parts"]["policy"] if name not in self.manifest["fixed"]]

    def with_own_opponents(self, values: Values) -> Values:
        """Settings whose fixed opponents load from this checkpoint, since their own runs may be gone."""
        fixed = {
            name: {"policy": str(self.folder)} if module_id(name) in self.manifest["fixed"] else player
            for name, player in values["fixed_groups"].items()
        }
        return {**values, "fixed_groups": fixed}

    def network_differences(self, architecture: Architecture) -> list[str]:
        """The keys in which `architecture` differs from the saved network."""
        saved, network = replaced([self.manifest["network"], plain(architecture)], lambda *_: MASK)
        if network["encoder"] and saved["encoder"]:  # code may move; its weights must still fit
            del network["encoder"]
        for key in KEPT_BY_WEIGHTS:
            network.pop(key, None)
        if not network["fcnet_activation"] and saved["fcnet_activation"] == _usual_activation(self.manifest):
            del network["fcnet_activation"]
        return [key for key in network if saved.get(key) != network[key]]

    def check_fits(
        self, algorithm: str, kind: PolicyKind, team: Team, learning: list[str], whole: bool
    ) -> None:
        """Refuses another algorithm, team or network. Unless `whole`, only the actors must fit."""
        saved, network, trained = self.manifest, kind["network"], self.trained_groups()
        differing = [key for key in self.network_differences(network) if whole or key not in LEARNER_ONLY]
        networks = [{key: plain(each).get(key) for key in differing} for each in (saved["network"], network)]
        any_size = bool(network["attention_dim"] and network["share_weights"])
        fits = (
            self.team == team
            if whole
            else _actor_spaces(self.team, any_size) == _actor_spaces(team, any_size)
        )
        actors = f"{saved['actor']}, of {saved['algorithm']}", f"{kind['actor']}, of {algorithm}"
        for what, then, now, same in [
            ("algorithm", saved["algorithm"], algorithm, saved["algorithm"] == algorithm or not whole),
            ("algorithm, whose kind of actor differs", *actors, saved["actor"] == kind["actor"]),
            ("team", self.team.describe(), team.describe(), fits),
            ("network", *networks, not differing),
            ("set of groups that learn", trained, learning, set(learning) <= set(trained)),
        ]:
            if not same:
                raise ConfigError(
                    f"{self.folder} was saved with another {what}.\n  Saved: {then}\n  Now:   {now}"
                )


def _usual_activation(manifest: Manifest) -> str:
    """The activation of a checkpoint that names none."""
    return "silu" if manifest["network"].get("layer_norm") else "relu"


def _actor_spaces(team: Team, any_size: bool) -> dict[str, object]:
    """The spaces that must match for saved actors to fit a team."""
    if not any_size:
        return {group.name: (group.slots, group.agents) for group in team.groups}
    return {
        group.name: (resized(group.agents[0].observation), group.agents[0].actions) for group in team.groups
    }


def stored_settings(settings: Settings) -> Values:
    """The settings as a checkpoint's manifest holds them."""
    return plain(named_code(settings.to_json()))


def plain(value: object) -> Any:
    """Settings converted to JSON's types. Any other value becomes an `UNSAVED` marker."""
    if isinstance(value, Mapping):
        return {key if isinstance(key, int) else str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "__qualname__"):
        return {UNSAVED: f"{value.__module__}:{value.__qualname__}"}
    return value if isinstance(value, str | int | float | None) else {UNSAVED: repr(value)}


def _locate(path: Path) -> list[Path]:
    """The checkpoints at or under `path`, the latest first."""
    folder = path if path.exists() else SHIPPED / path
    if (folder / MANIFEST).is_file():
        return [folder]
    found = list(path.glob("checkpoints/step_*/"))
    found += [each.parent for each in path.glob(f"checkpoint*/{MANIFEST}")]
    if not found and (path / "pretrain").is_dir():
        raise ConfigError(f"{path} is not past its first stage. Give {path / 'pretrain'}.")
    if not found:
        shipped = ", ".join(sorted(each.name for each in SHIPPED.glob("*")))
        problem = "holds no marl checkpoint" if path.exists() else "does not exist"
        cure = f"Give a run folder, a checkpoint's folder, or a preset with a policy: {shipped}."
        raise ConfigError(f"{path} {problem}. {cure}")
    return sorted(found, reverse=True)


def _checksum(file: Path) -> int:
    checksum = 0
    with file.open("rb") as stream:
        while block := stream.read(1 << 22):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _split(value: object, path: str, arrays: dict[str, np.ndarray | Streamed]) -> object:
    if isinstance(value, np.ndarray | Streamed):
        arrays[path] = value
        return {"__array__": path}
    if isinstance(value, Mapping):
        return {key: _split(item, f"{path}/{key}".lstrip("/"), arrays) for key, item in value.items()}
    return value


def _join(skeleton: object, arrays: Mapping[str, np.ndarray]) -> Any:
    if not isinstance(skeleton, dict):
        return skeleton
    if "__array__" in skeleton:
        return arrays[skeleton["__array__"]]
    return {key: _join(item, arrays) for key, item in skeleton.items()}

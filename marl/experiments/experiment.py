"""An experiment: a preset or a file, with overrides, checked before anything starts."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import marl.algorithms
import marl.configs
from marl.algorithms.settings import SETTINGS
from marl.envs.registry import check_name
from marl.errors import ConfigError, nearest
from marl.experiments import yaml_files
from marl.rllib.settings import Settings, canonical
from marl.schema import values as kinds
from marl.schema.section import Section, setting

if TYPE_CHECKING:
    from marl.rllib.config import TeamConfig

PRESETS = Path(marl.configs.__file__).parent
REPLACED_WHOLE = ("groups", "fixed_groups")


class Stop(Section):
    env_steps: kinds.PositiveCount | None = setting(
        None, "Ends the run after the iteration that reaches this."
    )
    seconds: kinds.PositiveAmount | None = setting(None, "Likewise, for the time spent training.")

    def reached(self, env_steps: int, seconds: float) -> bool:
        return env_steps >= (self.env_steps or math.inf) or seconds >= (self.seconds or math.inf)


class RunSettings(Section):
    """The keys that govern a run, not its algorithm."""

    stop: Stop = setting({}, "", validate_default=True)
    checkpoint_every_s: kinds.PositiveAmount = setting(300, "The time between checkpoints.")
    keep_checkpoints: kinds.PositiveCount = setting(3, "How many of the latest are kept, besides the best.")
    final_evaluation_episodes: kinds.Count = setting(
        0, "Unseen episodes that end a run, beside the env's baselines."
    )
    start_from: str | None = setting(
        None, "A run, a checkpoint or a preset's policy, whose weights it begins with."
    )
    pretrain: dict[str, Any] | None = setting(
        None, "Settings that differ in a [first stage](runs.md#pre-training), with its own `stop`."
    )
    import_folders: list[str] = setting(
        [], "Where modules are found. The file's own folder and the working folder are added."
    )


@dataclass(frozen=True)
class Experiment:
    name: str
    algorithm: str
    settings: Settings
    run: RunSettings

    def to_json(self) -> dict[str, Any]:
        return {"algorithm": self.algorithm, **self.settings.to_json(), **self.run.to_json()}

    def pretraining(self) -> "Experiment | None":
        if self.run.pretrain is None:
            return None
        changes = canonical(self.run.pretrain)
        try:
            values = _merge(self.to_json() | {"pretrain": None, "stop": {}}, changes)
            stage = check_experiment(self.name, values) if "pretrain" not in changes else None
        except ConfigError as error:
            raise ConfigError(f"In `pretrain`: {error}") from None
        if stage is None or not any(stage.run.stop.to_json().values()):
            raise ConfigError("`pretrain` needs a `stop` of its own, and no `pretrain` of its own.")
        if (stage.algorithm, stage.settings.architecture()) != (self.algorithm, self.settings.architecture()):
            raise ConfigError(
                "`pretrain` must keep the algorithm and the network, or its weights would not fit."
            )
        return stage

    def config(self) -> "TeamConfig":
        config = getattr(marl.algorithms, f"{self.algorithm.upper()}Config")()
        config._import_folders = self.run.import_folders
        return config.update_from_dict(self.settings.to_json())


def presets() -> dict[str, Path]:
    return {path.stem: path for path in sorted(PRESETS.glob("*.yaml"), key=lambda path: path.stem)}


def load_experiment(source: str, overrides: Sequence[str] = ()) -> Experiment:
    path = _find(source, Path.cwd())
    return check_experiment(path.stem, _read(path, []), overrides)


def check_experiment(name: str, values: Mapping[str, Any], overrides: Sequence[str] = ()) -> Experiment:
    values = dict(values)
    for override in overrides:
        values = _merge(values, _parse_override(override))
    algorithm = str(values.pop("algorithm", "")).lower()
    if algorithm not in SETTINGS:
        problem = f"algorithm cannot be {algorithm!r}" if algorithm else "The experiment names no `algorithm`"
        raise ConfigError(f"{problem}. Choose from {', '.join(SETTINGS)}.{nearest(algorithm, SETTINGS)}")
    run = RunSettings.check({key: values.pop(key) for key in RunSettings.fields() if key in values})
    for key in values.keys() - SETTINGS[algorithm].fields().keys():
        if owners := [other for other, kind in SETTINGS.items() if key in kind.fields()]:
            raise ConfigError(f"{key!r} is a setting of {' and '.join(owners)}, not of {algorithm}.")
        if hint := nearest(key, [*RunSettings.fields(), "extends", "algorithm"], cutoff=0.7):
            raise ConfigError(f"{key!r} is not a setting.{hint}")
    settings = SETTINGS[algorithm].check(values)
    if not (isinstance(settings.env, str) and settings.env):
        raise ConfigError(
            "The experiment needs an `env`: a registered name, module:callable or a Gymnasium id."
        )
    folders = list(dict.fromkeys([*map(os.path.abspath, run.import_folders), os.getcwd()]))
    check_name(settings.env, folders)
    experiment = Experiment(name, algorithm, settings, run.model_copy(update={"import_folders": folders}))
    experiment.pretraining()  # so that it is refused now
    return experiment


def _find(source: str, folder: Path) -> Path:
    path = folder / Path(source).expanduser()
    if path.is_file():
        return path.resolve()
    if source in presets():
        return presets()[source]
    raise ConfigError(
        f"{source!r} is neither a file in {folder} nor a preset.{nearest(source, presets())} `marl list` "
        "shows the presets."
    )


def _read(path: Path, chain: list[Path]) -> dict[str, Any]:
    if path in chain:
        raise ConfigError(f"`extends` goes round in a circle: {' -> '.join(map(str, [*chain, path]))}.")
    try:
        with path.open("rb") as file:
            values = yaml_files.parse(file.read(yaml_files.MAX_BYTES + 1), str(path))
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    if not isinstance(values, dict):
        raise ConfigError(f"{path} must hold `key: value` lines, such as `algorithm: qmix`.")
    values = canonical({str(key): value for key, value in values.items()})
    base = (
        _read(_find(str(values.pop("extends")), path.parent), [*chain, path]) if "extends" in values else {}
    )
    own = values.get("import_folders", [])
    if path.parent != PRESETS and isinstance(own, list):
        folders = [str(path.parent / str(folder)) for folder in [*own, "."]]
        values["import_folders"] = folders + base.get("import_folders", [])
    return _merge(base, values)


def _parse_override(override: str) -> dict[str, Any]:
    key, equals, text = override.partition("=")
    if not (equals and all(key.split("."))):
        raise ConfigError(f"{override!r} is not KEY=VALUE, as in env_config.cameras=4.")
    value = yaml_files.parse(text, f"The value of {key}")
    for part in reversed(key.split(".")):
        value = {part: value}
    return canonical(value)


def _merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`changes` laid over `base`. A change of algorithm drops the settings that only the old one has."""
    merged = dict(base)
    before, after = (SETTINGS.get(str(each.get("algorithm")).lower()) for each in (base, changes))
    if before and after:
        merged = {k: v for k, v in merged.items() if k in after.fields() or k not in before.fields()}
    return _overlay(merged, changes) | {key: changes[key] for key in REPLACED_WHOLE if key in changes}


def _overlay(base: Any, changes: Any) -> Any:
    if not (isinstance(base, Mapping) and isinstance(changes, Mapping)):
        return changes
    return {**base, **{key: _overlay(base.get(key), value) for key, value in changes.items()}}

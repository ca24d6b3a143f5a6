"""An experiment: a preset or a file, with overrides, checked before anything starts."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import marl.algorithms
import marl.configs
from marl.algorithms.settings import SETTINGS
from marl.envs.registry import check_name
from marl.errors import ConfigError, Refused, nearest
from marl.experiments.run_settings import RunSettings
from marl.rllib.settings import ALIASES, Settings, canonical
from marl.schema import documents
from marl.schema.yaml_text import MAX_DEPTH, Keys

if TYPE_CHECKING:
    from marl.rllib.config import TeamConfig

PRESETS = Path(marl.configs.__file__).parent
REPLACED_WHOLE = ("groups", "fixed_groups")
Override = str | Mapping[str, Any]  # KEY=VALUE, or nested values
Places = dict[Keys, str]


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
        except Refused as error:
            raise Refused(
                {f"In `pretrain`: {text}": ("pretrain", *keys) for text, keys in error.problems.items()}
            ) from None
        if stage is None or stage.run.stop.never:
            raise Refused(
                {"`pretrain` needs a `stop` of its own, and no `pretrain` of its own.": ("pretrain",)}
            )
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


def load_experiment(source: str, overrides: Sequence[Override] = ()) -> Experiment:
    path, places = _find(source, Path.cwd()), Places()
    return check_experiment(path.stem, _read(path, [], places), overrides, places)


def check_experiment(
    name: str, values: Mapping[str, Any], overrides: Sequence[Override] = (), places: Places | None = None
) -> Experiment:
    """A refusal names the place of its key, if `places` or `overrides` has it."""
    places = dict(places or {})
    for override in overrides:
        changes = _parse_override(override) if isinstance(override, str) else canonical(override)
        values = _merge(values, changes)
        places |= dict.fromkeys(documents.keys_of(changes), "On the command line" * isinstance(override, str))
    with _placed(places):
        return _check(name, dict(values))


def nested(key: str, value: Any) -> dict[str, Any]:
    for part in reversed(key.split(".")):
        value = {part: value}
    return value


@contextmanager
def _placed(places: Places) -> Iterator[None]:
    try:
        yield
    except Refused as error:
        lines = []
        for problem, keys in error.problems.items():
            place = next((places[keys[:n]] for n in range(len(keys), 0, -1) if keys[:n] in places), "")
            lines.append(f"{place}: {problem}" if place else problem)
        raise Refused(dict(zip(lines, error.problems.values(), strict=True))) from None


def _check(name: str, values: dict[str, Any]) -> Experiment:
    given, own = dict(values), [*RunSettings.fields(), "extends", "algorithm"]
    algorithm = str(values.pop("algorithm", "")).strip().lower()
    for key in (
        values.keys() - SETTINGS.get(algorithm, Settings).fields().keys() - RunSettings.fields().keys()
    ):
        owners = [other for other, kind in SETTINGS.items() if key in kind.fields()]
        if owners and algorithm in SETTINGS:
            raise Refused({f"{key!r} is a setting of {' and '.join(owners)}, not of {algorithm}.": (key,)})
        if "." in key:
            outer, inner = key.split(".", 1)
            raise Refused(
                {f"Dotted keys are for the command line. Write `{outer}: {{{inner}: ...}}`.": (key,)}
            )
        if not owners and (hint := nearest(key.lower(), own, cutoff=0.7)):
            raise Refused({f"{key!r} is not a setting.{hint}": (key,)})
    if algorithm not in SETTINGS:
        problem = (
            f"algorithm cannot be {given['algorithm']!r}"
            if algorithm
            else "The experiment names no `algorithm`"
        )
        raise Refused(
            {f"{problem}. Choose from {', '.join(SETTINGS)}.{nearest(algorithm, SETTINGS)}": ("algorithm",)}
        )
    run = RunSettings.check({key: values.pop(key) for key in RunSettings.fields() if key in values})
    settings = SETTINGS[algorithm].check(values)
    folders = list(dict.fromkeys([*map(os.path.abspath, run.import_folders), os.getcwd()]))
    try:
        if not (isinstance(settings.env, str) and settings.env):
            raise ConfigError(
                "The experiment needs an `env`: a registered name, module:callable or a Gymnasium id."
            )
        check_name(settings.env, folders)
    except ConfigError as error:
        raise Refused({str(error): ("env",)}) from None
    experiment = Experiment(name, algorithm, settings, run.model_copy(update={"import_folders": folders}))
    experiment.pretraining()  # so that it is refused now
    return experiment


def _find(source: str, folder: Path) -> Path:
    path = folder / os.path.expanduser(source)
    if os.path.isfile(path):
        return path.resolve()
    if source in presets():
        return presets()[source]
    raise ConfigError(
        f"{source!r} is neither a file in {folder} nor a preset.{nearest(source, presets())} `marl list` "
        "shows the presets."
    )


def _read(path: Path, chain: list[Path], places: Places) -> dict[str, Any]:
    """Adds the place of each key to `places`."""
    if path in chain or len(chain) > MAX_DEPTH:
        problem = "goes round in a circle" if path in chain else f"goes more than {MAX_DEPTH} deep"
        raise ConfigError(f"`extends` {problem}: {' -> '.join(map(str, [*chain, path]))}.")
    document, base = documents.read(path), {}
    here = {(ALIASES.get(first, first), *rest): place for (first, *rest), place in document.places.items()}
    with _placed(here):
        values = canonical(document.values)
    if "extends" in values:
        try:
            parent = _find(str(values.pop("extends")), path.parent)
        except ConfigError as error:
            raise ConfigError(f"{here.get(('extends',), path)}: {error}") from None
        base = _read(parent, [*chain, path], places)
    places |= here
    own = values.get("import_folders", [])
    if path.parent != PRESETS and isinstance(own, list):
        folders = [str(path.parent / str(folder)) for folder in [*own, "."]]
        values["import_folders"] = folders + list(base.get("import_folders") or [])
    return _merge(base, values)


def _parse_override(override: str) -> dict[str, Any]:
    key, equals, text = override.partition("=")
    key = key.strip()
    if not (equals and all(key.split(".")) and key.count(".") < MAX_DEPTH):
        raise ConfigError(f"{override[:200]!r} is not KEY=VALUE, as in env_config.cameras=4.")
    return canonical(nested(key, documents.read_value(text, f"On the command line, {key}")))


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

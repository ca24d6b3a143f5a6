"""Merges an experiment's layers: the files that it extends, its own file, and then overrides."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import marl.configs
from marl.config import files
from marl.config.algorithm_settings import SETTINGS
from marl.config.migrations import is_run_config, upgrade_settings
from marl.config.old_keys import counterpart, has_old_keys
from marl.config.settings import Settings
from marl.config.translation import translate
from marl.errors import ConfigError, Refused, nearest
from marl.perception.backbone.settings import as_mapping
from marl.schema.section import Keys, Values, keys_of

PRESETS = Path(marl.configs.__file__).parent
REPLACED_WHOLE = ("groups", "fixed_groups")
MAY_BE_BARE = ("devices", "env_config", "evaluation_config", "model_config", "stop")
Override = str | Values  # KEY=VALUE, or nested values
Places = dict[Keys, str]  # where each key was given


def presets() -> dict[str, Path]:
    """Each preset's file, by name."""
    return {path.stem: path for path in sorted(PRESETS.glob("*.yaml"), key=lambda path: path.stem)}


def nested(key: str, value: object) -> Values:
    """The nested dicts that give a dotted key its value."""
    first, dot, rest = key.partition(".")
    return {first: nested(rest, value) if dot else value}


def with_counterparts(places: Places) -> Places:
    """`places`, plus each Ray 1.x key's place under the name of the setting that it becomes."""
    return {tuple(counterpart(".".join(keys)).split(".")): place for keys, place in places.items()} | places


@contextmanager
def naming_places(places: Places) -> Iterator[None]:
    """Adds the file and line of each key to any `Refused` that is raised inside."""
    try:
        yield
    except Refused as error:
        lines = []
        for problem, keys in error.problems.items():
            place = next((places[keys[:n]] for n in range(len(keys), 0, -1) if keys[:n] in places), "")
            lines.append(f"{place}: {problem}" if place else problem)
        raise Refused(dict(zip(lines, error.problems.values(), strict=True))) from None


def find(source: str, folder: Path) -> Path:
    """The file that `source` names: one relative to `folder`, or else a preset's."""
    path = folder / os.path.expanduser(source)
    if os.path.isfile(path):
        return path.resolve()
    if source in presets():
        return presets()[source]
    raise ConfigError(
        f"{source!r} is neither a file in {folder} nor a preset.{nearest(source, presets())} `marl list` "
        "shows the presets."
    )


def read(path: Path, extended_by: Sequence[Path] = ()) -> list[files.Document]:
    """The files that a file extends, the most basic first, and then the file itself."""
    chain = [*extended_by, path]
    if path in extended_by or len(extended_by) > files.MAX_DEPTH:
        problem = "goes round in a circle" if path in extended_by else f"is over {files.MAX_DEPTH} files deep"
        raise ConfigError(f"`extends` {problem}: {' -> '.join(map(str, chain))}.")
    values, places = files.read(path)
    values, below = _without_bare_keys(values), []
    if is_run_config(values.keys()):
        values = upgrade_settings(values, algorithm_of(values), path.parent)
    if "extends" in values:
        try:
            parent = find(str(values.pop("extends")), path.parent)
        except ConfigError as error:
            raise ConfigError(f"{places.get(('extends',), path)}: {error}") from None
        below = read(parent, chain)
    if not isinstance(own := values.get("import_folders", []), list):
        place = places.get(("import_folders",), path)
        raise ConfigError(f"{place}: import_folders must be a list, as in [lib].")
    if path.parent != PRESETS:
        folders = [str(path.parent / os.path.expanduser(str(folder))) for folder in [*own, "."]]
        values["import_folders"] = folders + (below[-1].values.get("import_folders", []) if below else [])
    return [*below, files.Document(values, places)]


def parse_override(override: str) -> Values:
    """The nested values of a KEY=VALUE."""
    key, equals, text = override.partition("=")
    key = key.strip()
    if not (equals and all(key.split(".")) and key.count(".") < files.MAX_DEPTH):
        raise ConfigError(f"{override[:200]!r} is not KEY=VALUE, as in env_config.cameras=4.")
    return nested(key, files.read_value(text, f"On the command line, {key}"))


def algorithm_of(*layers: Values) -> str:
    """The `algorithm` of the last layer that names one, or an empty string."""
    names = [str(layer["algorithm"]).strip() for layer in layers if "algorithm" in layer] or [""]
    return names[-1] if ":" in names[-1] else names[-1].lower()


def merge(
    stack: Sequence[Values], overrides: Sequence[Values], kind: type[Settings]
) -> tuple[Values, dict[str, Keys]]:
    """The files' values and then the overrides, merged, and the refusals of any old keys among them.

    Each layer's Ray 1.x keys are translated before it is merged, so that either name overrides the other.
    A file's are read for the algorithm that it names or inherits. `kind` has the final algorithm's settings.
    """
    layers, merged, problems = [*stack, *overrides], Values(), dict[str, Keys]()
    final = algorithm_of(*layers)
    for place, layer in enumerate(layers):
        before, after = (SETTINGS.get(algorithm_of(each)) for each in (merged, layer))
        if before and after:  # a change of algorithm drops the settings that only the old one has
            merged = {k: v for k, v in merged.items() if k in after.fields() or k not in before.fields()}
        own = (algorithm_of(merged, layer) or algorithm_of(*stack)) if place < len(stack) else final
        algorithm, own_kind = (own, SETTINGS[own]) if own in SETTINGS else (final, kind)
        if own_kind is not Settings and has_old_keys(keys_of(layer), own_kind):
            layer, refused = translate(layer, algorithm, own_kind, merged)
            problems |= refused
        layer = _with_doom_features(layer, merged)
        if "perception" in layer:  # so that `perception.layer=...` adds to a file that names only the model
            layer = layer | {"perception": as_mapping(layer["perception"])}
        merged = _overlay(merged, layer) | {key: layer[key] for key in REPLACED_WHOLE if key in layer}
    return merged, problems


def _with_doom_features(layer: Values, below: Values) -> Values:
    """`env_config.weights` is for doom-team's own features, so it turns off a preset's `perception`."""
    own = layer.get("env_config")
    if layer.get("env", below.get("env")) == "doom-team" and isinstance(own, Mapping) and own.get("weights"):
        return {"perception": None} | layer | {"env_config": {"frames": False, **own}}
    return layer


def _without_bare_keys(values: Values) -> Values:
    """A bare `env_config:`, whose lines were commented out, must not wipe out the file that is extended."""
    kept = {key: value for key, value in values.items() if value is not None or key not in MAY_BE_BARE}
    inner = {key: kept[key] for key in ("evaluation_config", "pretrain") if isinstance(kept.get(key), dict)}
    return kept | {key: _without_bare_keys(each) for key, each in inner.items()}


def _overlay(base: Mapping[str, object], changes: Mapping[str, object]) -> Values:
    merged = {**base, **changes}
    for key, value in changes.items():
        if isinstance(below := base.get(key), Mapping) and isinstance(value, Mapping):
            merged[key] = _overlay(below, value)
    return merged

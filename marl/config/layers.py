"""An experiment's values: a preset or a file, what it extends, and overrides, each laid over the last."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import marl.configs
from marl.config.algorithm_settings import SETTINGS
from marl.config.migrations import is_run_config, upgrade_settings
from marl.config.old_keys import COUNTERPARTS, canonical
from marl.config.translation import translate
from marl.errors import ConfigError, Refused, nearest
from marl.schema import documents
from marl.schema.section import Values
from marl.schema.yaml_text import MAX_DEPTH, Keys

PRESETS = Path(marl.configs.__file__).parent
REPLACED_WHOLE = ("groups", "fixed_groups")
LAID_OVER = ("devices", "env_config", "evaluation_config", "model_config", "stop")
Override = str | Values  # KEY=VALUE, or nested values
Places = dict[Keys, str]
OLD_STOPS = {"timesteps_total": "env_steps", "time_total_s": "seconds"}


def presets() -> dict[str, Path]:
    """Each preset's file, by name."""
    return {path.stem: path for path in sorted(PRESETS.glob("*.yaml"), key=lambda path: path.stem)}


def nested(key: str, value: object) -> Values:
    """The nested dicts that give a dotted key its value."""
    first, dot, rest = key.partition(".")
    return {first: nested(rest, value) if dot else value}


def counterpart(key: str) -> str:
    """The setting that a dotted key gives, which is another if the key is one of older RLlib's."""
    stops = {f"stop.{old}": f"stop.{new}" for old, new in OLD_STOPS.items()}
    return (COUNTERPARTS | stops).get(key, key)


def with_counterparts(places: Places) -> Places:
    """`places`, where an old key's is also that of its setting."""
    return {tuple(counterpart(".".join(keys)).split(".")): place for keys, place in places.items()} | places


@contextmanager
def placed(places: Places) -> Iterator[None]:
    """Puts the file and line of each key before its problem, in any refusal raised inside."""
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


def read(path: Path, chain: list[Path], places: Places) -> Values:
    """A file's values, laid over those that it extends. Adds the place of each key to `places`."""
    if path in chain or len(chain) > MAX_DEPTH:
        problem = "goes round in a circle" if path in chain else f"goes more than {MAX_DEPTH} deep"
        raise ConfigError(f"`extends` {problem}: {' -> '.join(map(str, [*chain, path]))}.")
    document, base = documents.read(path), {}
    here = with_counterparts(document.places)
    with placed(here):
        values = _without_empty(canonical(document.values))
    if is_run_config(values):
        values = upgrade_settings(values, algorithm_of(values), path.parent)
    if "extends" in values:
        try:
            parent = find(str(values.pop("extends")), path.parent)
        except ConfigError as error:
            raise ConfigError(f"{here.get(('extends',), path)}: {error}") from None
        base = read(parent, [*chain, path], places)
    places |= here
    if not isinstance(own := values.get("import_folders", []), list):
        place = here.get(("import_folders",), path)
        raise ConfigError(f"{place}: import_folders must be a list, as in [lib].")
    if path.parent != PRESETS:
        folders = [str(path.parent / os.path.expanduser(str(folder))) for folder in [*own, "."]]
        values["import_folders"] = folders + base.get("import_folders", [])
    return merge(base, values)


def parse_override(override: str) -> Values:
    """The nested values of a KEY=VALUE."""
    key, equals, text = override.partition("=")
    key = key.strip()
    if not (equals and all(key.split(".")) and key.count(".") < MAX_DEPTH):
        raise ConfigError(f"{override[:200]!r} is not KEY=VALUE, as in env_config.cameras=4.")
    return canonical(nested(key, documents.read_value(text, f"On the command line, {key}")))


def algorithm_of(*layers: Values) -> str:
    """The name that the last layer with one gives, or nothing."""
    names = [str(layer["algorithm"]).strip() for layer in layers if "algorithm" in layer] or [""]
    return names[-1] if ":" in names[-1] else names[-1].lower()


def merge(base: Values, changes: Values, algorithm: str = "") -> Values:
    """`changes` laid over `base`. A change of algorithm drops the settings that only the old one has.

    Old keys are translated first, so that either name overrides the other. `algorithm` is the one that
    `changes` are meant for, if a later layer names it.
    """
    algorithm = algorithm or algorithm_of(base, changes)
    merged = _translated(base, algorithm_of(base) or algorithm, {})
    before, after = (SETTINGS.get(algorithm_of(each)) for each in (base, changes))
    if before and after:
        merged = {k: v for k, v in merged.items() if k in after.fields() or k not in before.fields()}
    changes = _translated(changes, algorithm, merged)
    return _overlay(merged, changes) | {key: changes[key] for key in REPLACED_WHOLE if key in changes}


def _without_empty(values: Values) -> Values:
    """A bare `env_config:`, whose lines were commented out, must not wipe out the file that is extended."""
    kept = {key: value for key, value in values.items() if value is not None or key not in LAID_OVER}
    inner = {key: kept[key] for key in ("evaluation_config", "pretrain") if isinstance(kept.get(key), dict)}
    return kept | {key: _without_empty(each) for key, each in inner.items()}


def _translated(layer: Values, algorithm: str, below: Values) -> Values:
    """A layer in marl's keys. Old ones that cannot be taken stay, as all do with no algorithm yet."""
    layer = dict(layer)
    if isinstance(stop := layer.get("stop"), Mapping):
        renamed = {OLD_STOPS.get(key, key): value for key, value in stop.items()}
        layer["stop"] = renamed if len(renamed) == len(stop) else stop
    if algorithm not in SETTINGS:
        return layer
    values, refused, _ = translate(layer, algorithm, SETTINGS[algorithm], below)
    return _overlay(values, refused)


def _overlay(base: Mapping[str, object], changes: Mapping[str, object]) -> Values:
    merged = {**base, **changes}
    for key, value in changes.items():
        if isinstance(below := base.get(key), Mapping) and isinstance(value, Mapping):
            merged[key] = _overlay(below, value)
    return merged

"""An experiment, checked before anything starts."""

import importlib.util
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from marl.config import layers
from marl.config.algorithm_settings import NO_INPUT, SETTINGS, BCSettings
from marl.config.files import Document
from marl.config.layers import Override, Places, algorithm_of
from marl.config.own_code import find_algorithm
from marl.config.run_settings import RunSettings
from marl.config.settings import Settings
from marl.envs.registry import check_module, check_name, find_python
from marl.errors import ConfigError, Refused, nearest
from marl.schema import secrets
from marl.schema.secret_store import revealed
from marl.schema.section import Keys, Values, keys_of


@dataclass(frozen=True)
class Experiment:
    """An algorithm, its settings and those of its run, all checked."""

    name: str
    algorithm: str
    settings: Settings
    run: RunSettings
    given: Values  # without the defaults, which depend on the algorithm
    places: Places
    pretraining: "Experiment | None" = None  # the first stage, if `pretrain` asks for one

    def to_json(self) -> Values:
        """All its settings, with their defaults: what a run's config.yaml holds."""
        return {"algorithm": self.algorithm, **self.settings.to_json(), **self.run.to_json()}


def load_experiment(source: str, overrides: Sequence[Override] = ()) -> Experiment:
    """The checked experiment of a file or a preset, with `overrides` applied."""
    path = layers.find(source, Path.cwd())
    return _check(path.stem, layers.read(path), overrides)


def check_experiment(
    name: str, values: Values, overrides: Sequence[Override] = (), places: Places | None = None
) -> Experiment:
    """The checked experiment of `values` and `overrides`. An error names its key's place, if known."""
    return _check(name, [Document(values, places or {})], overrides)


def _check(name: str, documents: Sequence[Document], overrides: Sequence[Override]) -> Experiment:
    stack, places = [each.values for each in documents], Places()
    changes = [layers.parse_override(each) if isinstance(each, str) else each for each in overrides]
    for document in documents:
        places |= layers.with_counterparts(document.places)
    for override, change in zip(overrides, changes, strict=True):
        place = "On the command line" if isinstance(override, str) else ""
        places |= layers.with_counterparts(dict.fromkeys(keys_of(change), place))
    algorithm, folders = algorithm_of(*stack, *changes), _import_folders([*stack, *changes])
    with layers.naming_places(places):
        with _refusing("algorithm"):
            kind = settings_class_of(algorithm, folders)
        given, problems = layers.merge(stack, changes, kind)
        secrets.note(given := revealed(given))
        settings, run = _sections(dict(given), algorithm, kind, problems)
        if isinstance(settings, BCSettings) and not settings.input:
            raise Refused({NO_INPUT: ("algorithm",)})
        _check_installed(settings, run, folders)
        found = {"import_folders": folders}
        experiment = Experiment(
            name, algorithm, settings, run.model_copy(update=found), given | found, places
        )
        if run.pretrain is None:
            return experiment
        return replace(experiment, pretraining=_first_stage(experiment, run.pretrain))


def settings_class_of(algorithm: str, folders: Sequence[str]) -> type[Settings]:
    """The class of an algorithm's settings. A user's algorithm is imported, from `folders` if need be."""
    if ":" in algorithm:
        return find_algorithm(algorithm, folders).config_class.settings_class
    return SETTINGS.get(algorithm, Settings)


def _import_folders(stack: Sequence[Values]) -> list[str]:
    """The absolute `import_folders`, and the working folder. They are needed before anything is checked."""
    own = next((each["import_folders"] for each in reversed(stack) if "import_folders" in each), None)
    paths = [*(own if isinstance(own, list) else []), "."]
    return list(dict.fromkeys(os.path.abspath(os.path.expanduser(str(each))) for each in paths))


def _misplaced(key: str, algorithm: str) -> str:
    """The error for a key that belongs to another algorithm or another place, or an empty string."""
    owners = [other for other, kind in SETTINGS.items() if key in kind.fields()]
    if owners and algorithm in SETTINGS:
        return f"{key!r} is a setting of {' and '.join(owners)}, not of {algorithm}."
    if key == "extends":
        return "`extends` belongs at the top of a file."
    if "." in key:
        outer, inner = key.split(".", 1)
        return f"Dotted keys are for the command line. Write `{outer}: {{{inner}: ...}}`."
    own = [*RunSettings.fields(), "extends", "algorithm"]
    hint = "" if owners else nearest(key.lower(), own, cutoff=0.75)
    return f"{key!r} is not a setting.{hint}" if hint else ""


def _sections(
    values: Values, algorithm: str, kind: type[Settings], problems: dict[str, Keys]
) -> tuple[Settings, RunSettings]:
    """The algorithm's and the run's checked settings. One error lists `problems` and all that are found."""
    named = values.pop("algorithm", "")
    for_run = {key: values.pop(key) for key in RunSettings.fields() if key in values}
    for key in [key for key in values if key not in kind.fields()]:
        if problem := _misplaced(key, algorithm):
            problems[problem] = (key,)
            del values[key]
    if kind is Settings:
        problem = f"algorithm cannot be {named!r}" if algorithm else "The experiment names no `algorithm`"
        choices = f"Choose from {', '.join(SETTINGS)}, or your own as module:name."
        raise Refused(problems or {f"{problem}. {choices}{nearest(algorithm, SETTINGS)}": ("algorithm",)})
    try:
        run = RunSettings.check(for_run)
    except Refused as error:
        problems |= error.problems
    try:
        settings = kind.check(values)
    except Refused as error:
        problems |= error.problems
    if problems:
        raise Refused(problems)
    return settings, run


@contextmanager
def _refusing(*keys: str) -> Iterator[None]:
    """Ties any ConfigError to a key, so that the message gets that key's file and line."""
    try:
        yield
    except ConfigError as error:
        raise Refused({str(error): keys}) from None


def _check_installed(settings: Settings, run: RunSettings, folders: list[str]) -> None:
    """Refuses an env, a module or a package that cannot be found, without importing any."""
    with _refusing("env_python" if settings.env_python else "env"):
        needs_env = not settings.is_offline or settings.env is not None
        if not needs_env and (run.final_evaluation_episodes or settings.evaluation_interval):
            raise ConfigError(
                "Scoring needs an `env`. Name one, or drop final_evaluation_episodes and evaluation_interval."
            )
        if needs_env and not (isinstance(settings.env, str) and settings.env):
            raise ConfigError(
                "The experiment needs an `env`: a registered name, module:callable or a Gymnasium id. Name "
                "one in your file, or on the command line, as in env=cue-matching."
            )
        if needs_env and settings.env_python:  # which alone can tell whether it has the env
            find_python(settings.env_python, [os.getcwd(), *folders])
        elif needs_env:
            check_name(settings.env, folders)
    named = [("callbacks", each) for each in run.callbacks] + [("learner_class", run.learner_class)]
    named += [(key, getattr(settings, key, None)) for key in ("mixer", "extra_loss")]
    for key, source in named:
        if isinstance(source, str) and ":" in source:
            with _refusing(key):
                check_module(source, folders, key)
    if perception := settings.perception:
        with _refusing("perception"):
            if perception.kind == "code":
                check_module(perception.model, folders, "perception")
            if not settings.address:  # a cluster's nodes may have files and packages that this one lacks
                perception.check_installed()
    for name, options in run.loggers.items():
        with _refusing("loggers", name):
            if name == "tensorboard" and options != {}:
                raise ConfigError("loggers.tensorboard can only be true: every run writes its file.")
            if name != "tensorboard" and options is not None and not importlib.util.find_spec(name):
                raise ConfigError(f"loggers.{name} needs its package. Run: pip install {name}")


def _first_stage(experiment: Experiment, changes: Values) -> Experiment:
    try:
        values: Values = experiment.to_json() | {"pretrain": None, "stop": {}}
        stage = check_experiment(experiment.name, values, [changes]) if "pretrain" not in changes else None
    except Refused as error:
        problems = {f"In `pretrain`: {text}": ("pretrain", *keys) for text, keys in error.problems.items()}
        raise Refused(problems) from None
    if stage is None or stage.run.stop.never:
        raise Refused({"`pretrain` needs a `stop` of its own, and no `pretrain` of its own.": ("pretrain",)})
    same_network = stage.settings.architecture() == experiment.settings.architecture()
    if stage.algorithm != experiment.algorithm or not same_network:
        raise ConfigError("`pretrain` must keep the algorithm and the network, or its weights would not fit.")
    return stage

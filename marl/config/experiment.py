"""An experiment, checked before anything starts."""

import importlib.util
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from marl.config import layers
from marl.config.algorithm_settings import SETTINGS
from marl.config.layers import Override, Places, algorithm_of, merge
from marl.config.old_keys import canonical
from marl.config.own_code import find_algorithm
from marl.config.run_settings import RunSettings
from marl.config.settings import Settings
from marl.config.translation import translate
from marl.envs.registry import check_module, check_name, find_python
from marl.errors import ConfigError, Refused, nearest
from marl.schema import documents, secrets
from marl.schema.secret_store import revealed
from marl.schema.section import Values
from marl.schema.yaml_text import Keys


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
    """The checked experiment of a file or a preset, with `overrides` laid over it."""
    path, places = layers.find(source, Path.cwd()), Places()
    return check_experiment(path.stem, layers.read(path, [], places), overrides, places)


def check_experiment(
    name: str, values: Values, overrides: Sequence[Override] = (), places: Places | None = None
) -> Experiment:
    """The experiment that `values` and `overrides` give. A refusal names its key's place, if known."""
    places = dict(places or {})
    parsed = [layers.parse_override(each) if isinstance(each, str) else canonical(each) for each in overrides]
    algorithm = algorithm_of(values, *parsed)
    values = merge({}, values, algorithm_of(values) or algorithm)
    for override, changes in zip(overrides, parsed, strict=True):
        values = merge(values, changes, algorithm)
        place = "On the command line" if isinstance(override, str) else ""
        places |= layers.with_counterparts(dict.fromkeys(documents.keys_of(changes), place))
    with layers.placed(places):
        values = revealed(values)
        secrets.note(values)
        return _check(name, values, places)


def _misplaced(key: str, algorithm: str) -> str:
    """The refusal of a key that the algorithm does not have, if it is known from elsewhere."""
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


def _sections(values: Values, folders: list[str]) -> tuple[str, Settings, RunSettings]:
    """The algorithm's name and the checked settings. Every problem is in the one refusal."""
    algorithm, named = algorithm_of(values), values.pop("algorithm", "")
    kind, problems = SETTINGS.get(algorithm, Settings), dict[str, Keys]()
    if ":" in algorithm:
        with _refusing("algorithm"):
            kind = find_algorithm(algorithm, folders).config_class.settings_class
    for_run = {key: values.pop(key) for key in RunSettings.fields() if key in values}
    if kind is not Settings:
        values, _, problems = translate(values, algorithm, kind, {})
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
    return algorithm, settings, run


@contextmanager
def _refusing(*keys: str) -> Iterator[None]:
    """Ties a ConfigError to a key, so that it gets that one's place."""
    try:
        yield
    except ConfigError as error:
        raise Refused({str(error): keys}) from None


def _check_outside(settings: Settings, run: RunSettings, folders: list[str]) -> None:
    """Refuses an env, a module or a package that is not there. It imports none of them."""
    with _refusing("env_python" if settings.env_python else "env"):
        if not (isinstance(settings.env, str) and settings.env):
            raise ConfigError(
                "The experiment needs an `env`: a registered name, module:callable or a Gymnasium id."
            )
        if settings.env_python:  # which alone can tell whether it has the env
            find_python(settings.env_python, [os.getcwd(), *folders])
        else:
            check_name(settings.env, folders)
    named = [("callbacks", each) for each in run.callbacks] + [("learner_class", run.learner_class)]
    named += [(key, getattr(settings, key, None)) for key in ("mixer", "extra_loss")]
    for key, source in named:
        if isinstance(source, str) and ":" in source:
            with _refusing(key):
                check_module(source, folders, key)
    for name, options in run.loggers.items():
        with _refusing("loggers", name):
            if name == "tensorboard" and options != {}:
                raise ConfigError("loggers.tensorboard can only be true: every run writes its file.")
            if name != "tensorboard" and options is not None and not importlib.util.find_spec(name):
                raise ConfigError(f"loggers.{name} needs its package. Run: pip install {name}")


def _check(name: str, given: Values, places: Places) -> Experiment:
    own = given.get("import_folders")  # which RunSettings has yet to check
    paths = [*(own if isinstance(own, list) else []), "."]
    folders = list(dict.fromkeys(os.path.abspath(os.path.expanduser(str(each))) for each in paths))
    algorithm, settings, run = _sections(dict(given), folders)
    _check_outside(settings, run, folders)
    found = {"import_folders": folders}
    experiment = Experiment(name, algorithm, settings, run.model_copy(update=found), given | found, places)
    if run.pretrain is None:
        return experiment
    return replace(experiment, pretraining=_first_stage(experiment, canonical(run.pretrain)))


def _first_stage(experiment: Experiment, changes: Values) -> Experiment:
    try:
        values = merge(experiment.to_json() | {"pretrain": None, "stop": {}}, changes)
        stage = check_experiment(experiment.name, values) if "pretrain" not in changes else None
    except Refused as error:
        problems = {f"In `pretrain`: {text}": ("pretrain", *keys) for text, keys in error.problems.items()}
        raise Refused(problems) from None
    if stage is None or stage.run.stop.never:
        raise Refused({"`pretrain` needs a `stop` of its own, and no `pretrain` of its own.": ("pretrain",)})
    same_network = stage.settings.architecture() == experiment.settings.architecture()
    if stage.algorithm != experiment.algorithm or not same_network:
        raise ConfigError("`pretrain` must keep the algorithm and the network, or its weights would not fit.")
    return stage

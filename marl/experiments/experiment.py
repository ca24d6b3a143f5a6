"""An experiment, checked before anything starts."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import marl.algorithms
import marl.configs
from marl.algorithms.settings import SETTINGS
from marl.envs.registry import check_name
from marl.errors import ConfigError, Refused, nearest
from marl.experiments.layers import Override, Places, find, merge, parse_override, placed, read
from marl.experiments.run_settings import RunSettings
from marl.rllib.old_keys import canonical
from marl.rllib.settings import Settings
from marl.schema import documents

if TYPE_CHECKING:
    from marl.rllib.config import TeamConfig


@dataclass(frozen=True)
class Experiment:
    name: str
    algorithm: str
    settings: Settings
    run: RunSettings
    given: dict[str, Any]  # without the defaults, which depend on the algorithm
    places: Places

    def to_json(self) -> dict[str, Any]:
        return {"algorithm": self.algorithm, **self.settings.to_json(), **self.run.to_json()}

    def pretraining(self) -> "Experiment | None":
        if self.run.pretrain is None:
            return None
        changes = canonical(self.run.pretrain)
        try:
            values = merge(self.to_json() | {"pretrain": None, "stop": {}}, changes)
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


def load_experiment(source: str, overrides: Sequence[Override] = ()) -> Experiment:
    path, places = find(source, Path.cwd()), Places()
    return check_experiment(path.stem, read(path, [], places), overrides, places)


def check_experiment(
    name: str, values: Mapping[str, Any], overrides: Sequence[Override] = (), places: Places | None = None
) -> Experiment:
    """A refusal names the place of its key, if `places` or `overrides` has it."""
    places = dict(places or {})
    for override in overrides:
        changes = parse_override(override) if isinstance(override, str) else canonical(override)
        values = merge(values, changes)
        places |= dict.fromkeys(documents.keys_of(changes), "On the command line" * isinstance(override, str))
    with placed(places):
        return _check(name, dict(values), places)


def _check(name: str, values: dict[str, Any], places: Places) -> Experiment:
    given, own = dict(values), [*RunSettings.fields(), "extends", "algorithm"]
    algorithm = str(values.pop("algorithm", "")).strip().lower()
    for key in (
        values.keys() - SETTINGS.get(algorithm, Settings).fields().keys() - RunSettings.fields().keys()
    ):
        owners = [other for other, kind in SETTINGS.items() if key in kind.fields()]
        if owners and algorithm in SETTINGS:
            raise Refused({f"{key!r} is a setting of {' and '.join(owners)}, not of {algorithm}.": (key,)})
        if key == "extends":
            raise Refused({"`extends` belongs at the top of a file.": (key,)})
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
    folders = list(
        dict.fromkeys(os.path.abspath(os.path.expanduser(each)) for each in [*run.import_folders, "."])
    )
    try:
        if not (isinstance(settings.env, str) and settings.env):
            raise ConfigError(
                "The experiment needs an `env`: a registered name, module:callable or a Gymnasium id."
            )
        check_name(settings.env, folders)
    except ConfigError as error:
        raise Refused({str(error): ("env",)}) from None
    found = {"import_folders": folders}
    experiment = Experiment(name, algorithm, settings, run.model_copy(update=found), given | found, places)
    experiment.pretraining()  # so that it is refused now
    return experiment

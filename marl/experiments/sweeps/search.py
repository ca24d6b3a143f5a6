"""Optuna's next combination. The study is built from `sweep.json` each time, so a search can resume."""

import json
from collections import defaultdict
from types import ModuleType

from marl.config.run_settings import Range
from marl.errors import ConfigError
from marl.experiments.sweeps.folder import SweepFolder
from marl.schema.section import Values


def corners(search: dict[str, Range]) -> list[Values]:
    """Combinations that hold each key's extremes, to be checked before launch."""
    _optuna()
    values = {key: each.choices or [each.low, each.high] for key, each in search.items()}
    first = {key: each[0] for key, each in values.items()}
    return [first | {key: value} for key, each in values.items() for value in each]


def next_point(folder: SweepFolder, number: int) -> Values:
    """The combination to try next, given the scores so far. `number` varies the sampler's seed."""
    optuna, search = _optuna(), folder.sweep.search
    spaces = {key: _distribution(each) for key, each in search.items()}
    sampler = optuna.samplers.TPESampler(seed=(folder.experiment.settings.seed or 0) + number)
    study = optuna.create_study(direction=f"{folder.sweep.mode}imize", sampler=sampler)
    scores = defaultdict(list)
    for trial in folder.trials:
        if trial.is_over and trial.score is not None:
            scores[json.dumps({key: trial.changes.get(key) for key in search})].append(trial.score)
    for point, each in scores.items():
        try:
            params = json.loads(point)
            for key, span in search.items():
                if span.choices:
                    params[key] = span.choices.index(params[key])
            mean = sum(each) / len(each)
            study.add_trial(optuna.trial.create_trial(params=params, distributions=spaces, value=mean))
        except (ValueError, TypeError):  # from before the ranges were changed
            continue
    asked = study.ask(spaces).params
    return {key: each.choices[asked[key]] if each.choices else asked[key] for key, each in search.items()}


def _distribution(span: Range) -> object:
    """Optuna's distribution. Choices are drawn by index, since Optuna takes no lists or mappings."""
    kinds = _optuna().distributions
    if span.choices:
        return kinds.CategoricalDistribution(range(len(span.choices)))
    whole = isinstance(span.low, int) and isinstance(span.high, int)
    return (kinds.IntDistribution if whole else kinds.FloatDistribution)(span.low, span.high, log=span.log)


def _optuna() -> ModuleType:
    try:
        import optuna
    except ModuleNotFoundError:
        raise ConfigError("sweep.search needs Optuna. Run: pip install 'marl-sim[search]'") from None
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    return optuna

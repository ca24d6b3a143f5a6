"""Reading weights and Adam's moments that were stored before checkpoint format 6."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from marl.errors import ConfigError

Arrays = Mapping[str, np.ndarray]
# SAC's log temperatures were stored as a third of their value.
OLD_TEMPERATURES, LOG_ALPHA, TEMPERATURE_FACTOR = "objective.temperatures.0", "objective.log_alpha", 3


def current_weights(weights: Arrays) -> dict[str, np.ndarray]:
    """A module's stored weights, under today's names."""
    weights = dict(weights)
    if OLD_TEMPERATURES in weights:
        weights[LOG_ALPHA] = TEMPERATURE_FACTOR * weights.pop(OLD_TEMPERATURES)
    return weights


def current_moments(learner: Mapping[str, Any], group: str, trained: Collection[str]) -> dict[str, Any]:
    """A group's optimiser state by parameter name, from a learner's stored state.

    Before format 6 each of Adam's moments was one vector for all parameters. From format 5 its layout was
    stored. Before that it followed the order of the stored weights, of which those in `trained` count.
    """
    saved, weights = learner["optimizer"][group], learner["rl_module"][group]
    if "0" not in saved:
        return saved
    layout = learner.get("optimizer_layout", {}).get(group)
    names = (
        [name for name, _ in layout] if layout else [n for n in weights if n in {*trained, OLD_TEMPERATURES}]
    )
    edges = np.cumsum([weights[name].size for name in names])
    if (size := len(saved["0"]["exp_avg"])) != edges[-1]:
        raise ConfigError(
            f"The saved optimiser of {group!r} belongs to another network. It has {size:,} weights, "
            f"not {edges[-1]:,}."
        )
    moments = {name: {"step": saved["0"]["step"]} for name in names}
    for key, power in (("exp_avg", 1), ("exp_avg_sq", 2)):
        for name, part in zip(names, np.split(saved["0"][key], edges[:-1]), strict=True):
            factor = TEMPERATURE_FACTOR**power if name == OLD_TEMPERATURES else 1
            moments[name][key] = part.reshape(weights[name].shape) / factor
    return {LOG_ALPHA if name == OLD_TEMPERATURES else name: each for name, each in moments.items()}

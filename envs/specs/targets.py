"""Auxiliary targets that an env provides: values to predict, and a teacher's cost for each action."""

from collections.abc import Mapping
from typing import Any, Literal, Self

import numpy as np
from pydantic import model_validator

from marl.envs.specs.spaces import plain_array, sample_of
from marl.errors import BadSample, ConfigError, nearest
from marl.schema import values as kinds
from marl.schema.section import Section, setting

Targets = dict[str, dict[str, Any]]  # each a Target as plain data, in the order of their columns


class Target(Section):
    """One entry of an env's `auxiliary_targets`."""

    size: kinds.PositiveCount = setting(..., "How many numbers an agent predicts.")
    loss: Literal["mixture", "squared", "cost"] = setting(
        "mixture", "Mixture density likelihood, squared error, or the policy's expected cost."
    )
    weight: kinds.Amount = setting(1.0, "Its weight, relative to the env's other targets.")
    discount: kinds.Fraction | None = setting(None, "The discount on later steps' costs.")

    @model_validator(mode="after")
    def _discounts_costs(self) -> Self:
        if self.discount is not None and self.loss != "cost":
            raise ValueError("`discount` needs `loss: cost`")
        return self


def declared_by(env: object) -> Targets:
    """The env's `auxiliary_targets`, checked and with defaults filled in."""
    declared = getattr(env, "auxiliary_targets", None) or {}
    if not isinstance(declared, Mapping):
        raise ConfigError('auxiliary_targets must map names to settings, as in {"next_place": {"size": 2}}.')
    checked = {str(name): Target.check(each, f"auxiliary_targets.{name}.") for name, each in declared.items()}
    return {name: each.model_dump(exclude_none=True) for name, each in checked.items()}


def predicted(targets: Targets) -> Targets:
    """The targets that are predicted, leaving out a teacher's costs."""
    return {name: each for name, each in targets.items() if each["loss"] != "cost"}


def spans(targets: Targets) -> dict[str, slice]:
    """The columns of each target."""
    edges = np.cumsum([0, *(each["size"] for each in targets.values())]).tolist()
    return {name: slice(edges[place], edges[place + 1]) for place, name in enumerate(targets)}


def write(rows: np.ndarray, columns: Mapping[str, slice], given: Mapping[str, object]) -> None:
    """Copies the `given` targets into `rows` `[..., all targets' sizes]`. The other columns stay NaN."""
    for name, value in given.items():
        if name not in columns:
            raise ConfigError(f"The env's auxiliary_targets do not declare {name!r}.{nearest(name, columns)}")
        place, array = rows[..., columns[name]], plain_array(value)
        if array.size != place.size or array.shape[: place.ndim - 1] != place.shape[:-1]:
            message = f"The target {name!r} has shape {array.shape}; it must be {place.shape}."
            raise BadSample(message, sample_of(array, name))
        place[...] = array.reshape(place.shape)

"""Widening saved weights for a higher `max_observed_rows`. The new inputs start with zero weights."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import nn

from marl.algorithms.nn.critics import TwinCritic
from marl.algorithms.nn.encoders import Encoder, StateEncoder, UserEncoder
from marl.algorithms.nn.mixers import MonotonicMixer
from marl.algorithms.nn.networks import SharedNetwork
from marl.envs.specs.rows import added_columns
from marl.errors import ConfigError

Arrays = Mapping[str, np.ndarray]


class Widening:
    """Fits weights saved with Sequences of `rows` rows to a `module` whose Sequences are longer."""

    def __init__(self, module: nn.Module, rows: int, prefix: str = "") -> None:
        self._rows, self._fresh = rows, module.state_dict(prefix=prefix)
        self.trained = [name for name, each in module.named_parameters() if each.requires_grad]
        self._states = [part for part in module.modules() if isinstance(part, StateEncoder)]
        self._parts = dict(module.named_modules(prefix=prefix.removesuffix(".")))

    def weights(self, saved: Arrays) -> dict[str, np.ndarray]:
        """The weights, with zeros for the new inputs, whose normalisers have seen nothing yet."""
        return {name: self._widened(name, array) for name, array in saved.items()}

    def optimizer(self, saved: Mapping[str, Arrays]) -> dict[str, Arrays]:
        """An optimiser's state by parameter name, with zeros in the moments of the new inputs."""
        return {
            name: {key: self._widened(name, array) if array.ndim else array for key, array in state.items()}
            for name, state in saved.items()
        }

    def _widened(self, name: str, saved: np.ndarray) -> np.ndarray:
        if name not in self._fresh:
            return saved
        # Asked first, since columns may also move within an array that keeps its size.
        added, fresh = self._added_inputs(name), self._fresh[name].numpy()
        if saved.shape == fresh.shape:
            return saved
        wide = np.zeros_like(fresh) if name.endswith(".weight") else fresh.copy()
        if added is None or added.shape != wide.shape[-1:] or wide[..., ~added].shape != saved.shape:
            raise ConfigError(
                f"The saved weights cannot take a higher max_observed_rows: the size of {name} depends on it "
                f"in a way that marl does not know. Keep it at {self._rows}, or start anew."
            )
        wide[..., ~added] = saved
        return wide

    def _added_inputs(self, name: str) -> np.ndarray | None:
        """Which places on the last axis of this array are new, if it reads observations."""
        owner, *rest = name.rsplit(".", 2)
        part, own = self._parts.get(owner), ".".join(rest)
        if isinstance(part, Encoder | UserEncoder) and own.startswith("normalizer."):
            return self._numbers(part)
        if isinstance(part, SharedNetwork) and own == "first.weight":
            state = self._features(self._states[0]) if part.reads_state else np.zeros(0, bool)
            features = _padded(self._features(part.encoder), part.first.in_features - len(state))
            return np.concatenate([features, state])
        if isinstance(part, TwinCritic) and own == "first.weight":
            state = self._features(part.state) if part.state else np.zeros(0, bool)
            each = _padded(self._features(part.observations), part.observations.size + 3)
            return np.concatenate([np.resize(each, part.first.in_features - len(state)), state])
        if isinstance(part, MonotonicMixer) and own == "from_state.weight":
            return self._features(part.state)
        return None

    def _features(self, encoder: Any) -> np.ndarray:
        """Which of an encoder's features are new. Those of attention and of a user's network never are."""
        if isinstance(encoder, StateEncoder):
            return np.resize(self._features(encoder.encoder), encoder.size)
        return _padded(self._numbers(encoder) if isinstance(encoder, Encoder) else [], encoder.size)

    def _numbers(self, encoder: Encoder | UserEncoder) -> np.ndarray:
        """Which of the inputs that an encoder normalises are new."""
        by_agent = [added_columns(layout, self._rows) for layout in encoder.layouts]
        added = np.stack([_padded(each, max(map(len, by_agent))) for each in by_agent])
        if isinstance(encoder, Encoder) and encoder.columns is not None:
            added = np.take_along_axis(added, encoder.columns.numpy(), 1)
        if (added != added[0]).any():
            raise ConfigError(
                "The saved weights cannot take a higher max_observed_rows, since agents that share a network "
                f"have their Sequences in different places. Keep it at {self._rows}, or start anew."
            )
        return added[0]


def _padded(added: Any, size: int) -> np.ndarray:
    return np.pad(np.asarray(added, bool), (0, size - len(added)))

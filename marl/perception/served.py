"""A proxy for a model that lives in another process: a model server, or the env's runner."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle
from torch import nn

from marl.errors import WeightsError
from marl.perception.batches import Call
from marl.perception.callers import Ask
from marl.perception.engine import SpeedUps
from marl.perception.factories import Factory, without_envs
from marl.perception.model import Model, build
from marl.perception.weights import digest, fixed_digest


class UnknownModel(LookupError):
    """The server has restarted, and no longer has this model."""


@dataclass
class Recipe:
    """What a server needs to build a model."""

    key: str  # equal in all runners that want the same model
    factory: bytes
    weights: Path | None
    trust_pickle: bool
    wanted: SpeedUps
    pushed: bytes | None = None
    sha256: str = ""  # of the weights in use, if pinned; checked after a server restart


class ServedModel(Model):
    """Sends its calls to a model server, and loads the model there again after a restart."""

    def __init__(
        self,
        ask: Ask,
        factory: Factory,
        weights: Path | None,
        trust_pickle: bool,
        wanted: SpeedUps,
        pinned: bool = True,
    ) -> None:
        try:
            packed = identity = cloudpickle.dumps(without_envs(factory))
        except Exception:  # the factory cannot be pickled, so build the module here and send that
            module = build(factory, weights, trust_pickle, "cpu", pinned).cpu()
            packed = _pack_module(module)
            identity = f"{module} {digest(module, fixed_digest(module, weights is not None))}".encode()
        key = hashlib.sha256(identity + f"{weights} {wanted}".encode()).hexdigest()
        self._ask, self._recipe = ask, Recipe(key, packed, weights, trust_pickle, wanted)
        self.identity, self.device = ask("load", self._recipe)
        self._recipe.sha256 = self.identity.sha256 if pinned else ""

    @property
    def module(self) -> nn.Module:
        """Raises AttributeError, because the module is in another process."""
        raise AttributeError(
            "With perception_sharing: gpu, or env_stepping: processes, the module is in another process. "
            "Call the model itself."
        )

    def infer(self, call: Call) -> object:
        return self._request("infer", call)

    def offer(self, weights: bytes, take: bool) -> None:
        identity = self._request("offer", weights, take)
        if take:
            self.identity, self._recipe.pushed, self._recipe.sha256 = identity, weights, identity.sha256

    def _request(self, method: str, *arguments: object) -> Any:
        while True:
            try:
                return self._ask(method, self._recipe.key, *arguments)
            except UnknownModel:
                self._ask("load", self._recipe)


def _pack_module(module: nn.Module) -> bytes:
    try:
        return cloudpickle.dumps(lambda: module)
    except Exception as error:
        raise WeightsError(
            f"Neither {type(module).__name__} nor its factory can be sent to another process ({error}). Use "
            "a factory that holds only plain values, or perception_sharing: runner and env_stepping: threads."
        ) from error

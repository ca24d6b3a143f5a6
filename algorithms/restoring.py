"""Rebuilding a saved policy."""

from typing import Any

from marl.algorithms.nn.actors import QActor, StochasticActor
from marl.algorithms.nn.soft_actor import SoftActor
from marl.algorithms.nn.weights import load_weights
from marl.envs.registry import find_callable
from marl.errors import ConfigError
from marl.runs.checkpoint import SavedActor
from marl.sampling.acting import Policy

ACTORS: dict[str, type[Policy]] = {kind.stored_name(): kind for kind in (QActor, StochasticActor, SoftActor)}


def blank_actor(saved: SavedActor, encoder: object = None, own_class: type | str | None = None) -> Policy:
    """A policy with the network that a checkpoint describes, and new weights.

    If it was trained with the user's `encoder` or with their `own_class` of policy, the caller supplies that.
    Importing whatever a checkpoint names would let the checkpoint run code.
    """
    if saved.network["encoder"] and not encoder:
        raise ConfigError(
            f"This policy has a network of your own, {saved.network['encoder']}, and a checkpoint never runs "
            "code. Name it again, in marl.load_policy(path, encoder=...), as model_config.encoder, or "
            "with `marl export --encoder`."
        )
    kind: Any = ACTORS.get(saved.kind) or (own_class and find_callable(own_class, "actor"))
    if not (isinstance(kind, type) and issubclass(kind, Policy) and kind.stored_name() == saved.kind):
        raise ConfigError(
            f"This policy is of your own class {saved.kind}, and a checkpoint never runs code. Name it "
            f"again, in marl.load_policy(path, actor={saved.kind}) or with `marl export --actor "
            f"MODULE:{saved.kind}`. As an opponent, it needs a run whose algorithm has that class too."
        )
    return kind(saved.group, saved.network | {"encoder": encoder if saved.network["encoder"] else None})


def restore_actor(saved: SavedActor, encoder: object = None, own_class: type | str | None = None) -> Policy:
    """The policy that a checkpoint holds, with its weights. `blank_actor` explains the other arguments."""
    actor = blank_actor(saved, encoder, own_class)
    try:
        load_weights(actor, saved.weights, "actor.")
    except ValueError as error:
        raise ConfigError(f"The saved weights of {saved.group.name!r} do not fit. {error}") from None
    actor.samples = saved.acting == "sampling"
    return actor

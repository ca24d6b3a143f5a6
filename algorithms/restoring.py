"""Rebuilding a saved actor."""

from marl.algorithms.nn.actors import Actor, QActor, StochasticActor
from marl.algorithms.nn.soft_actor import SoftActor
from marl.algorithms.nn.weights import load_weights
from marl.errors import ConfigError
from marl.runs.checkpoint import SavedActor

ACTORS: dict[str, type[QActor | StochasticActor | SoftActor]] = {
    "q": QActor,
    "stochastic": StochasticActor,
    "soft": SoftActor,
}


def blank_actor(saved: SavedActor, encoder: object = None) -> Actor:
    """An actor like the one that a checkpoint holds, with new weights.

    The caller supplies any `encoder`: importing the one that a checkpoint names would let it run code.
    """
    if saved.network["encoder"] and not encoder:
        raise ConfigError(
            f"This policy has a network of your own, {saved.network['encoder']}, and a checkpoint never runs "
            "code. Name it again, in marl.load_policy(path, encoder=...), as model_config.encoder, or "
            "with `marl export --encoder`."
        )
    architecture = saved.network | {"encoder": encoder if saved.network["encoder"] else None}
    return ACTORS[saved.kind](saved.group, architecture)


def restore_actor(saved: SavedActor, encoder: object = None) -> Actor:
    """The actor that a checkpoint holds. `encoder` is as for `blank_actor`."""
    actor = blank_actor(saved, encoder)
    try:
        load_weights(actor, saved.weights, "actor.")
    except ValueError as error:
        message = f"The saved weights of {saved.group.name!r} do not fit. {error}"
        raise ConfigError(message) from None
    actor.samples = saved.acting == "sampling"
    return actor

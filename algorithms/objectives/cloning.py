"""Behaviour cloning (Pomerleau 1991): the policy is fitted to the recorded actions."""

from torch import Tensor

from marl.algorithms.losses import masked_mean
from marl.algorithms.nn.actors import StochasticActor
from marl.algorithms.objectives.base import Loss, Objective
from marl.sampling.batch import Batch


class CloningObjective(Objective):
    """The negative log-likelihood of the recorded actions."""

    actor_class = StochasticActor
    follows_teachers = True  # an env with a teacher can be cloned, though only its recorded actions count

    def loss(self, actor: StochasticActor, rows: Batch[Tensor], env_steps: int = 0) -> Loss:
        """The mean of -log pi(a | o), over the agents that act in windows `[B, T, ...]`."""
        outputs, features = actor.network.with_features(rows)
        loss = cloning_loss(actor, outputs, rows)
        return self.with_extras((loss, {"cloning_loss": loss.detach()}), outputs, features, rows, env_steps)


def cloning_loss(actor: StochasticActor, outputs: Tensor, rows: Batch[Tensor]) -> Tensor:
    """The mean of -log pi(a | o) under the network's `outputs`, over the agents that act."""
    return -masked_mean(actor.likelihood(outputs, rows)[0], rows["acted"] & rows["present"])

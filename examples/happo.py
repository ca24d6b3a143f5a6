"""HAPPO (Kuba et al. 2022): agents take turns to improve, each allowing for those before it.

marl train examples/happo.yaml
"""

from torch import Tensor, nn

import marl
from marl.algorithms import parts


class Settings(parts.PPOSettings):
    share_weights: bool = False


class Objective(parts.MAPPOObjective):
    order: list[int]  # the agents whose turn has come, the present one last

    def parameter_groups(self, actor: nn.Module) -> list[parts.ParameterGroup]:
        networks = [] if self.settings.share_weights else actor.network.members
        self.agents = [parts.ParameterGroup(network.parameters()) for network in networks]
        return self.agents

    def begin_turn(self, order: list[int]) -> None:
        self.order = order
        for agent, group in enumerate(self.agents):
            group.frozen = agent != order[-1]  # or Adam's momentum would go on moving the others

    def policy_terms(self, log_ratio: Tensor, entropies: Tensor, rows: dict) -> tuple[Tensor, Tensor]:
        *earlier, agent = self.order
        acting = rows["acted"] & rows["present"]
        factor = log_ratio.detach().where(acting, 0)[..., earlier].sum(-1).exp()
        advantage, own = factor * rows["advantage"][..., agent], acting[..., agent]
        loss = parts.clipped_policy_loss(log_ratio[..., agent], advantage, own, self.settings.clip_param)
        return loss, parts.masked_mean(entropies[..., agent], own)


class Learner(parts.OnPolicyLearner):
    def fit(self, name: str, rows: dict) -> None:
        order = self.rng.permutation(rows["present"].shape[1]).tolist()
        for turn in range(len(order)):
            self.module[name].objective.begin_turn(order[: turn + 1])
            super().fit(name, rows)


HAPPO = marl.register_algorithm(
    "happo", based_on="mappo", settings=Settings, objective=Objective, learner=Learner
)

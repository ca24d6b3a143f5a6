"""Whole updates and their extras, worked out on paper. A 99 stands wherever a value must not count."""

import math

import pytest
import torch
from gymnasium import spaces
from harness import group_of

from marl.algorithms.losses import clipped_value_loss, td_loss, teammates_mean
from marl.algorithms.nn.actors import QActor, StochasticActor
from marl.algorithms.nn.critics import TwinCritic
from marl.algorithms.nn.soft_actor import SoftActor
from marl.algorithms.objectives.ppo import PPOObjective, off_policy_correction, reward_range, standardized
from marl.algorithms.objectives.q_learning import (
    QObjective,
    clipped_gap,
    shrunk_at_truncations,
    trace_correction,
)
from marl.algorithms.objectives.sac import SACObjective, temperature_loss
from marl.config.algorithm_settings import DQNSettings, PPOSettings, QMIXSettings, SACSettings
from marl.learning.optimizer import ModuleOptimizer

LOG2, LOG3 = math.log(2), math.log(3)


def column(*values):
    return torch.tensor(values)[None, :, None]


def answer(layer, *outputs):
    layer.weight.data.zero_()
    layer.bias.data = torch.tensor(outputs)


def two_steps(group, **changes):
    """A window in which every agent takes action 0 and the team earns 4, and then a step that terminates."""
    shape = (1, 2, len(group.agents))
    return {
        "obs": torch.zeros(*shape, 4),
        "pixels": torch.zeros(*shape, 0),
        "memory": torch.zeros(*shape, 0),
        "present": torch.ones(shape, dtype=torch.bool),
        "action_mask": torch.tensor(group.real_actions).repeat(1, 2, 1, 1, 1),
        "action": torch.zeros(*shape, 1, dtype=torch.int64),
        "reward": column(4.0, 99),
        "terminated": column(False, True),
        "acted": column(True, True),
    } | changes


def numbers(metrics):
    return {name: value.item() for name, value in metrics.items()}


def test_the_td_loss_on_paper():
    assert td_loss(column(3.0, -1, 99), column(1.0, 3, 0), column(True, True, False)) == (4 + 16) / 4


def test_the_clipped_value_loss_on_paper():
    # Moved too far towards its target; too far away from it; within the clip, but far from its target.
    value, target = column(3.0, -2, 0.5, 99).requires_grad_(), column(4.0, 4, 30.5, 0)
    loss = clipped_value_loss(value, column(0.0, 0, 0, 0), target, column(True, True, True, False), clip=1)
    assert loss.item() == pytest.approx((3**2 / 2 + 6**2 / 2 + 10 * (30 - 5)) / 3)
    assert torch.autograd.grad(loss, value)[0].flatten().tolist() == pytest.approx([0, -6 / 3, -10 / 3, 0])


@pytest.mark.parametrize(("clips", "error"), [(False, 1), (True, 2.75)])
def test_values_are_clipped_around_those_from_before_the_round(clips, error):
    plain = {"normalize_values": False, "normalize_rewards": False}
    settings = PPOSettings(gamma=0, clip_param=0.25, clip_value_loss=clips, **plain)
    actor = StochasticActor(group := group_of(spaces.Discrete(2), agents=1), settings.architecture())
    objective = PPOObjective(actor, group, settings)
    answer(objective.critic.head, 1.0)
    rows = objective.prepare(actor, {k: v[0] for k, v in two_steps(group, reward=column(4.0, 4)).items()})
    answer(objective.critic.head, 3.0)
    assert objective._value_loss(rows).item() == error**2 / 2


def test_the_teammates_mean_on_paper():
    assert teammates_mean(torch.tensor([2.0, 99, 6]), torch.tensor([True, False, True])).tolist() == [0, 4, 0]


def test_each_agents_gap_is_clipped_apart():
    agent_gaps = torch.tensor([[[0.5, 3], [4, 3], [0, 0], [-9, 2]]])
    assert clipped_gap(agent_gaps.clamp(min=0), agent_gaps, 1).tolist() == [
        [[0.5, 1], [1, 1], [0, 0], [0, 1]]
    ]
    doubled = clipped_gap(column(7.0, 14, 0, 4), agent_gaps, 1)  # as by a mixer with weights of 2
    assert doubled.flatten().tolist() == pytest.approx([3, 4, 0, 2])


def test_the_trace_correction_on_paper():
    found = trace_correction(column(99.0, 8, 99, 99), column(False, True, False), gamma=0.5, lambda_=0.25)
    assert found.flatten().tolist() == [0.5 * 0.25 * 8, 0, 0]


def test_values_after_a_truncation_shrink_to_each_agents_own_mean_on_paper():
    values = torch.tensor([[[1.0, 10], [3, 30], [10, 60]]])
    shrunk = shrunk_at_truncations(values, column(True, True, False), 0.25)
    assert shrunk.tolist() == [[[1, 10], [3, 30], [0.75 * 10 + 0.25 * 2, 0.75 * 60 + 0.25 * 20]]]


def test_the_q_loss_of_a_waiting_agent_and_its_metrics_on_paper():
    settings = DQNSettings(
        gamma=0.5, td_lambda=0, advantage_learning=0.25, advantage_clip=None, truncation_shrinkage=0
    )
    actor = QActor(group := group_of(spaces.Discrete(2), agents=2), settings.architecture())
    objective = QObjective(actor, group, settings)
    answer(actor.network.head, 1.0, 2), answer(objective.target_actor.network.head, 12.0, 20)
    answer(objective.waiting.head, 3.0, 99), answer(objective.target_waiting.head, 6.0, 99)
    actor.value_offset.fill_(100)
    present = torch.tensor([[[True, False]] * 2])
    loss, metrics = objective.loss(actor, two_steps(group, present=present, waited=(~present).int()))
    # The first agent's action is 8 worse than its best. The second borrows the first one's value of 20.
    errors = [4 + 0.5 * 120 - 0.25 * 8 - 101, 4 + 0.5 * (6 + 20 + 100) - 20 - 103]
    assert loss.item() == pytest.approx((errors[0] ** 2 + errors[1] ** 2) / 4)
    assert numbers(metrics) == pytest.approx(
        {"td_error": sum(errors) / 2, "q_mean": (101 + 2 + 103 + 20) / 2}
    )


@pytest.mark.parametrize(("is_offline", "gap"), [(False, 48), (True, 16)])
def test_offline_advantage_learning_counts_the_agents_gaps_and_not_the_mixers(is_offline, gap):
    settings = QMIXSettings(
        mixer="vdn", gamma=0, advantage_learning=0.25, advantage_clip=None, truncation_shrinkage=0
    )
    actor = QActor(group := group_of(spaces.Discrete(2), agents=2), settings.architecture())
    objective = QObjective(actor, group, settings)
    objective.is_offline = is_offline
    objective.target_mixer.register_forward_hook(lambda mixer, inputs, total: 3 * total)
    answer(actor.network.head, 1.0, 2), answer(objective.target_actor.network.head, 12.0, 20)
    _, metrics = objective.loss(actor, two_steps(group))
    assert metrics["td_error"].item() == pytest.approx(4 - 0.25 * gap - 2)


def test_the_value_offset_follows_the_td_error_on_paper():
    actor = QActor(group := group_of(spaces.Discrete(2)), DQNSettings().architecture())
    objective = QObjective(actor, group, DQNSettings())
    answer(actor.network.head, 8.0, 4), answer(objective.average_actor.network.head, 0.0, 0)
    objective.after_update(actor, torch.tensor(10.0), objective.averaging_rate(updates=29))
    assert actor.value_offset.item() == pytest.approx(3)
    assert objective.average_actor.network.head.bias.tolist() == [2, 1]  # 10 / (29 + 11) of the way


class LinearCritic(torch.nn.Module):
    """Q_i(a) = biases[i] + weights . a"""

    def __init__(self, weights, biases):
        super().__init__()
        self.weights, self.biases = torch.tensor(weights), torch.tensor(biases)

    def encode(self, rows):
        return rows["obs"]

    def forward(self, encoded, action, frozen=False):
        return torch.stack([bias + action.flatten(-3) @ self.weights for bias in self.biases])

    def of_each_option(self, encoded, action, entries, twins):
        return (self.biases[:twins].min() + self.weights).expand(*entries.shape, -1)


def sac(space, outputs, weights, target_weights, agents=1, **settings):
    settings = SACSettings(gamma=0.5, choice_entropy=0.4, value_entropy=-1, **settings)
    actor = SoftActor(group := group_of(space, agents), settings.architecture())
    objective = SACObjective(actor, group, settings)
    objective.critic, objective.target_critic = (
        LinearCritic(weights, [1, 0]),
        LinearCritic(target_weights, [3, 1]),
    )
    answer(actor.network.head, *outputs)
    actor.value_offset.fill_(10)
    objective.log_alpha.data = torch.tensor([LOG2, LOG3])  # the temperatures are 0.2 and 0.3
    return actor, objective, group


def test_the_sac_loss_of_a_choice_on_paper():
    actor, objective, group = sac(spaces.Discrete(2), [0, LOG3], [2.0, 6], [99.0, 20])
    # The probabilities are 1/4 and 3/4, so noise of 0.5 draws the second option.
    loss, metrics = objective.loss(actor, two_steps(group, noise=torch.full((1, 2, 1, 1), 0.5)))
    target, entropy = 4 + 0.5 * (21 + 10), -0.25 * math.log(0.25) - 0.75 * math.log(0.75)
    critic = ((13 - target) ** 2 + (12 - target) ** 2) / 2
    policy, temperature = -0.2 * entropy - 0.75 * (6 - 2), LOG2 * (entropy - 0.4 * LOG2)
    assert loss.item() == pytest.approx(critic + policy + temperature)
    wanted = {
        "q_mean": 12.5,
        "td_error": target - 12.5,
        "critic_loss": critic,
        "entropy": entropy,
        "alpha": 0.2,
    }
    assert numbers(metrics) == pytest.approx(wanted)


def test_the_sac_loss_of_a_continuous_value_on_paper():
    actor, objective, group = sac(spaces.Box(-1, 1, (1,)), [0.5, math.atanh(1 / 3) - 0.7], [2.0], [20.0])
    # The mean is 0.5 and the log standard deviation -1. The noise is one standard deviation.
    noise, taken = torch.special.ndtr(torch.ones(1, 2, 1, 1)), torch.full((1, 2, 1, 1), -0.5)
    loss, metrics = objective.loss(actor, two_steps(group, noise=noise, action=taken))
    action = math.tanh(0.5 + math.exp(-1))
    log_density = -0.5 - math.log(2 * math.pi) / 2 + 1 - math.log(1 - action**2)
    target = 4 + 0.5 * (1 + 20 * action + 10)
    critic = ((10 - target) ** 2 + (9 - target) ** 2) / 2
    policy, temperature = 0.3 * log_density - 2 * action, LOG3 * (-log_density + 1)
    assert loss.item() == pytest.approx(critic + policy + temperature, rel=1e-5)
    assert metrics["entropy"].item() == pytest.approx(-log_density, rel=1e-5)


def soft_target(space, outputs, options, n_step, **changes):
    """The target of two agents that earn 4 and then 8, where the lower target critic is always 11."""
    weights = [0.0] * 2 * options
    actor, objective, group = sac(space, outputs, weights, weights, 2, n_step=n_step, entropy_in_target=True)
    rows = {name: each[:, [0, 0, 0]] for name, each in two_steps(group).items()}
    rows |= {
        "reward": column(4.0, 8, 99),
        "noise": torch.special.ndtr(torch.ones(1, 3, 2, group.action_width)),
    }
    rows = {name: each[:, : n_step + 1] for name, each in (rows | changes).items()}
    return objective._critic_target(actor, rows).item()


@pytest.mark.parametrize(
    ("n_step", "changes", "expected"),
    [
        (1, {}, 4 + 0.5 * (0.2 * (LOG3 + LOG2) + 11)),
        (2, {}, 4 + 0.5 * (0.2 * (LOG3 + LOG2) + 8) + 0.25 * (0.2 * LOG3 + 11)),
        (2, {"terminated": column(True, False, False)}, 4),
        (2, {"terminated": column(False, True, False)}, 4 + 0.5 * (0.2 * (LOG3 + LOG2) + 8)),
        (2, {"acted": column(True, False, True)}, 4 + 0.5 * (0.2 * (LOG3 + LOG2) + 11)),  # a truncation
    ],
)
def test_the_entropy_of_choices_in_the_sac_target_on_paper(n_step, changes, expected):
    # The policy is uniform. The second agent has two legal options at the second step, and is then absent.
    legal, present = torch.ones(1, 3, 2, 1, 3, dtype=torch.bool), torch.ones(1, 3, 2, dtype=torch.bool)
    legal[0, 1, 1, 0, 0] = present[0, 2, 1] = False
    changes = changes | {"action_mask": legal, "present": present}
    assert soft_target(spaces.Discrete(3), [0.0, 0, 0], 3, n_step, **changes) == pytest.approx(expected)


@pytest.mark.parametrize("choices", [0, 1])
def test_the_entropy_of_continuous_values_in_the_sac_target_on_paper(choices):
    # The mean is 0.5 and the log standard deviation -1. The noise is one standard deviation.
    box, outputs = spaces.Box(-1, 1, (1,)), [0.5, math.atanh(1 / 3) - 0.7]
    log_density = -0.5 - math.log(2 * math.pi) / 2 + 1 - math.log(1 - math.tanh(0.5 + math.exp(-1)) ** 2)
    space, options = box, 1
    if choices:  # a fair coin too, which has the other temperature
        space, options, outputs = spaces.Tuple([box, spaces.Discrete(2)]), 4, [0, 0, 99, 0.5, 99, outputs[1]]
    present = torch.tensor([[[True, True], [True, True], [True, False]]])
    bonus = -0.3 * log_density + choices * 0.2 * LOG2
    expected = 4 + 0.5 * (2 * bonus + 8) + 0.25 * (bonus + 11)
    assert soft_target(space, outputs, options, 2, present=present) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("choice_critic", "gap"), [("first", 4), ("min", -1)])
def test_the_discrete_actor_follows_the_critic_that_is_asked_for(choice_critic, gap):
    actor, objective, group = sac(
        spaces.Discrete(2), [0.0, 0], [0.0, 0], [0.0, 0], choice_critic=choice_critic
    )
    twins = torch.tensor([[2.0, 6], [3, 1]])
    objective.critic.of_each_option = lambda *arguments: twins[: arguments[-1]].amin(0)[None, None]
    objective.loss(actor, two_steps(group, noise=torch.full((1, 2, 1, 1), 0.5)))[0].backward()
    assert actor.network.head.bias.grad.tolist() == pytest.approx([gap / 4, -gap / 4])


@pytest.mark.parametrize(("alpha_lr", "rate"), [(None, 0.3), (0.2, 0.2), (0, 0)])
def test_the_temperatures_first_value_and_learning_rate(alpha_lr, rate):
    settings = {"initial_alpha": 2, "lr": 0.1, "alpha_lr": alpha_lr}
    actor, objective, _ = sac(spaces.Discrete(2), [0.0, 0], [], [], **settings)
    optimizer = ModuleOptimizer(objective, objective.parameter_groups(actor), objective.settings, 1e-8)
    optimizer.begin_round(0)
    optimizer.step(objective.log_alpha.sum())
    assert objective._alpha().tolist() == pytest.approx([4 * math.exp(-rate), 6 * math.exp(-rate)])


def test_the_temperature_loss_on_paper():
    # Within the bounds; beyond one and pushed further; beyond one and pulled back.
    assert temperature_loss(torch.tensor([-2.0, -9, -9]), torch.tensor([3.0, 99, -1])) == -6 + 9


@pytest.mark.parametrize("twins", [1, 2])
def test_the_critic_values_each_option_as_it_would_the_changed_action(twins):
    torch.manual_seed(0)
    critic = TwinCritic(group_of(spaces.Discrete(3), agents=2), SACSettings().architecture())
    encoded, options = torch.randn(1, critic.first.out_features), torch.eye(3)
    critic.biases[-1].data[0] = 1  # so that the second twin is the lower
    found = critic.of_each_option(encoded, options[[2, 0]].view(1, 2, 1, 3), torch.tensor([[1]]), twins)
    wanted = [critic(encoded, options[[2, each]].view(1, 2, 1, 3))[twins - 1].item() for each in range(3)]
    assert found.flatten().tolist() == pytest.approx(wanted, abs=1e-6)


def test_the_off_policy_correction_on_paper():
    trace, weight = off_policy_correction(torch.tensor([[3.0, 0.5], [0.5, 0.25], [1, 1.5]]).log())
    assert trace[:2].flatten().tolist() == pytest.approx([0.125, 1])  # of the next row's joint action
    assert weight.flatten().tolist() == pytest.approx([2, 0.5, 0.5, 0.25, 1, 1.5])


def test_standardised_advantages_and_their_floor_on_paper():
    advantage, mask = torch.tensor([1.0, 5, 99]), torch.tensor([True, True, False])
    assert standardized(advantage, mask, torch.tensor(0.5))[:2].tolist() == pytest.approx([-1, 1])
    assert standardized(advantage, mask, torch.tensor(8.0))[:2].tolist() == pytest.approx([-0.25, 0.25])
    rewards = torch.tensor([[7, 7.25, 99], [7, 7, 99], [1, 7, 99]])
    assert [reward_range(each, mask).item() for each in rewards] == [0.25, 1, 1]


def test_ppos_advantages_on_paper():
    settings = PPOSettings(gamma=0.5, lambda_=0.5, normalize_values=False, normalize_rewards=False)
    actor = StochasticActor(group := group_of(spaces.Discrete(2), agents=1), settings.architecture())
    objective = PPOObjective(actor, group, settings)
    objective._value = lambda rows: torch.tensor([[9.0], [2]])
    rows = objective.prepare(actor, {k: v[0] for k, v in two_steps(group, reward=column(4.0, 4)).items()})
    # The first return is the higher, but falls short of its value.
    assert rows["target"].flatten().tolist() == [4 + 0.5 * (0.5 * 2 + 0.5 * 4), 4]
    assert rows["advantage"].flatten().tolist() == pytest.approx([-1, 1])


def test_a_teachers_share_of_the_ppo_loss_on_paper():
    group = group_of(
        spaces.Discrete(2), agents=1, targets={"price": {"size": 2, "loss": "cost", "weight": 1}}
    )
    settings = PPOSettings(teacher_share=0.25, entropy_coeff=0, vf_loss_coeff=0)
    objective = PPOObjective(actor := StochasticActor(group, settings.architecture()), group, settings)
    answer(actor.network.head, 0, LOG3)
    rows = two_steps(
        group, log_prob=torch.full((1, 2, 1), math.log(0.25)), targets=torch.tensor([[[[7.0, 3]]] * 2])
    )
    rows = {k: v[None] for k, v in objective.prepare(actor, {k: v[0] for k, v in rows.items()}).items()}
    loss, _ = objective.loss(actor, rows | {"advantage": column(2.0, 4)})
    # Centred and scaled, the costs are 1 and -1.
    assert loss.item() == pytest.approx(0.75 * -3 + 0.25 * (0.25 - 0.75))


def test_auxiliary_and_extra_losses_on_paper():
    targets = {"depth": {"size": 1, "loss": "squared", "weight": 2}}
    group, network = group_of(spaces.Discrete(2), agents=1, targets=targets), {"feedback": ["depth"]}
    settings = PPOSettings.check(
        {
            "auxiliary_loss_coeff": 0.5,
            "model_config": network,
            "extra_loss": lambda outputs, _: {"own": outputs},
        }
    )
    objective = PPOObjective(actor := StochasticActor(group, settings.architecture()), group, settings)
    objective.auxiliary.predict = actor.network.predictions
    answer(objective.auxiliary.layers[-1], 1.0), answer(actor.network.feedback.predict[-1], 2.0)
    rows = two_steps(group, targets=column(4.0, math.nan)[..., None])
    own, features = torch.tensor(7.0, requires_grad=True), actor.network.with_features(rows)[1]
    loss, metrics = objective.with_extras((torch.tensor(100.0), {}), own, features, rows, 0)
    assert numbers(metrics) == {"auxiliary_depth": 9, "feedback_loss": 4, "own": 7}
    assert loss.item() == 100 + 0.5 * (2 * 9 + 4) + 7

import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from harness import group_of
from hypothesis import given
from hypothesis import strategies as st
from losses import CASES, KINDS, loss_on

from marl.algorithms.losses import clipped_policy_loss, lambda_returns, mixture_loss, n_step_returns
from marl.algorithms.nn.actors import QActor, StochasticActor
from marl.algorithms.nn.mixers import Mixer, MonotonicMixer, SumMixer
from marl.algorithms.nn.normalizers import Normalizer, RewardScale
from marl.algorithms.objectives.ppo import PPOObjective
from marl.algorithms.objectives.q_learning import QObjective
from marl.config.algorithm_settings import PPOSettings, QMIXSettings, QSettings
from marl.sampling.acting import Exploration, NoiseGenerator, Request, act_together


def column(*values):
    return torch.tensor(values)[None, :, None]


def test_lambda_returns_on_paper():
    # Two steps that terminate; one cut short, and its last observation; one at the end of the data.
    reward, next_value = column(1.0, 2, 3, 99, 4), column(10.0, 99, 20, 99, 30)
    terminated, acted = column(False, True, False, False, False), column(True, True, True, False, True)
    returns = lambda_returns(reward, terminated, acted, next_value, gamma=0.5, lambda_=0.25)
    assert returns.flatten().tolist() == [1 + 0.5 * (0.75 * 10 + 0.25 * 2), 2, 3 + 0.5 * 20, 0, 4 + 0.5 * 30]


def test_n_step_returns_on_paper():
    # Three steps that terminate; one cut short, and its last observation; one at the end of the data.
    reward, next_value = column(1.0, 2, 4, 3, 99, 4), column(99.0, 40, 99, 20, 99, 30)
    terminated, acted = column(0, 0, 1, 0, 0, 0).bool(), column(1, 1, 1, 1, 0, 1).bool()
    returns = n_step_returns(reward, terminated, acted, next_value, gamma=0.5, steps=2)
    assert returns.flatten().tolist() == [
        1 + 0.5 * 2 + 0.25 * 40,
        2 + 0.5 * 4,
        4,
        3 + 0.5 * 20,
        0,
        4 + 0.5 * 30,
    ]


NUMBER, SHARE = st.floats(-10, 10, width=32), st.floats(0, 1)
# Each step's reward, whether it terminated, whether it acted, and the next value.
STEPS = st.lists(
    st.tuples(NUMBER, st.sampled_from([0, 0, 0, 1]), st.sampled_from([1, 1, 1, 0]), NUMBER),
    min_size=1,
    max_size=70,
)


def summed(steps, start, gamma, count):
    """The n-step return by its definition."""
    total = 0
    for ahead, (reward, terminated, _, value) in enumerate(steps[start:]):
        total += gamma**ahead * reward
        if terminated:
            return total
        if ahead + 1 == count or start + ahead + 1 == len(steps) or not steps[start + ahead + 1][2]:
            return total + gamma ** (ahead + 1) * value


@given(STEPS, SHARE, SHARE, st.integers(1, 6))
def test_returns_match_their_definitions(steps, gamma, lambda_, count):
    reward, terminated, acted, value = (column(*each) for each in zip(*steps, strict=True))
    arguments = (reward, terminated.bool(), acted.bool(), value, gamma)
    n_step, mixed = n_step_returns(*arguments, count).flatten(), lambda_returns(*arguments, lambda_).flatten()
    last = len(steps)
    for time in (time for time in range(last) if steps[time][2]):
        assert n_step[time].item() == pytest.approx(summed(steps, time, gamma, count), abs=1e-3)
        # The lambda return is a geometric mix of all the n-step returns.
        weights = [(1 - lambda_) * lambda_**n for n in range(last - 1)] + [lambda_ ** (last - 1)]
        mix = sum(weight * summed(steps, time, gamma, n + 1) for n, weight in enumerate(weights))
        assert mixed[time].item() == pytest.approx(mix, abs=1e-3)


def test_the_clipped_loss_on_paper():
    log_ratio = torch.tensor([math.log(2), math.log(2), math.log(0.5), 99])
    loss = clipped_policy_loss(
        log_ratio, torch.tensor([1.0, -1, -1, 99]), torch.tensor([True, True, True, False]), 0.2
    )
    assert loss.item() == pytest.approx(-(1.2 - 2 - 0.8) / 3)


def answer(network, *outputs):
    network.head.weight.data.zero_()
    network.head.bias.data = torch.tensor(outputs)


def two_steps(**changes):
    """Of two agents. The first takes action 1 and the second action 2; the team earns 1."""
    mask = torch.ones(1, 2, 2, 1, 3, dtype=torch.bool)
    mask[0, 1, 0, 0, 2] = False  # the first agent's best next action is illegal
    return {
        "obs": torch.zeros(1, 2, 2, 4),
        "pixels": torch.zeros(1, 2, 2, 0),
        "memory": torch.zeros(1, 2, 2, 0),
        "present": torch.ones(1, 2, 2, dtype=torch.bool),
        "action_mask": mask,
        "action": torch.tensor([[[[1], [2]], [[0], [0]]]]),
        "reward": column(1.0, 99),
        "terminated": column(False, True),
        "acted": column(True, True),
    } | changes


@pytest.mark.parametrize(
    ("mixer", "double_q", "reward", "expected"),
    [
        (SumMixer(), True, [1], (2 + 3 - (1 + 0.5 * (10 + 20))) ** 2 / 2),
        (SumMixer(), False, [1], (2 + 3 - (1 + 0.5 * (30 + 30))) ** 2 / 2),
        (Mixer(), True, [1], ((2 - (1 + 0.5 * 10)) ** 2 + (3 - (1 + 0.5 * 20)) ** 2) / 4),
        (Mixer(), True, [1, 7], ((2 - (1 + 0.5 * 10)) ** 2 + (3 - (7 + 0.5 * 20)) ** 2) / 4),
    ],
)
def test_the_q_loss_on_paper(mixer, double_q, reward, expected):
    settings = QSettings(gamma=0.5, double_q=double_q, advantage_learning=0)
    actor = QActor(group := group_of(spaces.Discrete(3), agents=2), settings.architecture())
    objective = QObjective(actor, group, settings, mixer)
    answer(actor.network, 1.0, 2, 3), answer(objective.target_actor.network, 30.0, 10, 20)
    rows = two_steps(reward=torch.tensor([[reward, [99.0] * len(reward)]]))
    assert objective.loss(actor, rows)[0].item() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("skip", "value", "later"),
    [
        (False, 3 * (2 * 2 + 3 + 1) + 4, 3 * (2 * 10 + 20 + 1) + 4),
        (True, 2 + 3 + 3 * (2 * 2 + 3 + 1) / 8 + 4, 10 + 20 + 3 * (2 * 10 + 20 + 1) / 8 + 4),
    ],
)
def test_the_qmix_loss_on_paper(skip, value, later):
    settings = QMIXSettings(gamma=0.5, mixing_embed_dim=1, advantage_learning=0, mixer_skip=skip)
    group = group_of(spaces.Discrete(3), agents=2)
    actor, mixer = QActor(group, settings.architecture()), MonotonicMixer(group, settings.architecture())
    layers = (mixer.first_weights, mixer.from_state, mixer.last_weights, mixer.last_bias)
    for layer, outputs in zip(layers, ([-2.0, 1], [1.0, *[9] * 6], [-3.0], [4.0]), strict=True):
        layer.weight.data.zero_()
        layer.bias.data = torch.tensor(outputs)
    objective = QObjective(actor, group, settings, mixer)
    answer(actor.network, 1.0, 2, 3), answer(objective.target_actor.network, 30.0, 10, 20)
    rows = two_steps(state=torch.zeros(1, 2, 5), state_pixels=torch.zeros(1, 2, 0))
    assert objective.loss(actor, rows)[0].item() == pytest.approx((value - (1 + 0.5 * later)) ** 2 / 2)


@pytest.mark.parametrize(
    ("corrects", "clip", "penalty", "regret"),
    [(False, None, 0.75 * 8, 0), (True, None, 0.75 * 8, 2), (True, 9, 0.75 * 8, 2), (True, 4, 0.75 * 4, 5)],
)
def test_the_advantage_penalty_corrected_traces_and_the_offset_on_paper(corrects, clip, penalty, regret):
    settings = QSettings(
        gamma=0.5, td_lambda=0.5, advantage_learning=0.75, advantage_clip=clip, correct_traces=corrects
    )
    actor = QActor(group := group_of(spaces.Discrete(2), agents=1), settings.architecture())
    objective = QObjective(actor, group, settings, Mixer())
    answer(actor.network, 1.0, 2), answer(objective.target_actor.network, 12.0, 20)
    actor.value_offset += 100
    rows = {
        "obs": torch.zeros(1, 3, 1, 4),
        "pixels": torch.zeros(1, 3, 1, 0),
        "memory": torch.zeros(1, 3, 1, 0),
        "present": torch.ones(1, 3, 1, dtype=torch.bool),
        "action_mask": torch.ones(1, 3, 1, 1, 2, dtype=torch.bool),
        "action": torch.tensor([1, 0, 0]).view(1, 3, 1, 1),  # the best, then one that gives up 8
        "reward": column(1.0, 2, 99),
        "terminated": column(False, False, True),
        "acted": column(True, True, True),
    }
    second = 2 + 0.5 * 120
    first = 1 + 0.5 * (0.5 * 120 + 0.5 * (second + regret))
    expected = ((102 - first) ** 2 + (101 - (second - penalty)) ** 2) / 4
    assert objective.loss(actor, rows)[0].item() == pytest.approx(expected)


def test_reported_values_have_their_true_gaps_offset_and_unit():
    actor = QActor(group_of(spaces.Discrete(2)), QSettings().architecture())
    actor.value_offset.fill_(10), actor.advantage_learning.fill_(0.75), actor.reward_scale.size.fill_(2)
    assert actor.true_values(torch.tensor([-5.0, 3]), offset_share=0.5).tolist() == [2 * (1 + 5), 2 * (3 + 5)]
    actor.advantage_clip.fill_(4)
    assert actor.true_values(torch.tensor([-5.0, 1, 3]), offset_share=0).tolist() == [2 * -2, 2 * 2.5, 2 * 3]


def test_a_dueling_head_centres_on_the_legal_actions():
    actor = QActor(group_of(spaces.Discrete(3), agents=2), QSettings(dueling=True).architecture())
    answer(actor.network, 1.0, 3, 98, 10)
    rows = two_steps()
    masked, free = actor.scores(actor.network(rows), rows)[0, 1, :, 0].tolist()
    assert masked[:2] == [9, 11] and masked[2] < -1e9 and free == [-23, -21, 74]


@pytest.mark.parametrize(("tau", "expected"), [(1, 8), (0.25, 2)])
def test_hard_and_soft_target_updates(tau, expected):
    actor = QActor(group := group_of(spaces.Discrete(1)), QSettings().architecture())
    objective = QObjective(actor, group, QSettings(), Mixer())
    answer(actor.network, 8.0), answer(objective.target_actor.network, 0.0)
    objective.update_targets(tau)
    assert objective.target_actor.network.head.bias.item() == expected


def test_the_ppo_loss_on_paper():
    settings = PPOSettings(
        gamma=0.5,
        lambda_=0.5,
        entropy_coeff=[[0, 0.3], [20, 0.1]],
        normalize_values=False,
        normalize_rewards=False,
    )
    group = group_of(spaces.Discrete(3), agents=2)
    actor = StochasticActor(group, settings.architecture())
    objective = PPOObjective(actor, group, settings)
    answer(actor.network, 0.0, 0, 0), answer(objective.critic, 4.0)
    # Every action had probability 1/3. Now the masked agent's second has 1/2.
    rows = two_steps(reward=column(1.0, 2), log_prob=torch.full((1, 2, 2), -math.log(3)))
    rows = objective.prepare(actor, {name: each[0] for name, each in rows.items()})
    returns = [1 + 0.5 * (0.5 * 4 + 0.5 * 2), 2]
    assert rows["target"].tolist() == [[each] * 2 for each in returns]
    assert rows["advantage"].flatten().tolist() == pytest.approx([1, 1, -1, -1])
    policy, entropy = -(1 + 1 - 1.5 - 1) / 4, (3 * math.log(3) + math.log(2)) / 4
    value = ((4 - 2.5) ** 2 + (4 - 2) ** 2) / 4
    loss, _ = objective.loss(actor, {name: each[None] for name, each in rows.items()}, env_steps=10)
    assert loss.item() == pytest.approx(policy - 0.2 * entropy + value)


def test_a_trace_is_cut_where_the_present_policy_would_less_often_act_so():
    settings = PPOSettings(gamma=0.5, lambda_=0.5, normalize_values=False, normalize_rewards=False)
    group = group_of(spaces.Discrete(3), agents=2)
    actor = StochasticActor(group, settings.architecture())
    objective = PPOObjective(actor, group, settings)
    answer(actor.network, 0.0, 0, 0), answer(objective.critic, 4.0)
    # The second step's actions each had a probability of 1/2. Now they have 1/2 and 1/3.
    rows = two_steps(reward=column(1.0, 2), log_prob=torch.full((1, 2, 2), math.log(0.5)))
    rows = objective.prepare(actor, {name: each[0] for name, each in rows.items()}, stale=True)
    decay = 0.5 * 2 / 3
    assert rows["target"][:, 0].tolist() == pytest.approx([1 + 0.5 * ((1 - decay) * 4 + decay * 2), 2])


@pytest.mark.parametrize("kind", [kind for kind in KINDS if "ppo" in kind])
def test_the_learner_finds_the_probabilities_that_the_runner_acted_with(kind):
    _, actor, stream = loss_on("cpu", kind, recurrent=True)
    for parameter in actor.parameters():
        parameter.data.normal_(0, 0.2)
    stream["fresh"][:], stream["acted"][:] = False, True
    memory, explore = stream["memory"][:1], Exploration(np.random.default_rng(0), 0)
    for time in range(len(stream["acted"])):
        now = {name: rows[time : time + 1] for name, rows in stream.items()}
        ((now["action"][:], memory, columns),) = act_together([Request(actor, now, memory, explore)])
        now["log_prob"][:] = columns["log_prob"]
    window = {name: torch.tensor(rows[None]) for name, rows in stream.items()}
    found, _ = actor.likelihood(actor.network(window), window)
    present = stream["present"]
    np.testing.assert_allclose(found.detach()[0].numpy()[present], stream["log_prob"][present], atol=1e-3)


def test_the_mixture_loss_on_paper():
    # Weights of 1/4 and 3/4. The first hits the target with sigma 1; the second is 2 off, with sigma 2.
    components = torch.tensor([[0, 5, 99, 0, 9], [math.log(3), 7, 99, math.log(2), 9]]).expand(2, 2, 5)
    target, mask = torch.tensor([[5.0, 0], [0, 0]]), torch.tensor([[True, False], [False, False]])
    density = (0.25 + 0.75 * math.exp(-0.5) / 2) / math.sqrt(2 * math.pi)
    assert mixture_loss(components, target, mask).item() == pytest.approx(-math.log(density))


def test_the_mixer_is_monotonic_and_uses_the_state():
    torch.manual_seed(0)
    values, state = torch.randn(50, 2, 3, requires_grad=True), torch.randn(50, 2, 5)
    mixer = MonotonicMixer(group_of(spaces.Discrete(2)), QMIXSettings().architecture())
    rows = {"state": state, "state_pixels": state[..., :0], "present": torch.ones(50, 2, 3, dtype=torch.bool)}
    total = mixer(values, rows)
    total.sum().backward()
    assert (values.grad > 0).all()
    assert not total.allclose(mixer(values, rows | {"state": -state}))


@pytest.mark.parametrize(("kind", "recurrent"), CASES)
class TestEveryLoss:
    def test_runs_on_the_meta_device(self, kind, recurrent):
        """A tensor that is made on the wrong device cannot be combined with the others."""
        loss, actor, _ = loss_on("meta", kind, recurrent)
        assert loss.is_meta and all(parameter.grad.is_meta for parameter in actor.parameters())

    def test_ignores_garbage_in_absent_agents_and_padding(self, kind, recurrent):
        def spoil(stream):
            unused = ~stream["present"] | ~stream["acted"]
            stream["obs"][~stream["present"]], stream["pixels"][~stream["present"]] = 1e6, 255
            stream["action_mask"][~stream["present"]] = False
            stream["action"][unused], stream["log_prob"][unused] = 77, 1e6
            stream["reward"][~stream["acted"]] = 1e6

        assert loss_on("cpu", kind, recurrent, spoil)[0].item() == loss_on("cpu", kind, recurrent)[0].item()


def test_the_normaliser_matches_the_whole_data():
    data, normalizer = (
        np.random.default_rng(0).normal(1000, [0.01, 5, 0], (90, 3)).astype(np.float32),
        Normalizer(3),
    )
    counted = np.arange(90) % 3 > 0
    for part in np.split(np.arange(90), [10, 11]):
        normalizer.update(torch.tensor(data[part]), torch.tensor(counted[part, None]))
    np.testing.assert_allclose(normalizer.mean, data[counted].mean(0), rtol=1e-6)
    np.testing.assert_allclose(normalizer.variance, data[counted].var(0), rtol=0.02)
    np.testing.assert_allclose(normalizer(torch.tensor(data[counted])).std(0), [1, 1, 0], atol=0.05)


def test_rare_rewards_are_scaled_by_their_own_size():
    scale, counted = RewardScale(), torch.tensor([True] * 99 + [False])
    for reward in (0, 1, -7):
        scale.update(torch.tensor([reward, *[0.0] * 98, 99]), counted)
    assert scale(torch.tensor(10.0)).item() == pytest.approx(2)


def test_a_temperature_draws_legal_actions_from_a_softmax():
    settings = QSettings(epsilon=0.0, temperature=0.5, advantage_learning=0.5)
    actor = QActor(group_of(spaces.Discrete(3)), settings.architecture())
    actor.settings = settings
    scores = torch.tensor([0, math.log(3), 99]).repeat(4000, 1, 1, 1)  # twice the true gap
    mask = torch.tensor([True, True, False]).repeat(4000, 1, 1, 1)
    explored, _ = actor.choose(scores, mask, NoiseGenerator(np.random.default_rng(0)))
    assert np.bincount(explored.ravel(), minlength=3) / 4000 == pytest.approx([0.25, 0.75, 0], abs=0.03)
    assert (actor.choose(scores, mask, None)[0] == 1).all()

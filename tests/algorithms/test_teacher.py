"""Learning from an env's teacher, and feeding predictions back into the policy."""

import numpy as np
import pytest
import torch
from fakes import Spotting
from harness import built, config_for

import marl
from marl.algorithms.losses import expected_cost
from marl.errors import ConfigError


class Taught(Spotting):
    """Its teacher prices the wrong answers, or with `late`, does so one step afterwards."""

    def __init__(self, target=None, late=False, pay=1.0):
        super().__init__(things=1, targets={"price": {"size": 4, "loss": "cost", **(target or {})}}, pay=pay)
        self.late = late

    def step(self, actions):
        prices = {agent: 1 - np.eye(4)[answer] for agent, answer in self.answers.items()}
        if self.late:
            prices, self.owed = self.owed if self.time else {}, prices
        *rest, _ = super().step(actions)
        return *rest, {agent: {"targets": {"price": price}} for agent, price in prices.items()}


def config(env=Taught, algorithm="ppo", **settings):
    return config_for(algorithm, env, num_envs_per_env_runner=8, lr=3e-3, **settings)


def right_answers(trained):
    """How many of the four cues its saved policy answers."""
    policy, right = marl.load_policy(trained.save_to_path("saved")), 0
    for cue in range(4):
        seen = {"own": np.zeros(1), "things": np.array([[*np.eye(4)[cue], 1]])}
        policy.reset()
        right += policy.act({"agent_0": seen, "agent_1": seen})["agent_0"] == cue
    return right


def test_expected_cost_on_paper():
    scores = torch.tensor([[[[[0.0, np.log(3)], [5, 5]], [[9, 0], [9, 0]]]]])
    costs = torch.tensor([[[[[4.0, 8], [1, 3]], [[99, 99], [99, 99]]]]])
    assert expected_cost(scores, costs, torch.tensor([[[True, False]]])).item() == pytest.approx(7 + 2)


@pytest.mark.parametrize(
    ("settings", "env_config", "learns"),
    [
        ({"teacher_share": 1}, {}, True),
        ({}, {}, True),
        ({"teacher_share": 0}, {}, False),
        ({"teacher_share": 1}, {"late": True, "target": {"discount": 0.9}}, True),
    ],
)
def test_with_no_reward_a_policy_learns_what_the_teacher_prices(settings, env_config, learns):
    with built(config(env_config={"pay": 0.0, **env_config}, **settings)) as trained:
        for _ in range(3):
            trained.train()
        assert (right_answers(trained) == 4) == learns


@pytest.mark.parametrize("settings", [{"recurrent": True}, {"share_weights": False}])
def test_the_policy_reads_predictions_that_only_their_own_loss_trains(settings):
    env_config = {"things": 1, "targets": {"answer": {"size": 4, "loss": "squared"}}}
    model = {"model_config": {"feedback": "answer"}, "auxiliary_loss_coeff": 1}
    with built(config(Spotting, env_config=env_config, **model, **settings)) as trained:
        losses = [trained.train()["learners"]["default_policy"]["feedback_loss"] for _ in range(5)]
        assert losses[-1] < 0.2 and right_answers(trained) == 4  # blind to the observation, the loss is 1


def test_feedback_changes_the_outputs_and_takes_no_gradient_from_them():
    from marl.algorithms.nn.networks import Feedback

    layer, features = Feedback(8, 2), torch.randn(5, 8)
    (before := layer(features)).sum().backward()
    assert layer.predict[-1].bias.grad is None
    layer.predict[-1].bias.data += 1
    assert not torch.allclose(layer(features), before)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"algorithm": "vdn"}, "auxiliary_targets.price has `loss: cost`, which only ppo and mappo support"),
        ({"env_config": {"target": {"size": 3}}}, "price.size must be 4"),
        ({"env_config": {"target": {"loss": "squared", "discount": 0.5}}}, "`discount` needs `loss: cost`"),
        ({"env": Spotting, "teacher_share": 0.5}, "teacher_share needs an env"),
        ({"model_config": {"feedback": ["price"]}}, "names 'price', but .* to predict are: none"),
    ],
)
def test_what_cannot_be_learned_is_refused(settings, cause):
    with pytest.raises(marl.errors.MarlError, match=cause) as caught, built(config(**settings)):
        pass
    assert isinstance(caught.value, ConfigError) or "auxiliary_targets" in str(caught.value)

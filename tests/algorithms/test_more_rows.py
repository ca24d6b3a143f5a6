"""A Sequence that is too long costs its episode, and `max_observed_rows` can be raised."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from harness import built, config_for, lines, marl_says
from pettingzoo import ParallelEnv

import marl
from marl.errors import ConfigError
from marl.runs.checkpoint import Checkpoint

POINT = spaces.Box(0, 1, (2,))
PEOPLE = spaces.Sequence(POINT, stack=True)
SMALL = {"min_sample_timesteps_per_iteration": 64, "num_envs_per_env_runner": 2, "max_observed_rows": 3}
REPLAY = {
    "num_steps_sampled_before_learning_starts": 16,
    "train_batch_size_per_learner": 64,
    "training_intensity": 2,
}
ROUNDS = {"train_batch_size_per_learner": 64, "minibatch_size": 32, "num_epochs": 1}
SIDES = {"groups": {"left": ["a"], "right": ["b"]}}


class Crowd(ParallelEnv):
    possible_agents, metadata = ("a", "b"), {}
    state_space = spaces.Dict(people=PEOPLE, time=POINT)

    def __init__(self, stated=False, crowded_at=0, unlike=False):
        self.stated, self.crowded_at, self.unlike, self.resets = stated, crowded_at, unlike, 0

    def observation_space(self, agent):
        return spaces.Dict({"people": PEOPLE, "aim" if self.unlike and agent == "b" else "self_at": POINT})

    def action_space(self, agent):
        return spaces.Discrete(3)

    def state(self):
        return {"people": self.rng.random((2, 2)), "time": [self.time / 4, 1]} if self.stated else None

    def reset(self, seed=None, options=None):
        self.rng, self.time, self.agents = np.random.default_rng(seed), 0, ["a", "b"]
        self.resets += 1
        return self._seen(), {}

    def step(self, actions):
        self.time += 1
        self.agents = self.agents if self.time < 4 else []
        return (
            self._seen(),
            {agent: float(each) for agent, each in actions.items()},
            self.time == 4,
            False,
            {},
        )

    def _seen(self):
        count, draw = 5 if self.resets == self.crowded_at else self.rng.integers(4), self.rng.random
        return {agent: {"people": draw((count, 2)), "self_at": draw(2), "aim": draw(2)} for agent in "ab"}


def losses(algorithm, stream):
    """Each group's on the same windows. It depends on the actor, the critic or mixer, and their targets."""

    def of(learner):
        module = next(iter(learner.module.values()))
        rows = learner.tensors(module.objective.complete(stream, np.random.default_rng(0)))
        with torch.no_grad():
            return float(module.objective.loss(module.actor, rows)[0])

    return algorithm.trainer.learners.each(of)[0]


def choices(path):
    policy, env = marl.load_policy(path), Crowd()
    return [policy.reset() or policy.act(env.reset(seed)[0]) for seed in range(30)]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qmix", REPLAY),
        ("qmix", REPLAY | {"env_config": {"stated": True}, "frame_stack": 2, "share_weights": False}),
        ("masac", REPLAY | {"env_config": {"stated": True}}),
        ("dqn", REPLAY | {"model_config": {"attention_dim": 8}}),
        ("mappo", ROUNDS | {"recurrent": True}),
        ("ppo", ROUNDS | SIDES | {"self_play": {}}),
    ],
)
def test_a_checkpoint_goes_on_with_more_rows(name, settings):
    def learner_of(path):
        return Checkpoint(path, "training").read("training")["learner_group"]["learner"]

    def loss_of(algorithm, path):
        replay = learner_of(path)["replay"]["default_policy"]
        return losses(
            algorithm, {key: each[:32].reshape(4, 8, *each.shape[1:]) for key, each in replay.items()}
        )

    replays = "num_epochs" not in settings
    with built(config_for(name, Crowd, **SMALL, **settings)) as narrow:
        steps = narrow.train()["num_env_steps_sampled_lifetime"]
        narrow.save_to_path("narrow")
        before = replays and loss_of(narrow, "narrow")
    with built(config_for(name, Crowd, **SMALL | {"max_observed_rows": 5}, **settings)) as wide:
        wide.restore_from_path("narrow")
        wide.save_to_path("wide")
        assert not replays or loss_of(wide, "wide") == pytest.approx(before, rel=1e-4)
        assert wide.env_steps == steps < wide.train()["num_env_steps_sampled_lifetime"]
    assert choices("wide") == choices("narrow")
    for then, now in zip(
        *(learner_of(path)["optimizer"].values() for path in ("narrow", "wide")), strict=True
    ):
        assert then.keys() == now.keys()
        for moments in ([each[key]["exp_avg"] for each in (then, now)] for key in then):
            np.testing.assert_array_equal(*(each[each != 0] for each in moments))


def test_one_long_sequence_costs_its_episode_and_the_limit_can_then_be_raised():
    values = {"algorithm": "ppo", "env": f"{__name__}:Crowd", "env_config": {"crowded_at": 5}, "seed": 0}
    Path("mine.yaml").write_text(json.dumps(values | SMALL | ROUNDS | SIDES | {"stop": {"env_steps": 64}}))
    marl_says("train", "mine.yaml", "--local", "--out", "run")
    assert "has 5 rows, but max_observed_rows is 3" in lines("run/events.jsonl")[0]["message"]
    more = ["max_observed_rows=5", "--local"]
    marl_says("train", "mine.yaml", "start_from=run", "fixed_groups.right.policy=run", *more, "--out", "next")
    assert [each["b"] for each in choices("next")] == [each["b"] for each in choices("run")]
    marl_says("resume", "run", "stop.env_steps=128", *more)
    assert lines("run/metrics.jsonl")[-1]["env_steps"] >= 128


def test_weights_whose_inputs_would_be_mixed_up_are_refused():
    settings = SMALL | ROUNDS | {"env_config": {"unlike": True}}
    with built(config_for("ppo", Crowd, **settings)) as narrow:
        narrow.save_to_path("narrow")
    with (
        built(config_for("ppo", Crowd, **settings | {"max_observed_rows": 5})) as wide,
        pytest.raises(ConfigError, match="Keep it at 3"),
    ):
        wide.restore_from_path("narrow")

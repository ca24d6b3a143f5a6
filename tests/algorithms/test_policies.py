"""A user's own policy, in which agents see each other."""

import json
import shutil
from pathlib import Path

import lab
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from harness import ROOT, built, group_of, marl_says, random_stream

import marl
from marl.algorithms import parts
from marl.algorithms.restoring import restore_actor
from marl.errors import ConfigError
from marl.experiments.scoring import score_run
from marl.runs.checkpoint import SavedActor
from marl.sampling.acting import Request, act_together

CUES = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
QUICK = {"env": "lab:Relay", "num_envs_per_env_runner": 32, "seed": 0, "lr": 0.003}


@pytest.mark.parametrize(("algorithm", "kind"), [("Attentive", "AttendingActor"), ("Peeker", "Peeking")])
def test_it_trains_resumes_loads_and_exports(algorithm, kind):
    Path("own.yaml").write_text(json.dumps(QUICK | {"algorithm": f"lab:{algorithm}"}))
    marl_says("train", "own.yaml", "stop.env_steps=2000", "--out", "run")
    assert "Resumed" in marl_says("resume", "run", "stop.env_steps=6000")
    assert score_run(Path("run"), [], 32)["episode_return"] == 1  # agents that cannot talk earn 0.5

    with pytest.raises(ConfigError, match=f"your own class {kind}, and a checkpoint never runs code"):
        marl.load_policy("run")
    policy = marl.load_policy("run", actor=getattr(lab, kind))
    for cues in CUES:
        assert list(policy.act(dict(zip("ab", np.eye(2)[cues], strict=True))).values()) == cues[::-1].tolist()

    assert "--actor" in marl_says("export", "run", status=2)
    marl_says("export", "run", "--actor", f"lab:{kind}")
    session = onnxruntime.InferenceSession("policy.onnx")
    given = {"obs": np.eye(2, dtype="f4")[CUES], "present": np.ones((4, 2), bool)}
    (actions,) = session.run(None, given | {"action_mask": np.ones((4, 2, 1, 2), bool)})
    assert actions[..., 0].tolist() == CUES[:, ::-1].tolist()


def test_its_columns_go_through_replay_beside_their_own_steps():
    class Noting(parts.QActor):
        def act(self, obs, memory, generator):
            return super().act(obs, memory, generator)._replace(columns={"noted": 2 * obs["obs"]})

    class Checking(parts.QObjective):
        def loss(self, actor, rows, env_steps=0):
            loss, metrics = super().loss(actor, rows, env_steps)
            same = (rows["noted"] == 2 * rows["obs"]).all(-1)
            return loss, metrics | {"same": parts.masked_mean(same.float(), rows["acted"])}

    config = marl.register_algorithm(
        "noting", based_on="vdn", actor=Noting, objective=Checking
    ).get_default_config()
    groups = {"first": ["agent_0"], "rest": ["agent_1", "agent_2"]}
    config.update_from_dict({"env": "cue-matching", "num_envs_per_env_runner": 8, "groups": groups})
    with built(config) as trained:
        assert [each["same"] for each in trained.train()["learners"].values()] == [1, 1]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (tuple, "must return a Decision, not a tuple"),
        (
            lambda d: d._replace(actions=d.actions[..., 0]),
            r"actions must be \[B, N, K\], which is \[40, 3, 1\]",
        ),
        (lambda d: d._replace(memory=d.actions), "memory must keep its shape"),
        (lambda d: d._replace(columns={"mine": torch.zeros(40)}), r"the column 'mine' must be \[B, N"),
        (lambda d: d._replace(columns={"reward": d.actions}), "has a column 'reward' of its own"),
    ],
)
def test_a_wrong_decision_is_named(spoil, cause):
    class Wrong(lab.Peeking):
        def act(self, *arguments):
            return spoil(super().act(*arguments))

    rows = random_stream(group := group_of(spaces.Discrete(3)))
    with pytest.raises(ConfigError, match=f"Wrong.act: .*{cause}"):
        act_together([Request(Wrong(group, {}), rows, rows["memory"], None)])


def test_parts_that_do_not_fit_it_are_refused():
    with pytest.raises(ConfigError, match="PPOObjective trains a subclass of StochasticActor"):
        marl.register_algorithm("mine", based_on="ppo", actor=lab.Peeking)
    group, apart = group_of(spaces.Discrete(3)), parts.PPOSettings(share_weights=False).architecture()
    with pytest.raises(ConfigError, match="Attending is one network for all"):
        lab.AttendingActor(group, apart)
    with pytest.raises(ConfigError, match="your own class Peeking"):
        restore_actor(SavedActor(group, "Peeking", apart, {}), own_class=lab.AttendingActor)


def test_happo_moves_only_the_agent_whose_turn_it_is(monkeypatch):
    shutil.copy(ROOT / "examples/happo.py", "turns.py")
    monkeypatch.syspath_prepend(".")
    from turns import HAPPO, Learner

    moved = []

    class Watching(Learner):
        def optimizer_step(self, name, batch):
            heads = [network.head.bias for network in self.module[name].actor.network.members]
            before = [head.clone() for head in heads]
            super().optimizer_step(name, batch)
            changed = [agent for agent, head in enumerate(heads) if not head.equal(before[agent])]
            moved.append(changed == self.module[name].objective.order[-1:])

    config = HAPPO.get_default_config().learners(learner_class=Watching)
    with built(
        config.update_from_dict({"env": "cue-matching", "num_envs_per_env_runner": 8, "num_epochs": 1})
    ) as trained:
        trained.train()
    assert len(moved) > 6 and all(moved)

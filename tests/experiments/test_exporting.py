import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from harness import marl_says

import marl
from marl.algorithms.restoring import ACTORS
from marl.config.algorithm_settings import SETTINGS
from marl.config.migrations import ACTOR_KINDS
from marl.envs.specs.actions import Actions
from marl.envs.specs.encoding import Encoder, ObsBatch, Slots
from marl.envs.specs.groups import Agent, form_team
from marl.envs.specs.spaces import NOTHING, layout_of
from marl.runs import checkpoint

VECTOR, IMAGE = spaces.Box(-5, 5, (3,)), spaces.Box(0, 255, (8, 8, 3), np.uint8)
SETS = spaces.Dict({"own": VECTOR, "others": spaces.Box(-1, 1, (4, 2))})
# An algorithm, its settings, each agent's spaces, and the groups.
TEAMS = {
    "masked": (
        "qmix",
        {"recurrent": True, "dueling": True},
        [(VECTOR, spaces.Discrete(4, start=2)), (spaces.Discrete(5), spaces.Discrete(3))],
        None,
    ),
    "mixed": (
        "ppo",
        {"share_weights": False},
        [
            (spaces.Tuple([IMAGE, VECTOR]), spaces.Box(0, 10, (2,))),
            (VECTOR, spaces.MultiDiscrete([2, 5, 3])),
            (VECTOR, spaces.Box(-np.inf, np.inf, (1,))),
        ],
        {"steer": ["0", "2"]},
    ),
    "branches": (
        "qmix",
        {"dueling": True},
        [(VECTOR, spaces.MultiDiscrete([3, 2])), (VECTOR, spaces.Discrete(4))],
        None,
    ),
    "hybrid": (
        "ppo",
        {},
        [(VECTOR, spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 10, (2,))])), (VECTOR, VECTOR)],
        None,
    ),
    "soft": (
        "masac",
        {},
        [(VECTOR, spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 10, (2,))])), (VECTOR, VECTOR)],
        None,
    ),
    "talking": (
        "qmix",
        {"communication": "attention"},
        [(VECTOR, spaces.Discrete(4))] * 3,
        None,
    ),
    "talking-apart": (
        "ppo",
        {"communication": "attention", "share_weights": False},
        [(VECTOR, spaces.Box(-np.inf, np.inf, (1,))), (IMAGE, spaces.Box(-np.inf, np.inf, (2,)))],
        None,
    ),
    "attending": (
        "mappo",
        {"model_config": {"attention_dim": 8}},
        [(SETS, spaces.MultiDiscrete([3, 3]))] * 2,
        None,
    ),
}


def saved_team(kind):
    """With random weights and normalisers, so that every part matters."""
    algorithm, values, pairs, groups = TEAMS[kind]
    agents = [
        Agent(repr(str(id)), layout_of(seen), Actions.of(acted)) for id, (seen, acted) in enumerate(pairs)
    ]
    team, network, policy = (
        form_team(agents, groups, NOTHING),
        SETTINGS[algorithm](**values).architecture(),
        {},
    )
    torch.manual_seed(2)
    for group in team.groups:
        state = ACTORS[ACTOR_KINDS[algorithm]](group, network).state_dict(prefix="actor.")
        policy[group.name] = {
            name: (0.25 * torch.randn_like(each) if each.is_floating_point() else each).numpy()
            for name, each in state.items()
        }
    manifest = {"algorithm": algorithm, "team": team.to_json(), "network": network, "fixed": {}}
    checkpoint.write(Path("saved"), manifest, policy=policy)
    return team, pairs


def opened(file):
    if file.endswith(".pt2"):
        program = torch.export.load(file, extra_files=(extra := {"marl": ""})).module()
        return json.loads(extra["marl"]), lambda given: {
            k: v.numpy(force=True)
            for k, v in program(**{k: torch.tensor(v) for k, v in given.items()}).items()
        }
    session = onnxruntime.InferenceSession(file)
    about = json.loads(session.get_modelmeta().custom_metadata_map["marl"])
    return about, lambda given: dict(zip(about["outputs"], session.run(None, given), strict=True))


@pytest.mark.parametrize("file", ["policy.pt2", "policy.onnx"])
@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[pytest.mark.slow] * (kind == "talking-apart")) for kind in TEAMS]
)
def test_an_exported_policy_takes_the_policys_own_actions(kind, file):
    team, pairs = saved_team(kind)
    marl_says("export", "saved", "--out", file)
    (about, exported), policy, random = opened(file), marl.load_policy("saved"), np.random.default_rng(0)
    assert about["format"] == 1 and [agent["name"] for agent in about["agents"]] == [
        str(id) for id in range(len(team.agents))
    ]
    memory, taken = np.zeros((1, len(pairs), 64), np.float32), set()
    for seen, _ in pairs:
        seen.seed(0)
    for step in range(30):
        present = [id for id in range(len(pairs)) if not step or random.random() < 0.8]
        observations, infos = {str(id): pairs[id][0].sample() for id in present}, {}
        for id in present if kind == "masked" else ():
            infos[str(id)] = {"action_mask": random.permutation(np.arange(pairs[id][1].n) < 2)}
        Encoder(team).write(obs_batch := ObsBatch.empty(team, 1), 0, Slots(team), observations, infos)
        arrays, rows = vars(obs_batch) | {"memory": memory}, 1 + step % 2 * 4
        outputs = exported({name: arrays[name].repeat(rows, 0) for name in about["inputs"]})
        memory = outputs.get("next_memory", memory)[:1]
        for id, action in policy.act(observations, infos).items():
            action = np.hstack(action) if isinstance(action, tuple) else action
            np.testing.assert_allclose(outputs["actions"][-1, int(id), : np.size(action)], action, atol=1e-4)
            taken.add(str(action))
        assert not np.delete(outputs["actions"], present, 1).any()
    assert len(taken) > 2


def test_a_refused_export_leaves_the_earlier_file():
    marl_says("export", "active-pose-crowd", "--out", "policy.pt2")
    assert "does not exist" in marl_says("export", "absent", "--out", "policy.pt2", status=2)
    assert "must end in .onnx" in marl_says("export", "active-pose-crowd", "--out", "policy.bin", status=2)
    assert opened("policy.pt2")[0]["outputs"] == {"actions": "int64 [batch, 3, 3]"}

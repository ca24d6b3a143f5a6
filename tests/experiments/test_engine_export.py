"""`marl export --engine`. Each file is fed and read as the engine's own code does."""

from pathlib import Path

import numpy as np
import onnx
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
from marl.envs.specs.groups import Agent, form_team
from marl.envs.specs.options import EnvOptions
from marl.envs.specs.preprocessing import processed_team
from marl.envs.specs.spaces import NOTHING, layout_of
from marl.runs import checkpoint

VECTOR, IMAGE = spaces.Box(-5, 5, (3,)), spaces.Box(0, 255, (8, 12, 3), np.uint8)
MOVE, JUMP = spaces.Box(-1, 1, (2,)), spaces.Discrete(3)
OTHER = spaces.Box(-5, 5, (7,)), spaces.MultiDiscrete([5, 2, 2])  # a teammate with larger spaces


def save(algorithm, pair, masks="", options=None, acting="greedy", **settings):
    """A policy with random weights, for the agents `other` and `hero`."""
    agents = [
        Agent(repr(name), layout_of(seen), Actions.of(acted), masks)
        for name, (seen, acted) in (("other", OTHER), ("hero", pair))
    ]
    team = processed_team(form_team(agents, None, NOTHING), EnvOptions(**(options or {})))
    network, (group,) = SETTINGS[algorithm](**settings).architecture(), team.groups
    state = ACTORS[ACTOR_KINDS[algorithm]](group, network).state_dict(prefix="actor.")
    weights = {
        k: (0.25 * torch.randn_like(v) if v.is_floating_point() else v).numpy() for k, v in state.items()
    }
    weights["actor.met_masks"] = np.zeros((), np.float32)
    manifest = {
        "algorithm": algorithm,
        "team": team.to_json(),
        "network": network,
        "fixed": {},
        "acting": acting,
    }
    checkpoint.write(Path("saved"), manifest, policy={group.name: weights})
    pair[0].seed(0)


def exported(engine):
    marl_says("export", "saved", "--engine", engine, "--agent", "hero")
    assert onnx.load("policy.onnx").opset_import[0].version == 13
    session = onnxruntime.InferenceSession("policy.onnx")
    names = [each.name for each in session.get_outputs()]
    return session, lambda given: dict(
        zip(names, session.run(None, {k: np.array(v, np.float32) for k, v in given.items()}), strict=True)
    )


@pytest.mark.parametrize(
    "acted", [[("move", MOVE)], [("move", MOVE), ("jump", JUMP), ("aim", MOVE)]], ids=len
)
def test_godot_reads_the_policys_actions_from_its_file(acted):
    seen = spaces.Dict([("obs", VECTOR), ("eye_2d", IMAGE), ("goal", spaces.Box(-1, 1, (2, 2)))])
    save("ppo" if len(acted) == 1 else "masac", (seen, spaces.Dict(acted)))
    (session, run), policy, taken = exported("godot"), marl.load_policy("saved"), set()
    means_only = len(acted) == 1
    assert session.get_outputs()[0].shape == [1, 2 if means_only else 11]
    for _ in range(20):
        observation = seen.sample()
        results = run({key: value.reshape(1, -1) for key, value in observation.items()} | {"state_ins": [1]})
        assert list(results) == ["output", "state_outs"]
        output, expected = results["output"][0], policy.act({"hero": observation})["hero"]
        for key, space in acted:
            if space is JUMP:
                action, output = output[:3].argmax(), output[3:]
            else:
                action, output = output[:2], output[2 if means_only else 4 :]
            np.testing.assert_allclose(action, expected[key], atol=1e-4)
        taken.add(str(expected))
    assert len(taken) > 2


def test_godot_gives_masks_as_an_observation():
    save("qmix", (spaces.Dict(obs=VECTOR), spaces.Dict(jump=JUMP)), masks="observation")
    _, run = exported("godot")
    outputs = [run({"obs": [[1, 2, 3]], "action_mask": [mask], "state_ins": [1]}) for mask in np.eye(3)]
    assert [each["output"].argmax() for each in outputs] == [0, 1, 2]


@pytest.mark.parametrize(
    ("algorithm", "continuous", "settings"),
    [("qmix", 0, {"dueling": True}), ("ppo", 2, {"share_weights": False})],
)
def test_unity_reads_the_policys_actions_and_memory_from_its_file(algorithm, continuous, settings):
    seen, branches = spaces.Dict(obs_0=IMAGE, obs_1=VECTOR), spaces.MultiDiscrete([3, 2])
    acted = spaces.Dict([("discrete", branches), ("continuous", MOVE)]) if continuous else branches
    save(algorithm, (seen, acted), recurrent=True, **settings)
    (_, run), policy, random = exported("unity"), marl.load_policy("saved"), np.random.default_rng(0)
    memory, taken = np.zeros((1, 64)), set()
    for step in range(20):
        observation, mask = seen.sample(), [*random.permutation([0, 1, 1]), 1, 1]
        given = {"obs_0": observation["obs_0"].transpose(2, 0, 1) / 255, "obs_1": observation["obs_1"]}
        given |= {"action_masks": mask, "recurrent_in": memory}
        results = run({name: [value] * (1 + step % 3) for name, value in given.items()})
        memory = results["recurrent_out"][-1]
        expected = policy.act({"hero": observation}, {"hero": {"action_mask": np.array(mask)}})["hero"]
        for kind, action in (expected if continuous else {"discrete": expected}).items():
            for name in (f"{kind}_actions", f"deterministic_{kind}_actions"):
                np.testing.assert_allclose(results[name][-1], action, atol=1e-4)
        taken.add(str(expected))
    constants = {
        name: value.tolist() for name, value in results.items() if "action" not in name or "shape" in name
    }
    assert len(taken) > 1 and constants.pop("recurrent_out") and results["discrete_actions"].dtype == np.int64
    shapes = {"discrete_action_output_shape": [[3, 2]]} | (
        {"continuous_action_output_shape": [2]} if continuous else {}
    )
    assert constants == {"version_number": [3], "memory_size": [64], **shapes}


def test_a_policy_that_samples_does_so_in_unity_except_in_its_deterministic_output():
    save("ppo", (VECTOR, JUMP), acting="sampling")
    onnxruntime.set_seed(0)
    results = exported("unity")[1]({"obs_0": np.zeros((200, 3)), "action_masks": [[1, 0, 1]] * 200})
    assert set(results["discrete_actions"].flat) == {0, 2}
    assert len(set(results["deterministic_discrete_actions"].flat)) == 1


@pytest.mark.parametrize(
    ("saved", "words", "message"),
    [
        ({}, "--engine godot", "Set --agent to one of: other, hero"),
        ({}, "--engine unreal --agent hero", "must be godot or unity"),
        ({}, "--agent hero", "--agent needs --engine"),
        ({}, "--engine unity --agent hero --out policy.pt2", "must end in .onnx"),
        ({"recurrent": True}, "--engine godot --agent hero", "carries no memory"),
        ({"masks": "info"}, "--engine godot --agent hero", "needs action masks"),
        ({"communication": "attention"}, "--engine unity --agent hero", "no agent can act alone"),
        ({"options": {"frame_stack": 2}}, "--engine unity --agent hero", "goes through frame_stack"),
    ],
)
def test_what_an_engine_cannot_run_is_refused(saved, words, message):
    save("qmix", (VECTOR, JUMP), **saved)
    assert message in marl_says("export", "saved", *words.split(), status=2)
    assert not list(Path().glob("policy.*"))

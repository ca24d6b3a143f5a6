"""`perception` as a part of the policy: in training, in checkpoints, in `load_policy` and in exports."""

import json
import shutil
import sys
import warnings
from pathlib import Path

import cameras
import numpy as np
import onnxruntime
import pytest
import torch
from harness import (
    built,
    config_for,
    events,
    greedy_return,
    learn,
    marl_here,
    marl_says,
    played_by,
    run,
    trainer_for,
)

import marl
from marl.envs.batched import BatchedEnv, Observation, Step
from marl.errors import ConfigError, WeightsError
from marl.runs.checkpoint import Checkpoint
from marl.runs.perception import saved_model, tuned_parameters

BRIEF = {"min_sample_timesteps_per_iteration": 0, "num_envs_per_env_runner": 4}
PPO = BRIEF | {"train_batch_size_per_learner": 128, "minibatch_size": 64, "gamma": 0.0, "lr": 3e-3}
QMIX = BRIEF | {"num_steps_sampled_before_learning_starts": 64, "gamma": 0.0, "epsilon": 0.5}


def spots(algorithm="ppo", perception="cameras:small", **settings):
    usual = PPO if algorithm in ("ppo", "mappo") else QMIX if algorithm == "qmix" else BRIEF
    return trainer_for(algorithm, "cameras:Spots", perception=perception, **usual | settings)


def replay_of(trainer):
    return trainer.get_state()["learner_group"]["learner"]["replay"]["default_policy"]


@pytest.mark.parametrize("algorithm", ["qmix", "mappo"])
def test_the_model_sees_each_frame_once_in_one_batch_for_all_envs(algorithm):
    with spots(algorithm, "cameras:counted", frame_stack=3) as trainer:
        cameras.BATCHES.clear()
        cameras.Spots.frames = 0
        for _ in range(3):
            result = trainer.train()
        assert result["learners"]["default_policy"]["total_loss"] and result["time_split"]["perception"] > 0
        assert sum(cameras.BATCHES) == cameras.Spots.frames > 3 * 128 and set(cameras.BATCHES) == {4 * 2}
        if algorithm == "qmix":
            replay = replay_of(trainer)
            assert replay["obs"].shape[1:] == (2, 3 * (4 * 4 * 3 + 1)) and not replay["pixels"].size


def test_a_policy_learns_from_the_file_and_plays_on_raw_frames(capfd):
    settings = {"algorithm": "ppo", "env": "cameras:Spots", "perception": "cameras:small", "seed": 0} | PPO
    Path("spots.yaml").write_text(json.dumps(settings | {"stop": {"env_steps": 768}}))
    marl_here("train", "spots.yaml", "--out", "run")
    marl_here("resume", "run", "stop.env_steps=1024")
    capfd.readouterr()
    marl_here("eval", "run", "--episodes=5", "--json")
    assert json.loads(capfd.readouterr().out)["episode_return"] > 4.5
    assert played_by(marl.load_policy("run"), cameras.Spots()) > 4.5
    (process,) = json.loads(Path("run/placement.json").read_text())["processes"]
    assert process["models"] == [{"class": "Sequential", "device": "cpu"}]
    assert "Saved: pooling=None\n  Now:   pooling=none" in marl_says(
        "eval", "run", "perception.pooling=none", status=2
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"env_stepping": "threads"},
        {"sampling": "async"},
        *(
            pytest.param(each, marks=pytest.mark.slow)
            for each in (
                {"env_python": sys.executable, "num_envs_per_env_runner": 2},
                {"num_env_runners": 1, "perception_sharing": "gpu"},
            )
        ),
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_it_learns_wherever_the_envs_and_the_model_run(settings):
    with spots(**settings) as trainer:
        learn(trainer, 4, 1024)
        holders = [each["role"] for each in trainer.placement()["processes"] if each["models"]]
        assert holders == ["model server" if "perception_sharing" in settings else "trainer"] and not events()


def test_a_failure_or_a_nan_of_the_model_costs_only_episodes():
    with spots(perception="cameras:flaky") as trainer:
        result = trainer.train()
    assert result["events"] == {"env_restart": 4, "quarantine": 4} and "hiccuped" in events()[0]["message"]
    assert not result["learners"]["default_policy"]["skipped_updates"]


def test_the_weights_are_pinned_and_pushed_ones_stay_with_the_policy():
    seeing = {"model": "cameras:small", "weights": "eyes.pth"}
    torch.save(cameras.small().state_dict(), "eyes.pth")
    torch.save((pushed := cameras.small()).state_dict(), "pushed.pth")
    with spots(perception=seeing) as trainer:
        trainer.save_to_path("first")
        trainer.vision.push("pushed.pth")
        trainer.save_to_path("second")
    assert torch.equal(saved_model(Checkpoint("second")).module.core[0].weight, pushed[0].weight)
    shutil.move("eyes.pth", "moved.pth")
    torch.save(cameras.small().state_dict(), "eyes.pth")
    with spots(perception=seeing) as trainer, pytest.raises(ConfigError, match="other vision weights"):
        trainer.restore_from_path("first")
    with pytest.raises(ConfigError, match="trained through other vision weights"):
        marl.load_policy("first")
    assert marl.load_policy("first", perception={"weights": "moved.pth"}).act(cameras.Spots().reset(0)[0])


def test_another_users_checkpoint_runs_no_code_until_it_is_named(monkeypatch, tmp_path):
    cameras.save_vit()
    for name, model in (("code", "cameras:counted"), ("data", "vit")):
        with spots(perception=model) as trainer:
            trainer.save_to_path(name)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another"))
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    with pytest.raises(ConfigError, match=r"cameras:counted, which is a program .*perception=\.\.\."):
        marl.load_policy("../code")
    for policy in (marl.load_policy("../code", perception=cameras.counted), marl.load_policy("../data")):
        assert policy.act(cameras.Spots().reset(0)[0]).keys() == {"agent_0", "agent_1"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "settings", "steps"),
    [
        ("mappo", {"min_critic_width": 0}, 1536),
        ("mappo", {}, 2560),  # the wider critic starts more slowly here
        ("qmix", {"training_intensity": 16, "train_batch_size_per_learner": 64, "lr": 5e-3}, 1536),
    ],
)
def test_fine_tuning_teaches_a_blind_model_to_see(algorithm, settings, steps):
    tuned = {"model": "cameras:blind", "fine_tune": [2], "lr": 0.01}
    with spots(algorithm, tuned, normalize_observations=False, frame_stack=2, **settings) as trainer:
        learn(trainer, 4, steps)
        trainer.save_to_path("saved")
        state = trainer.get_state()["learner_group"]["learner"]
        with pytest.raises(WeightsError, match="is being fine-tuned"):
            torch.save(cameras.small().state_dict(), "eyes.pth")
            trainer.vision.push("eyes.pth")
    # One copy, of the chosen part alone, serves the actor, the critic, the mixer and their targets.
    copies = [name for name, each in state["rl_module"]["default_policy"].items() if each.ndim == 4]
    assert copies == ["perception.tuned.2/weight"]
    assert played_by(marl.load_policy("saved"), cameras.Spots()) >= 4
    with spots(algorithm, tuned, normalize_observations=False, frame_stack=2, **settings) as trainer:
        trainer.restore_from_path("saved")
        np.testing.assert_equal(trainer.get_state()["learner_group"]["learner"], state)
        assert greedy_return(trainer) >= 4 and trainer.train()["learners"]["default_policy"]["total_loss"]


def test_the_learner_computes_the_runners_features_and_moves_the_model_at_its_own_rate(monkeypatch):
    monkeypatch.setattr("marl.learning.fine_tuning.MOST_PIXELS", 20 * 16 * 16)  # in pieces
    depth = {"shape": (1, 16, 16), "dtype": "float32", "leaves": True}
    tuned, once = (
        {"model": "cameras:small", "fine_tune": True, "lr": 1e-4},
        {"num_epochs": 1, "minibatch_size": 128},
    )
    with spots("ppo", tuned, env_config=depth, frame_stack=2, **once) as trainer:
        learner, (rollout,) = trainer.learners.local, trainer.runners.runners[0].sample(num_timesteps=40)
        rows = learner.tensors(rollout.streams["default_policy"])
        again = learner.module["default_policy"].perception(rows | {"obs": rows["obs"] * (rows["obs"] > 9)})
        np.testing.assert_allclose(again["obs"].detach()[..., :-2], rows["obs"][..., :-2], atol=1e-6)
        before = trainer.learners.acting_weights()
        trainer.train()
        after = trainer.learners.acting_weights()
    names, (then,), (now,) = (
        ["perception.tuned.0/weight", "actor.network.head.weight"],
        before.values(),
        after.values(),
    )
    moves = [np.abs(now[name] - then[name]).max() for name in names]
    assert len(tuned_parameters(after)) == 4
    assert moves == pytest.approx([1e-4, PPO["lr"]], rel=0.2)  # Adam's first step is as large as its rate


def test_a_frozen_models_policy_may_start_fine_tuning_but_not_the_reverse():
    tuned = {"model": "cameras:small", "fine_tune": True}
    with spots() as trainer:
        trainer.save_to_path("frozen")
    with spots(perception=tuned) as trainer:
        with pytest.raises(ConfigError, match="start a new run with `start_from`"):
            trainer.restore_from_path("frozen")
        trainer.start_from("frozen")
        trainer.save_to_path("tuned")
    with spots() as trainer, pytest.raises(ConfigError, match="Saved: fine_tune=True"):
        trainer.start_from("tuned")
    groups = {"a": "agent_0", "b": "agent_1"}
    with (
        pytest.raises(ConfigError, match="only one group may learn, not a and b"),
        spots("ppo", tuned, groups=groups),
    ):
        pass


@pytest.mark.slow
def test_rllibs_algorithm_fine_tunes_on_a_remote_runner():
    tuned = {"model": cameras.blind, "fine_tune": True, "lr": 0.01}
    settings = PPO | {"perception": tuned, "normalize_observations": False, "num_env_runners": 1}
    with built(config_for("ppo", "cameras:Spots", **settings)) as algorithm:
        learn(algorithm, 4, 1536)


ON_A_GPU = """
import pretend_gpu
pretend_gpu.install()
from harness import trainer_for

tuned = {"model": "cameras:small", "fine_tune": True, "size": 24, "pooling": 2}
shares = {"num_gpus_per_env_runner": 0.5, "num_gpus_per_learner": 0.5}
with trainer_for("ppo", "cameras:Spots", perception=tuned, num_epochs=1, **shares, **%r) as trainer:
    trainer.train()
    trainer.restore_from_path(trainer.save_to_path("saved"))
    print(trainer.train()["learners"]["default_policy"]["grad_norm"] > 0)
    print(trainer.placement()["processes"][0]["models"][0]["device"])
"""


@pytest.mark.slow
def test_fine_tuning_mixes_no_devices_on_a_pretend_gpu():
    assert run(sys.executable, "-c", ON_A_GPU % PPO).stdout.split() == ["True", "cuda:0"]


def model_file(name, rows=None):
    model, example = cameras.small().eval(), (torch.zeros(rows or 2, 3, 24, 24),)
    shapes = None if rows else [{0: torch.export.Dim.DYNAMIC}]
    with warnings.catch_warnings(action="ignore"):
        if name.endswith(".pt"):
            torch.jit.save(torch.jit.script(model), name)
        elif name.endswith(".pt2"):
            torch.export.save(torch.export.export(model, example, dynamic_shapes=shapes), name)
        else:
            axes = None if rows else {"frames": {0: "batch"}}
            torch.onnx.export(
                model,
                example,
                name,
                dynamo=False,
                input_names=["frames"],
                dynamic_axes=axes,
                opset_version=13,
            )
    return name


def exported_policy(file):
    """A function from observations to actions, from the file and docs/formats.md alone."""
    if file.endswith(".onnx"):
        session = onnxruntime.InferenceSession(file)
        about = json.loads(session.get_modelmeta().custom_metadata_map["marl"])
    else:
        program = torch.export.load(file, extra_files=(extra := {"marl": ""})).module()
        about = json.loads(extra["marl"])
    assert about["format"] == 2 and "source" not in json.dumps(about["agents"])
    inputs = {}
    for name, kind in about["inputs"].items():
        dtype, shape = kind.replace("batch", "1").split(" ", 1)
        inputs[name] = np.full(json.loads(shape), name == "action_mask", dtype)

    def act(observations):
        for slot, agent in enumerate(cameras.Spots.possible_agents):
            inputs["present"][0, slot] = agent in observations
            for name in inputs.keys() & {"obs", "pixels"} if agent in observations else ():
                own = [
                    each
                    for each in observations[agent].values()
                    if (each.dtype == np.uint8) == (name == "pixels")
                ]
                inputs[name][0, slot] = np.concatenate([each.ravel() for each in own])
        if file.endswith(".onnx"):
            outputs = session.run(None, inputs)
        else:
            outputs = [
                each.numpy() for each in program(**{k: torch.tensor(v) for k, v in inputs.items()}).values()
            ]
        inputs.update(zip(["memory"], outputs[1:], strict=False))
        return outputs[0][0, :, 0]

    return act


class Steered(cameras.Spots):
    """Takes continuous actions, in which any error in the features shows."""

    def action_space(self, agent):
        return cameras.spaces.Box(-np.inf, np.inf, (1,))


STACKED = {"frame_stack": 3, "resize_images": [12, 10]}
DEPTH = {"env_config": {"shape": (1, 16, 16), "dtype": "float32", "high": 1}}
EXPORTS = {
    "stacked": ("pt2", lambda: "cameras:small", STACKED | {"recurrent": True}),
    "pixels": ("pt2", lambda: None, STACKED | {"resize_images": 8}),
    "grid": ("pt2", lambda: None, DEPTH | {"conv_grids": True, "resize_images": [20, 6]}),
    "tuned": ("pt2", lambda: {"model": "cameras:small", "fine_tune": True, "layer": 1, "lr": 0.1}, DEPTH),
    "hub": ("onnx", lambda: cameras.save_vit() and "vit", STACKED),
    "hub's layer": ("pt2", lambda: cameras.save_vit() and {"model": "vit", "layer": 0, "size": 16}, {}),
    "torchscript": ("onnx", lambda: model_file("eyes.pt"), {}),
    "pt2": ("pt2", lambda: model_file("eyes.pt2"), {}),
    "onnx": ("onnx", lambda: model_file("eyes.onnx"), {}),
    "fixed onnx": ("onnx", lambda: model_file("eyes.onnx", rows=1), {}),
}


@pytest.mark.parametrize(
    "kind",
    [pytest.param(kind, marks=[pytest.mark.slow] * (kind not in ("stacked", "pixels"))) for kind in EXPORTS],
)
def test_the_exported_file_alone_plays_an_episode_as_load_policy_does(kind):
    suffix, model, settings = EXPORTS[kind]
    env_config = settings.get("env_config", {}) | {"leaves": True}
    settings = PPO | settings | {"env_config": env_config, "evaluation_config": {"explore": False}}
    with trainer_for("ppo", Steered, perception=model(), **settings) as trainer:
        trainer.train()
        trainer.save_to_path("saved")
    marl_says("export", "saved", "--out", f"policy.{suffix}")
    assert str(Path(marl.__file__).parent).encode() not in Path(f"policy.{suffix}").read_bytes()
    if "onnx" in kind:
        assert "which a .pt2 cannot hold" in marl_says("export", "saved", "--out", "policy.pt2", status=2)
    policy, env, taken = marl.load_policy("saved"), Steered(**env_config), []
    for file in Path().glob("eyes.*"):
        file.unlink()
    exported, (observations, _) = exported_policy(f"policy.{suffix}"), env.reset(seed=1)
    while env.agents:
        observations = {agent: observations[agent] for agent in env.agents}
        actions = policy.act(observations)
        taken += zip(np.concatenate(list(actions.values())), exported(observations), strict=False)
        observations = env.step(actions)[0]
    ours, theirs = np.transpose(taken)
    assert len(ours) == 7 and np.abs(ours - theirs).max() < 0.02 * ours.std()


@pytest.mark.slow
def test_a_frozen_stage_pretrains_for_masac_that_fine_tunes_a_hub_models_block():
    cameras.save_vit()
    tuned = {"model": "vit", "size": 16, "layer": 0, "fine_tune": 0, "lr": 1e-3}
    stage = {"perception": {"fine_tune": False, "lr": None}, "stop": {"env_steps": 64}}
    settings = {
        "algorithm": "masac",
        "env": "cameras:Spots",
        "perception": tuned,
        "pretrain": stage,
        "seed": 0,
    }
    brief = {
        "num_steps_sampled_before_learning_starts": 32,
        "training_intensity": 4,
        "stop": {"env_steps": 256},
    }
    Path("spots.yaml").write_text(json.dumps(settings | BRIEF | brief))
    marl_here("train", "spots.yaml", "--out", "run")
    before, after = (
        saved_model(Checkpoint(each)).module.core.state_dict() for each in ("run/pretrain", "run")
    )
    moved = [name for name in before if not torch.equal(before[name], after[name])]
    assert len(moved) > 8 and all(".0." in name for name in moved)


@pytest.mark.slow
def test_a_saved_opponent_shares_the_model_and_must_read_it_alike():
    groups = {"a": "agent_0", "b": "agent_1"}
    with spots(groups=groups) as trainer:
        learn(trainer, 4, 1536)
        trainer.save_to_path("saved")
    against = {"groups": groups, "fixed_groups": {"b": {"policy": "saved"}}}
    with spots(**against) as trainer:
        assert trainer.train()["env_runners"]["module_episode_returns_mean"]["b"] > 3
    other = {"model": "cameras:small", "mean": 0.5, "std": 0.5}
    with spots("ppo", other, **against) as trainer, pytest.raises(ConfigError, match="Saved: mean=None"):
        trainer.train()


class Rooms(BatchedEnv):
    """Shows each env a plain picture, which grows brighter."""

    possible_agents = ("agent_0",)
    observation_space = cameras.spaces.Box(0, 255, (3, 8, 8), np.uint8)
    action_space = cameras.spaces.Discrete(2)

    def __init__(self):
        self.num_envs = marl.context().num_envs
        self.levels = np.zeros(self.num_envs, np.uint8)

    def reset(self, envs, seeds):
        self.levels[envs] = 10 * envs
        return self.look(envs)

    def step(self, actions):
        self.levels += 1
        never = np.zeros(len(self.levels), bool)
        return Step(self.look(slice(None)), never.astype(np.float32), never, never)

    def look(self, envs):
        return Observation(self.levels[envs, None, None, None, None] + np.zeros((1, 3, 8, 8), np.uint8))


def test_a_batched_envs_features_are_stacked_env_by_env():
    seeing = {"model": "cameras:unchanged", "pooling": "mean"}
    with trainer_for("ppo", Rooms, perception=seeing, frame_stack=2, num_envs_per_env_runner=2) as trainer:
        envs = trainer.runners.runners[0].env
        envs.reset(np.arange(2), [0, 0])
        seen = envs.step(np.zeros((2, 1, 1), int)).obs_batch.obs
    np.testing.assert_allclose(255 * seen[:, 0, ::3], [[0, 1], [10, 11]], atol=1e-4)

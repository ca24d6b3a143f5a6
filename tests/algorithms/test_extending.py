import json
import re
import shutil
import sys
from pathlib import Path

import lab
import numpy as np
import pytest
import torch
from harness import ROOT, built, command, config_for, learn, lines, marl_says, played_by

import marl
from marl.algorithms import MAPPO, QMIX, QMIXConfig, parts
from marl.envs.games import CueMatching
from marl.errors import ConfigError
from marl.experiments.scoring import score_run
from marl.runs.checkpoint import Checkpoint

BRIEF = {"num_envs_per_env_runner": 8, "min_sample_timesteps_per_iteration": 600}


def forget(module):
    """Deletes a file of the user's, as if it had never been on this machine."""
    Path(f"{module}.py").unlink()
    shutil.rmtree("__pycache__", ignore_errors=True)
    del sys.modules[module]


@pytest.mark.parametrize(("name", "best"), [("resq", 8), ("happo", 10)])
def test_an_example_trains_resumes_and_then_needs_its_file_no_more(name, best):
    for file in ROOT.glob(f"examples/{name}.*"):
        shutil.copy(file, ".")
    steps = int(re.search(r"env_steps: (\d+)", Path(f"{name}.yaml").read_text())[1])
    marl_says("train", f"{name}.yaml", "seed=0", f"stop.env_steps={steps // 2}", "--out", "run")
    assert "Resumed" in marl_says("resume", "run", f"stop.env_steps={steps}")
    score = json.loads(Path("run/evaluation.json").read_text())["episode_return"]
    assert score == pytest.approx(best, abs=0.3)
    env = sys.modules[name].MatrixGame if name == "resq" else CueMatching
    forget(name)
    marl.register_env("kept", lambda _: env())
    marl_says("export", "run", "--out", "policy.pt2")
    assert score_run(Path("run"), ["env=kept"], 8)["episode_return"] == score
    assert name in marl_says("resume", "run", "env=kept", "stop.env_steps=99999", status=2)
    if name == "happo":
        assert played_by(marl.load_policy("run"), CueMatching()) > 9


def test_qmix_cannot_solve_the_matrix_game():
    marl_says("train", ROOT / "examples/resq.yaml", "mixer=qmix", "stop.env_steps=4000", "--out", "run")
    assert json.loads(Path("run/evaluation.json").read_text())["episode_return"] <= 0


def test_the_manuals_code_runs():
    blocks = re.findall(r"(?s)```(yaml|python)\n(.*?)```", (ROOT / "docs/extending.md").read_text())
    Path("my_lab.py").write_text("\n".join(code for language, code in blocks if language == "python"))
    rows = []
    for number, code in enumerate(code for language, code in blocks if language == "yaml"):
        Path("idea.yaml").write_text(code)
        steps = 4000 if "curriculum" in code else 1
        marl_says(
            "train",
            "idea.yaml",
            f"stop.env_steps={steps}",
            "num_envs_per_env_runner=8",
            "seed=0",
            "--out",
            number,
        )
        rows.append(lines(f"{number}/metrics.jsonl")[-1])
    mixer, term, algorithm, two_rates, policy, callbacks, self_play, curriculum = rows
    assert all(row["learners"]["default_policy"]["total_loss"] > 0 for row in (mixer, algorithm))
    assert all(row["learners"]["default_policy"]["vf_loss"] > 0 for row in (two_rates, policy))
    assert term["learners"]["default_policy"].keys() > {"output_penalty", "largest_output"}
    assert list(callbacks["custom"]) == ["good"] and list(self_play["ratings"]) == ["player_0", "player_1"]
    assert curriculum["curriculum_stage"] == 1 and "custom" not in mixer


def test_a_mixer_gets_what_it_names():
    with built(config_for("qmix", mixer=lab.Recording, **BRIEF)) as trained:
        trained.train()
        saved = Checkpoint(trained.save_to_path("saved"))
    weights = saved.read("training")["learner_group"]["learner"]["rl_module"]["default_policy"]
    assert weights["objective.mixer.network.scale"] != 1 != weights["objective.target_mixer.network.scale"]
    assert saved.manifest["settings"]["mixer"] == "lab:Recording"
    for sizes, values, state, best, taken, present in lab.Recording.calls[
        -2:
    ]:  # the online one, and the target
        assert sizes == (3, 15, 4) and state.shape == (*values.shape[:2], 15)
        assert torch.equal(taken.sum(-1) > 0, present) and torch.equal(values[~present], best[~present])
        assert (values <= best).all() and 0 < (values == best).float().mean() < 1


def test_a_loss_term_is_descended_and_reported():
    with built(config_for("mappo", extra_loss="lab:prefer_last", **BRIEF)) as trained:
        reported = trained.train()["learners"]["default_policy"]
        policy = marl.load_policy(trained.save_to_path("saved"))
    assert set(policy.act(CueMatching().reset(0)[0]).values()) == {3}
    assert reported["rows"] > 200 and reported["total_loss"] == pytest.approx(reported["push"], abs=2)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"mixer": "lab:Unsummed"}, r"mixer: .* must return \[B, T\]"),
        ({"mixer": "torch.nn:Flatten.forward"}, "could not be built: 'int' object has no attribute"),
        ({"mixer": "math:sqrt"}, r"mixer: .*Mixer\(agents, state_size\)"),
        ({"mixer": "math:pow"}, "mixer: it must be a torch.nn.Module"),
        ({"mixer": "lab:Recordin"}, "mixer: lab has no callable.*Recording"),
        ({"mixer": lab.Unsummed(3, 15)}, "give the class Unsummed"),
        ({"extra_loss": "lab:Unsummed"}, "not the class Unsummed"),
        ({"extra_loss": "lab:named_lr"}, "reports 'lr' itself"),
        ({"mixer": "resq"}, "qmix, vdn, null, or your own"),
        ({"extra_loss": "lab:bare_term"}, "extra_loss must return a dict"),
    ],
)
def test_wrong_code_is_named(settings, cause):
    with pytest.raises(ConfigError, match=cause), built(config_for("qmix", **settings, **BRIEF)) as trained:
        trained.train()


@pytest.mark.parametrize(
    ("name", "given", "cause"),
    [
        ("PPO", {"based_on": "ppo"}, "one of marl's own"),
        ("my idea", {"based_on": "ppo"}, "letters, digits"),
        ("mine", {"based_on": "a3c"}, "based_on is an algorithm"),
        ("mine", {"actor": "q"}, "or else settings, objective, learner"),
        ("mine", {"based_on": "ppo", "actor": torch.nn.Linear}, "model_config.encoder"),
        ("mine", {"based_on": "ppo", "learner": parts.OffPolicyLearner}, "must extend ReplaySettings"),
    ],
)
def test_parts_that_do_not_fit_are_refused(name, given, cause):
    with pytest.raises(ConfigError, match=cause):
        marl.register_algorithm(name, **given)


def test_new_algorithms_leave_the_old_ones_alone():
    class Mine(QMIX):
        pass

    other = marl.register_algorithm("other", based_on=QMIX)
    kinds = [
        config.algo_class for config in (QMIXConfig(), Mine.get_default_config(), other.get_default_config())
    ]
    assert kinds == [QMIX, Mine, other]


def test_an_objectives_own_parameter_is_trained_and_restored():
    config = lab.Drifter.get_default_config().update_from_dict({"env": "cue-matching", **BRIEF})
    with built(config) as trained:
        before = trained.train()["learners"]["default_policy"]["drift"]
        trained.save_to_path("saved")
    with built(config) as again:
        again.restore_from_path("saved")
        assert again.train()["learners"]["default_policy"]["drift"] > 1.9 * before > 0


def test_an_objective_cannot_drop_an_extra_loss_in_silence():
    config = lab.Forgetful.get_default_config().update_from_dict({"env": "cue-matching", **BRIEF})
    config.update_from_dict({"extra_loss": "lab:prefer_last"})
    with built(config) as trained, pytest.raises(ConfigError, match="loss leaves out extra_loss"):
        trained.train()


def test_start_from_leaves_another_mixer_behind():
    with built(config_for("qmix", mixer="lab:Unsummed")) as first:
        first.save_to_path("saved")
    with built(config_for("qmix", mixer="lab:Recording", extra_loss="lab:named_value", **BRIEF)) as trained:
        trained.start_from("saved")
        assert "value" in trained.train()["learners"]["default_policy"]


def test_start_from_takes_any_actor_that_fits():
    with built(config_for("ppo", **BRIEF)) as trained:
        learn(trained, 9)
        weights = Checkpoint(trained.save_to_path("ppo")).read("policy")["default_policy"]
    with built(config_for("mappo", seed=1)) as other:
        other.start_from("ppo")
        taken = other.get_module().get_state()
        with pytest.raises(ConfigError, match="another algorithm"):
            other.restore_from_path("ppo")
    assert all(np.array_equal(taken[name], each) for name, each in weights.items())
    with built(config_for("dqn")) as other, pytest.raises(ConfigError, match="kind of actor"):
        other.start_from("ppo")


def test_from_checkpoint_names_the_code_that_it_lacks(caplog):
    with built(config_for("mappo").callbacks(lab.Logging)) as trained:
        trained.save_to_path("saved")
    MAPPO.from_checkpoint("saved").stop()
    assert "The saved run had callbacks" in caplog.text


@pytest.mark.slow
def test_an_own_algorithm_is_swept_on_remote_runners_with_async_sampling_and_reported():
    placed = ["num_env_runners=1", "num_learners=1", "num_cpus_per_env_runner=0.5", "sampling=async"]
    command(
        "sweep", ROOT / "examples/happo.yaml", *placed, "--grid", "share_weights=true,false", "--out", "out"
    )
    scores = [
        json.loads(file.read_text())["episode_return"] for file in Path("out").glob("*/evaluation.json")
    ]
    assert len(scores) == 2 and min(scores) > 9 and "covering 2 runs" in marl_says("report", "out")

"""What a resume records, and how `best` is ranked after one."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from harness import ROOT, lines, marl_says

from marl.config.experiment import check_experiment
from marl.runs.checkpoint import Checkpoint
from marl.runs.ranking import task_of

BASE = {
    "algorithm": "ppo",
    "env": "recorded:Prized",
    "env_config": {"prize": 10},
    "seed": 0,
    "train_batch_size_per_learner": 100,
    "min_sample_timesteps_per_iteration": 0,
    "checkpoint_every_s": 1e-9,
    "keep_checkpoints": 1,
    "stop": {"env_steps": 100},
}


def train(*words, out="run"):
    Path("e.yaml").write_text(json.dumps(BASE))
    marl_says("train", "e.yaml", *words, "--out", out)


def resume(steps, *words):
    return marl_says("resume", "run", f"stop.env_steps={steps}", *words)


def events(kind):
    return [each for each in lines("run/events.jsonl") if each["kind"] == kind]


def best():
    return Checkpoint("run/best").manifest["run"]["env_steps"]


def kept():
    return sorted(int(each.name[5:]) for each in Path("run/checkpoints").iterdir())


def test_a_new_task_is_recorded_and_ranked_alone_and_the_old_best_stays():
    train()
    said = resume(400, "env_config.prize=1", "env_config.url=x")
    assert events("resumed")[0]["changes"] == {
        "env_config.prize": {"old": 10, "new": 1},
        "env_config.url": {"new": "x"},
        "stop.env_steps": {"old": 100, "new": 400},
    }
    assert "env_config.prize from 10 to 1; env_config.url from unset to x" in said
    assert yaml.safe_load(Path("run/logs/config-1.yaml").read_text())["env_config"] == {"prize": 10}
    assert best() == 400 and kept() == [100, 400]
    (event,) = events("best_ranked_anew")
    assert event["kept"] == "checkpoints/step_000000000100" and "env_config.prize" in event["message"]
    marl_says("report", "run")
    assert "run had another env_config.prize, env_config.url until 100" in Path("report.html").read_text()


def test_an_edit_of_the_file_itself_counts_too():
    train()
    file = Path("run/config.yaml")
    file.write_text(file.read_text().replace("prize: 10", "prize: 1"))
    resume(200, "--local")
    assert events("resumed")[0]["changes"] == {
        "env_config.prize": {"old": 10, "new": 1},
        "stop.env_steps": {"old": 100, "new": 200},
    }
    assert best() == 200


@pytest.mark.parametrize("change", ["layer_norm=false", "robust_normalization=false", "min_critic_width=0"])
def test_a_change_that_the_saved_weights_would_undo_is_refused(change):
    train()
    before = Path("run/config.yaml").read_text()
    said = marl_says("resume", "run", "stop.env_steps=200", change, status=2)
    assert f"{change.split('=')[0]} cannot change on a resume" in said
    assert Path("run/config.yaml").read_text() == before


def test_a_change_in_the_first_stage_is_recorded():
    train("pretrain.stop.env_steps=100")
    for name in ("checkpoints", "logs"):
        shutil.rmtree(f"run/{name}")
    Path("run/best").unlink()
    resume(100, "pretrain.stop.env_steps=200")
    assert events("resumed")[0]["changes"] == {"pretrain.stop.env_steps": {"old": 100, "new": 200}}


def test_a_saved_opponent_goes_by_its_weights():
    groups = "groups={a: [agent_0], b: [agent_1, agent_2]}"
    train(groups, out="rival")
    train(groups, "fixed_groups={b: {policy: rival}}")
    resume(200, "lr=0.01")
    assert not events("best_ranked_anew") and list(events("resumed")[0]["changes"]) == [
        "lr",
        "stop.env_steps",
    ]
    marl_says("resume", "rival", "stop.env_steps=200")
    resume(300, "fixed_groups={b: {policy: rival}}")
    assert "fixed_groups.b changed" in events("best_ranked_anew")[0]["message"]


def test_the_scores_of_an_earlier_release_do_not_compete():
    shutil.copytree(ROOT / "tests/stored/f84c83e/ppo", "run", symlinks=True)
    manifest = json.loads((file := Path("run/best/checkpoint.json")).read_text())
    manifest["run"]["score"] = 1e9
    file.write_text(json.dumps(manifest))
    resume(256, "keep_checkpoints=1")
    assert best() == 256 and kept() == [128, 256]
    assert "an earlier release" in events("best_ranked_anew")[0]["message"]
    assert set(events("resumed")[0]["changes"]) <= {"stop.env_steps", "keep_checkpoints", "import_folders"}


def stages(first, last):
    return (
        f"curriculum=[{{options: {{size: {first}}}, until: {{env_steps: 5}}}}, {{options: {{size: {last}}}}}]"
    )


@pytest.mark.parametrize(
    ("change", "is_another"),
    [
        *[(each, True) for each in ("team_reward=sum", "env_vars.LEVEL=2", "max_episode_steps=3", "seed=1")],
        *[(each, True) for each in ("evaluation_duration=3", "evaluation_interval=null", stages(1, 3))],
        ("evaluation_config.env_config.prize=2", True),
        ("env_config.url=ftp://me:old@elsewhere", True),
        *[(each, False) for each in ("lr=0.1", "num_env_runners=2", "evaluation_interval=5", stages(0, 2))],
        ("evaluation_config.num_envs_per_env_runner=2", False),
        ("env_config.url=ftp://me:new@host", False),
    ],
)
def test_which_settings_make_another_task(change, is_another):
    first = ["evaluation_interval=1", stages(1, 2), "env_config.url=ftp://me:old@host"]
    before = check_experiment("e", BASE, first)
    after = check_experiment("e", before.given, [change])
    assert (task_of(before.settings, {}) != task_of(after.settings, {})) == is_another

import copy
import json
import pickle
from contextlib import nullcontext
from pathlib import Path

import pytest
from harness import ROOT, batch_of, built, config_for, lines, marl_says, play
from lab import BatchedSized

from marl.envs import parallel_env
from marl.envs.games import CueMatching
from marl.errors import ConfigError, EnvError
from marl.runs.checkpoint import Checkpoint

STAGES = [
    {"options": {"steps": 2}, "until": {"episode_length": {"below": 3}}},
    {"options": {"steps": 4}, "until": {"episode_return": 99, "env_steps": 480}},
    {"options": {"steps": 8}},
]
ROUNDS = {"train_batch_size_per_learner": 160, "min_sample_timesteps_per_iteration": 0, "num_epochs": 1}


@pytest.mark.parametrize(
    ("env", "stepping"),
    [
        ("lab:Sized", "serial"),
        ("lab:BatchedSized", "serial"),
        pytest.param("lab:Sized", "processes", marks=pytest.mark.slow),
        pytest.param("lab:BatchedSized", "processes", marks=pytest.mark.slow),
    ],
)
def test_stages_reach_the_env_evaluation_has_the_last_and_a_checkpoint_keeps_the_place(env, stepping):
    config = config_for(
        "ppo", env, curriculum=STAGES, env_stepping=stepping, num_envs_per_env_runner=2, **ROUNDS
    )

    def iteration(algorithm):
        result = algorithm.train()
        return result["curriculum_stage"], result["env_runners"]["episode_len_mean"]

    with built(config) as trained:
        assert trained.evaluate()["env_runners"]["episode_len_mean"] == 8
        assert [iteration(trained) for _ in range(2)] == [(0, 2), (1, 4)]
        trained.save_to_path("saved")
    with built(config) as again:
        again.restore_from_path("saved")
        assert [iteration(again) for _ in range(2)] == [(1, 4), (2, 8)]


@pytest.mark.slow
def test_a_sparse_task_is_learned_only_with_its_curriculum():
    def score(name, *words):
        words = [*words, "seed=0", "final_evaluation_episodes=30", "checkpoint_every_s=2"]
        marl_says("train", ROOT / "examples/rendezvous.yaml", *words, "--out", name)
        return json.loads(Path(name, "evaluation.json").read_text())["episode_return"]

    assert score("with", "stop.env_steps=16000") > 0.8
    assert score("without", "stop.env_steps=16000", "curriculum=null") == 0
    stages = {row["env_steps"]: row["curriculum_stage"] for row in lines("with/metrics.jsonl")}
    assert stages[Checkpoint("with/best").manifest["run"]["env_steps"]] == max(stages.values())
    marl_says("report", "with", "--out", "report.html")
    assert "curriculum_stage" in Path("report.html").read_text()


@pytest.mark.parametrize(
    ("env", "stages", "cause"),
    [
        ("lab:Optionless", STAGES, r"reset\(\) must take `options`"),
        ("cue-matching", STAGES, "never reads 'steps'"),
        ("lab:Sized", [STAGES[0], {"options": {"steps": 8, "stpes": 9}}], "never reads 'stpes'"),
        ("lab:BatchedSized", [STAGES[0], {"options": {"steps": 8, "stpes": 9}}], "never reads 'stpes'"),
        ("lab:Sized", STAGES[:2], "the last stage has no `until`"),
        ("lab:Sized", STAGES[::-1], "each stage but the last needs an `until`"),
        ("lab:Sized", [STAGES[0] | {"until": {"won": "high"}}, STAGES[2]], "a number to reach"),
        (
            "lab:Sized",
            [STAGES[0] | {"until": {"episode_retrun": 1}}, STAGES[2]],
            "Did you mean 'episode_return'",
        ),
    ],
)
def test_one_that_could_not_work_is_refused(env, stages, cause):
    config = config_for("ppo", env, curriculum=stages, **ROUNDS)
    with pytest.raises((ConfigError, EnvError), match=cause), built(config) as trained:
        trained.train(), trained.train()


class Using(CueMatching):
    def __init__(self, use):
        super().__init__()
        self.use = use

    def reset(self, seed=None, options=None):
        self.kept = self.use(options)
        return super().reset(seed)


@pytest.mark.parametrize(
    "use",
    [dict, copy.copy, copy.deepcopy, pickle.dumps, json.dumps, lambda o: {**o}, lambda o: {"level": 0} | o],
)
def test_any_use_of_the_whole_options_reads_them(use):
    with batch_of(lambda: Using(use), stages=[{}, {"level": 9}], reset_options={}) as envs:
        play(envs, 1)


@pytest.mark.parametrize("reads", [True, False])
def test_options_that_are_kept_must_be_read_before_the_next_stage(reads):
    env, stages = Using(lambda options: options), [{"level": 1}, {"level": 9}]
    with batch_of(lambda: env, stages=stages, reset_options=stages[0]) as envs:
        for _ in range(5):
            play(envs, 1)
            assert not reads or env.kept["level"] == 1
        envs.reset_options = stages[1]
        with nullcontext() if reads else pytest.raises(ConfigError, match="never reads 'level'"):
            play(envs, 1)


def test_a_pettingzoo_view_passes_the_options_on():
    env = parallel_env(BatchedSized)
    assert env.reset(options={"steps": 7})[0]["one"].tolist() == [7]


def test_a_metric_that_comes_late_is_waited_for_and_an_early_end_is_told(caplog):
    stages = [STAGES[0] | {"until": {"metrics/late": 1}}, STAGES[1] | {"until": {"never": 1}}, STAGES[2]]
    values = {"algorithm": "ppo", "env": "lab:LateMetric", "curriculum": stages, "best_by": "metrics/late"}
    Path("mine.yaml").write_text(json.dumps(values | ROUNDS))
    said = marl_says("train", "mine.yaml", "stop.env_steps=800", "--out", "run")
    assert [row["curriculum_stage"] for row in lines("run/metrics.jsonl")] == [0, 0, 1, 1, 1]
    assert "has reported 'never'" in caplog.text and "only to stage 1" in said


def test_rllibs_recipe_changes_the_env_and_says_what_does_not_last():
    def change(algorithm, **values):
        def rebuild(runner):
            runner.config.environment(env_config=values)
            runner.make_env()

        algorithm.env_runner_group.foreach_env_runner(rebuild)

    with built(config_for("ppo", **ROUNDS)) as trained:
        change(trained, steps=2)
        result = trained.train()
        assert result["env_runners"]["episode_len_mean"] == 2 and result["events"] == {"env_rebuilt": 1}
        with pytest.raises(ConfigError, match="changed the agents or spaces"):
            change(trained, agents=2)

"""`marl eval` on held-out env configs, beside scripts, and with other runs' teammates."""

from pathlib import Path

import numpy as np
import pytest
from harness import marl_says, trainer_for
from watched import scored


def saved(folder, env="cue-matching", algorithm="vdn", **settings):
    with trainer_for(algorithm, env, **settings) as trainer:
        trainer.save_to_path(folder)


def test_each_env_config_is_scored_apart_beside_a_script_in_the_working_folder():
    saved("run", num_envs_per_env_runner=3)
    Path("my_scripts.py").write_text("from watched import expert")
    Path("maps.yaml").write_text("env_configs:\n- {steps: 3}\n- {steps: 7}")
    found = scored("run", "--env-configs", "maps.yaml", "--baseline", "my_scripts:expert", "--episodes", 4)
    short, long = found["env_configs"]
    assert (short["env_config"], long["env_config"]) == ({"steps": 3}, {"steps": 7})
    assert [each["baselines"]["my_scripts:expert"]["episode_return"] for each in (short, long)] == [3, 7]
    alone = scored("run", "env_config.steps=7", "--episodes", 4)
    assert long["by_episode"] == alone["by_episode"] and long["episode_return"] < 7
    assert long["baselines"]["random"] == alone["baselines"]["random"]
    Path("bare.json").write_text('[{"steps": 4}]')
    said = marl_says("eval", "run", "--env-configs", "[{steps: 2}]", "--env-configs", "bare.json")
    assert 'With env_config {"steps": 2}' in said and 'With env_config {"steps": 4}' in said


def test_one_baseline_script_plays_all_the_groups_that_learned():
    saved("run", groups={"a": "agent_0", "b": "agent_1", "c": "agent_2"}, team_reward="mean")
    Path("whole_team.py").write_text("import watched as w\nact = lambda o, i: len(o) == 3 and w.expert(o, i)")
    found = scored("run", "--baseline", "whole_team:act", "--episodes", 2)
    assert found["baselines"]["whole_team:act"]["episode_return"] == 10


def test_a_baseline_whose_actions_do_not_exist_gets_no_score_and_is_named(caplog):
    saved("run")
    found = scored("run", "--baseline", "experts:nonsense", "--episodes", 1)
    assert found["baselines"]["experts:nonsense"]["failed_episodes"] == 1
    assert "--baseline experts:nonsense failed. ValueError: The action 17" in caplog.text


def test_greedy_or_sampling_is_chosen_once_and_on_the_runs_own_env(monkeypatch):
    from marl.runs.checkpoint import keep_acting
    from marl.sampling.evaluation import ActingChoice

    def choose(self, runners, *_):
        chosen_on.extend(runners.each(lambda runner: runner.settings.env_config))
        self.take("sampling", 0)

    chosen_on = []
    saved("run", algorithm="ppo")
    keep_acting(Path("run"), None)
    monkeypatch.setattr(ActingChoice, "choose", choose)
    found = scored("run", "seed=1", "--env-configs", "[{steps: 2}, {steps: 3}]", "--episodes", 2)
    assert chosen_on == [{}] and [each["acting"] for each in found["env_configs"]] == ["sampling"] * 2


def always(action, folder):
    with trainer_for("vdn", "watched:Greeting", dueling=False, num_envs_per_env_runner=2) as trainer:
        ((group, weights),) = trainer.learners.acting_weights().items()
        (bias,) = (name for name, each in weights.items() if name.endswith("bias") and each.size == 2)
        weights[bias] = 1000 * np.eye(2, dtype=np.float32)[action].reshape(weights[bias].shape)
        trainer.set_weights({group: weights})
        trainer.save_to_path(folder)


def test_runs_with_different_conventions_fail_together():
    for folder, action in {"a": 0, "b": 1, "c": 0}.items():
        always(action, folder)
    found = scored("a", "--with", "b", "--with", "c", "--episodes", 3)
    assert [[each["episode_return"] for each in row] for row in found["table"]] == [
        [5, 0, 5],
        [0, 5, 0],
        [5, 0, 5],
    ]
    assert (found["row_agents"], found["column_agents"]) == (["agent_0"], ["agent_1"])
    assert "own teammates: 5.000. With another run's: 0.000" in marl_says("eval", "a", "--with", "b")


@pytest.mark.parametrize("env", ["cue-matching", "vmas"])
def test_a_run_with_itself_scores_as_it_does_alone(env):
    config = {"scenario": "navigation", "max_steps": 6} if env == "vmas" else {}
    saved("run", env, env_config=config, recurrent=True, num_envs_per_env_runner=2)
    pairs, alone = scored("run", "--with", "run", "--episodes", 4), scored("run", "--episodes", 4)
    assert pairs["table"][0][1]["episode_return"] == pytest.approx(alone["episode_return"])
    assert alone["episode_return"] != pytest.approx(alone["baselines"]["random"]["episode_return"])


@pytest.mark.parametrize(
    ("other", "words", "cause"),
    [
        ({"env_config": {"agents": 2}}, ["--with", "other"], "the same agents"),
        ({"communication": "attention"}, ["--with", "other"], "cannot exchange messages"),
        (None, ["--with", "run", "--baseline", "watched:expert"], "cannot be combined"),
        (None, ["--env-configs", "{steps: 2}"], "takes a list"),
        (None, ["--env-configs", "steps=2"], "takes a list"),
        (None, ["--env-configs", "[{steps: 2}, {agents: 5}]"], 'With the entry {"agents": 5}'),
        (None, ["--baseline", "watched:Drawn.render"], "must take (observations, infos)"),
        (None, ["--baseline", "watched:Tuned"], "must take no argument"),
        (None, ["--baseline", "nowhere:expert"], "no module 'nowhere'"),
        (None, ["--baseline", "watched:export"], "Did you mean 'expert'"),
    ],
)
def test_what_cannot_be_scored_is_refused(other, words, cause):
    saved("run")
    if other:
        saved("other", **other)
    assert cause in marl_says("eval", "run", *words, status=2)

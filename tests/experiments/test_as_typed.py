"""Experiment files with the slips that people make read as clean ones do."""

from pathlib import Path

import pytest

from marl.config.experiment import load_experiment
from marl.envs.active_pose.options import Options
from marl.errors import ConfigError

HEAD = "algorithm: qmix\nenv: cue-matching\n"


def loaded(text, *overrides):
    Path("mine.yaml").write_text(text)
    return load_experiment("mine.yaml", overrides).to_json()


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        ("lr: 0.1\t\n\t\ngamma:\t0.5 \t# why\n\t# note\n", "lr: 0.1\ngamma: 0.5\n"),
        ("env_config: {a: 'x\ty',\tb: [1,\t2]}\t", 'env_config: {a: "x\\ty", b: [1, 2]}'),
        ("env_config:\nmodel_config:\ndevices:\nevaluation_config:\n  env_config:\n", ""),
        (
            "env_stepping: Threads\nteam_reward: SUM\nmixer: VDN",
            "env_stepping: threads\nteam_reward: sum\nmixer: vdn",
        ),
        (
            "devices: {policy: CPU, perception: CUDA}\nnum_gpus_per_env_runner: Auto",
            "devices: {perception: cuda}\nnum_gpus_per_env_runner: auto",
        ),
        (
            "model_config: {fcnet_activation: ReLU}\nfixed_groups: {a: Random}\ngroups: {a: [Sum]}",
            "model_config: {fcnet_activation: relu}\nfixed_groups: {a: random}\ngroups: {a: [Sum]}",
        ),
    ],
)
def test_it_reads_as_the_clean_file_does(typed, clean):
    assert loaded(HEAD + typed) == loaded(HEAD + clean)


def test_an_empty_mapping_keeps_what_is_extended_and_a_users_own_words_keep_their_case():
    assert loaded("extends: active-pose\nenv_config:\n  # people: 3\n")["env_config"]["people"] == 7
    assert loaded(HEAD + "env_config: {team_reward: SUM}")["env_config"] == {"team_reward": "SUM"}
    assert loaded("extends: active-pose-crowd\nstop:\npretrain:\n  env_config:") == loaded(
        "extends: active-pose-crowd"
    )
    assert Options.check({"scene": "Crowd"}).people == 20


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("LR: 0.1", "Did you mean 'lr'"),
        ("Gamma: 0.1", "Did you mean 'gamma'"),
        ("replay_capacity: 100,000", "Write 100_000; put"),
        ("replay_capacity: 1,000,000", "Write 1_000_000; put"),
        ("grad_clip: 1,250", "Write 1_250, or 1.250 if that is a decimal"),
        ("lr: 0,001", "Write 0.001; put"),
        ("devices:\n\tpolicy: cpu", "Indent with spaces"),
    ],
)
def test_the_cure_is_the_right_one(typed, cause):
    with pytest.raises(ConfigError, match=cause):
        loaded(HEAD + typed)


@pytest.mark.parametrize("anchored", ["x" * 1000, f"[{'x' * 1000}]"])
def test_aliases_of_a_long_text_are_refused_at_the_list_that_passes_the_limit(anchored):
    with pytest.raises(ConfigError, match=r"line 6: it holds more than 2,000,000 characters"):
        loaded(f"{HEAD}env_config:\n  a: &a {anchored}\n  b:\n" + "  - *a\n" * 20_000)

"""Learning from `input`."""

import json
import math
import shutil
from pathlib import Path

import cameras
import experts
import fakes
import numpy as np
import pytest
import small_games
import torch
from harness import (
    built,
    config_for,
    events,
    greedy_return,
    lines,
    marl_says,
    played_by,
    trainer_for,
)
from recorded import Prized

import marl
from marl.algorithms.losses import conservative_loss
from marl.algorithms.nn.distributions import FORBIDDEN
from marl.envs.games import CueMatching, TwoStep
from marl.errors import ConfigError
from marl.experiments.scoring import score_run
from marl.schema.values import scheduled

SMALL = {"train_batch_size_per_learner": 64, "model_config": {"fcnet_hiddens": [32, 32]}}


@pytest.fixture
def demos():
    return experts.write("demos", CueMatching(), experts.cue)


def learn_input(trainer):
    while trainer.loop.owes_updates:
        result = trainer.train()
    assert trainer.env_steps == 0
    return result["learners"]["default_policy"]


def test_the_conservative_loss_on_paper():
    scores = torch.tensor([[[[0.0, math.log(3), FORBIDDEN], [50.0, 0.0, 0.0]]]])
    loss = conservative_loss(scores, torch.tensor([[[[0], [1]]]]), torch.tensor([[[True, False]]]))
    assert loss.item() == pytest.approx(math.log(4))


def test_exploration_starts_lower_after_input():
    def start(**given):
        settings = config_for("qmix", **given).settings()
        return scheduled(settings.epsilon, 0), settings.softmax_temperature

    assert start() == start(input="sampler") == (1, 0.001) and start(input="demos") == (0.2, 0.001)
    assert start(input="demos", epsilon=0.5) == (0.5, 0)


def test_bc_needs_no_env_and_resumes_and_is_scored_later(demos):
    Path("clone.yaml").write_text("{algorithm: bc, input: demos, input_updates: 30, seed: 0}")
    marl_says("train", "clone.yaml", "--out", "run")
    assert "has ended" in marl_says("resume", "run")
    marl_says("resume", "run", "input_updates=100")
    rows = [(row["env_steps"], row["input_updates"]) for row in lines("run/metrics.jsonl")]
    assert rows == [(0, 30), (0, 100)] and Path("run/best").resolve().name.endswith("00100")
    assert played_by(marl.load_policy("run"), CueMatching()) == 10
    assert score_run(Path("run"), ["env=cue-matching"], 4)["episode_return"] == 10


def test_an_offline_run_builds_its_env_only_to_be_scored(demos, monkeypatch):
    words = "cue-matching", "algorithm=bc", "input=demos", "input_updates=100"
    with monkeypatch.context() as patch:
        patch.setattr(CueMatching, "__init__", lambda *_: pytest.fail("an env was built"))
        marl_says("train", *words, "final_evaluation_episodes=0", "--out", "unscored")
    marl_says("train", *words, "final_evaluation_episodes=3", "--out", "scored")
    assert json.loads(Path("scored/evaluation.json").read_text())["episode_return"] == 10
    other = "env_config.agents=2", "final_evaluation_episodes=3"
    assert "another team" in marl_says("train", *words, *other, "--out", "refused", status=2)


@pytest.mark.parametrize("algorithm", ["qmix", "masac", "mappo"])
def test_a_resumed_run_learns_from_input_as_an_unbroken_one(algorithm, demos, monkeypatch):
    monkeypatch.setattr("marl.training.recordings.ROUND_UPDATES", 5)
    with trainer_for(algorithm, input=demos, input_updates=10, **SMALL) as unbroken:
        unbroken.train()
        unbroken.save_to_path("half")
        unbroken.train()
        weights = unbroken.learners.acting_weights()
    with trainer_for(algorithm, input=demos, input_updates=10, **SMALL) as resumed:
        resumed.restore_from_path("half")
        learn_input(resumed)
        np.testing.assert_equal(resumed.learners.acting_weights(), weights)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "game", "script"),
    [
        ("qmix", "Cues", experts.cue),
        ("dqn", "Survival", experts.cue),
        ("masac", "Masked", experts.cue),
        ("masac", "Pointing", experts.pointer),
        ("mappo", "Together", experts.cue),
        ("ppo", "Pointing", experts.pointer),
    ],
)
def test_a_script_starts_training_off_and_its_skill_is_kept(algorithm, game, script):
    env = getattr(small_games, game)()
    experts.write("demos", env, script)
    own = {"critic_warmup": 128} if "ppo" in algorithm else {"num_steps_sampled_before_learning_starts": 0}
    own |= SMALL | {"min_sample_timesteps_per_iteration": 128}
    with trainer_for(algorithm, f"small_games:{game}", input="demos", input_updates=300, **own) as trainer:
        learn_input(trainer)
        for _ in range(3):
            assert greedy_return(trainer) > 0.9 * env.best
            statistics = trainer.train()["learners"]["default_policy"]
        assert greedy_return(trainer) > 0.9 * env.best
    assert statistics["conservative_loss" if algorithm in ("qmix", "dqn") else "cloning_loss"] != 0


@pytest.mark.parametrize("algorithm", ["qmix", "masac"])
def test_values_stay_in_range_on_a_few_random_episodes(algorithm):
    marl_says("record", "cue-matching", "--script", "random", "--episodes", 20, "--out", "demos")
    with trainer_for(algorithm, input="demos", offline=True, input_updates=500) as trainer:
        assert 0 < learn_input(trainer)["q_mean"] < 10  # which is the best return
        assert greedy_return(trainer) > 4  # random play earns 2.5


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "game"), [("qmix", "Corridor"), ("masac", "Corridor")])
def test_offline_learning_beats_the_random_play_that_it_is_given(algorithm, game):
    env = getattr(small_games, game)()
    experts.write("demos", env, seeds=range(100))
    settings = SMALL | {"offline": True, "gamma": 0.9, "input_updates": 500}
    with trainer_for(algorithm, f"small_games:{game}", input="demos", **settings) as trainer:
        assert 0 < learn_input(trainer)["q_mean"] < 3.5  # the best policy's values are about 2.5
        assert greedy_return(trainer) == env.best  # random play earns about 0.4
    assert not events("values_out_of_range")


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["qmix", "vdn"])
def test_offline_learning_does_not_wait_for_ever_where_the_recording_mostly_waits(algorithm):
    random = np.random.default_rng(0)

    def dawdle(observations, infos):
        return {agent: int(random.random() < 0.25) for agent in observations}

    experts.write("demos", small_games.Ladder(), dawdle, seeds=range(100))
    settings = SMALL | {"offline": True, "input_updates": 1500}
    with trainer_for(algorithm, "small_games:Ladder", input="demos", **settings) as trainer:
        assert 0 < learn_input(trainer)["q_mean"] < 1.2
        assert greedy_return(trainer) == 1  # the recording's commonest action earns 0


@pytest.mark.slow
def test_a_recurrent_clone_remembers():
    words = "--script", "experts:Remembering", "--episodes", 40, "--out", "demos"
    marl_says("record", "cue-matching", "env=fakes:Recall", *words)
    settings = SMALL | {"recurrent": True, "sequence_length": 4, "input_updates": 200}
    with trainer_for("bc", "fakes:Recall", input="demos", **settings) as trainer:
        learn_input(trainer)
        assert greedy_return(trainer) == 4


@pytest.mark.parametrize(
    ("dtype", "perception"),
    [("float32", "cameras:small"), ("uint8", {"model": "cameras:small", "fine_tune": True})],
)
def test_raw_frames_go_through_this_runs_perception(dtype, perception):
    experts.write("demos", env := cameras.Spots(dtype=dtype), experts.spot)
    with trainer_for("bc", None, input="demos", perception=perception, input_updates=60, **SMALL) as trainer:
        learn_input(trainer)
        trainer.save_to_path("clone")
    assert "features of a 16x16x3 image" in trainer.team.describe()
    assert played_by(marl.load_policy("clone"), env) > 4.5


@pytest.mark.slow
def test_all_runners_perceive_a_recording_and_their_number_changes_nothing(monkeypatch):
    monkeypatch.setattr("marl.training.recordings.MOST_PERCEIVED", 3)
    experts.write("demos", cameras.Spots(), experts.spot)
    settings = SMALL | {"input": "demos", "perception": "cameras:small", "num_cpus_per_env_runner": 0.5}
    with trainer_for("bc", "cameras:Spots", **settings) as trainer:
        alone = list(trainer._input._streams())
    with trainer_for("bc", "cameras:Spots", **settings | {"num_env_runners": 2}) as trainer:
        call, asked = trainer.runners.call, []

        def losing_a_first_answer(calls):
            asked.append(list(calls))
            return {runner: each for runner, each in call(calls).items() if (runner, len(asked)) != (1, 1)}

        with monkeypatch.context() as patch:
            patch.setattr(trainer.runners, "call", losing_a_first_answer)
            shared = list(trainer._input._streams())
            assert asked[:3] == [[1, 2], [1], [1, 2]] and len(alone) > 3
            patch.setattr("marl.training.recordings.MOST_PERCEIVERS", 1)
            assert len(list(trainer._input._streams())) == len(alone)
            assert asked[-len(alone) :] == [[1]] * len(alone)
    np.testing.assert_equal(shared, alone)


def test_a_run_folder_stands_for_its_recording_or_else_its_replay():
    short = "cue-matching", "stop.env_steps=128", "min_sample_timesteps_per_iteration=1"
    short += "final_evaluation_episodes=0", "evaluation_interval=null"
    on_policy = "algorithm=ppo", "train_batch_size_per_learner=128"
    marl_says("train", *short, *on_policy, "output=first/steps", "--out", "first/run")
    marl_says("train", *short, *on_policy, "output=first/steps", "--out", "other")
    marl_says("train", *short, "algorithm=vdn", "--out", "replayed")
    marl_says("train", *short, *on_policy, "--out", "bare")
    shutil.move("first", "moved")
    steps = sum(lines(f"{run}/metrics.jsonl")[-1]["env_steps"] for run in ("moved/run", "replayed"))
    with trainer_for("qmix", input=["moved/run", "replayed"], input_updates=2) as trainer:
        assert math.isfinite(learn_input(trainer)["total_loss"])
    assert [each["steps"] for each in events("input_read")] == [steps]
    for run, settings, problem in [
        ("bare", {}, "had no `output` and saved no replay"),
        ("other", {}, "which is gone"),
        ("replayed", {"frame_stack": 2}, "stacking or `perception` differ"),
        ("replayed", {"team_reward": "sum"}, "`team_reward`"),
    ]:
        with pytest.raises(ConfigError, match=problem), trainer_for("qmix", input=run, **settings):
            pass


@pytest.mark.parametrize(("algorithm", "prize", "count"), [("vdn", 0, 1), ("vdn", 1, 0), ("bc", 0, 0)])
def test_a_recording_with_no_reward_is_reported_where_rewards_matter(algorithm, prize, count):
    experts.write("demos", Prized(prize), seeds=[0])
    with trainer_for(algorithm, None, input="demos", input_updates=1) as trainer:
        learn_input(trainer)
    assert len(events("no_reward")) == count


def test_an_action_that_its_mask_forbids_counts_as_legal():
    def stubborn(observations, infos):
        return {agent: (cue + 1) % 4 for agent, cue in experts.cue(observations, infos).items()}

    experts.write("demos", small_games.Masked(), stubborn)
    with trainer_for("bc", None, input="demos", input_updates=2) as trainer:
        assert learn_input(trainer)["cloning_loss"] < 2


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        (["algorithm=bc"], "it needs `input`"),
        (["input=nothing"], "nothing does not exist"),
        (["input=demos", "env_config.agents=2"], "Its agents are 'agent_0', 'agent_1', 'agent_2', not"),
        (["input=demos", "env_config.cues=5"], "The observation of 'agent_0' differs"),
        (["input=demos", "output=demos"], "is also in `input`"),
        (["input=demos", "algorithm=bc", "output=steps"], "cannot be combined with output"),
        (["input=demos", "self_play=true"], "cannot be combined with self_play"),
        (["input=demos", "algorithm=ppo", "env=null"], "needs an `env`"),
        (
            ["input=demos", "algorithm=bc", "env=null", "final_evaluation_episodes=2"],
            "Scoring needs an `env`",
        ),
        (["algorithm=qmix", "offline=true"], "set `input`"),
    ],
)
def test_what_cannot_work_is_refused_by_name(words, problem, demos):
    assert problem in marl_says("train", "cue-matching", *words, "--out", "run", status=2)
    assert not Path("run").exists()


def test_a_missing_state_is_refused_only_where_a_loss_reads_it():
    del (env := TwoStep()).state_space
    experts.write("demos", env)
    with trainer_for("mappo", "marl.envs.games:TwoStep", input="demos", input_updates=1) as trainer:
        assert "cloning_loss" in learn_input(trainer)
    refused = pytest.raises(ConfigError, match="The global state differs")
    with refused, trainer_for("qmix", "marl.envs.games:TwoStep", input="demos"):
        pass


@pytest.mark.slow
def test_rllibs_configs_take_recordings():
    experts.write("demos", fakes.CueMatching(), experts.cue)
    config = config_for("bc", input_updates=100).offline_data(input_="demos")
    config = type(config)().update_from_dict(config.to_dict())
    with built(config) as algorithm:
        assert algorithm.train()["input_updates"] == 100 and greedy_return(algorithm) == 10
    assert config_for("ppo", input="sampler").settings().input == []

"""Ray 1.x's keys, in each place where settings are written."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from harness import ROOT, built, config_for, lines, marl_says
from ray import tune
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.policy.policy import PolicySpec
from ray.tune.search.variant_generator import generate_variants
from ray.tune.utils.serialization import TuneFunctionDecoder, TuneFunctionEncoder

import marl
from marl.algorithms import QMIX, PPOConfig, QMIXConfig
from marl.algorithms.replay import EpisodeReplay
from marl.config import files
from marl.config.algorithm_settings import BATCH_SIZES
from marl.config.experiment import check_experiment, load_experiment
from marl.config.layers import nested
from marl.config.old_keys import COUNTERPARTS, UNMATCHED
from marl.envs.games import CueMatching
from marl.errors import ConfigError
from marl.schema.values import scheduled

JUMP = [[0, 5e-4], [200e3, 5e-4], [200e3, 1e-4], [400e3, 1e-4]]
EPISODES = {"replay_capacity": 5, "replay_capacity_unit": "episodes"}
TAKEN = [
    ("qmix", {"buffer_size": 5}, EPISODES),
    ("vdn", {"replay_buffer_config": {"type": "SimpleReplayBuffer", "capacity": 5}}, EPISODES),
    ("dqn", {"buffer_size": 5000}, {"replay_capacity": 5000}),
    ("qmix", {"learning_starts": 7}, {"num_steps_sampled_before_learning_starts": 7}),
    ("qmix", {"train_batch_size": 32}, {"train_batch_size_per_learner": 32}),  # RLlib's own default
    ("ppo", {"train_batch_size": 500}, {"train_batch_size_per_learner": 500, "fill_train_batch": True}),
    ("mappo", {"sgd_minibatch_size": 50, "num_sgd_iter": 3}, {"minibatch_size": 50, "num_epochs": 3}),
    ("ppo", {"lr": 0.1, "lr_schedule": JUMP}, {"lr": JUMP}),
    ("ppo", {"lr": 0.1, "lr_schedule": None, "lambda": 1}, {"lr": 0.1, "lambda_": 1}),
    ("ppo", {"horizon": 9, "num_gpus": 0.5}, {"max_episode_steps": 9, "num_gpus_per_learner": 0.5}),
    ("qmix", {"timesteps_per_iteration": 9}, {"min_sample_timesteps_per_iteration": 9}),
    ("qmix", {"observation_filter": "NoFilter"}, {"normalize_observations": False}),
    ("qmix", {"exploration_config": {"final_epsilon": 0}}, {"epsilon": [[0, 1], [10_000, 0]]}),
    (
        "dqn",
        {"exploration_config": {"type": "EpsilonGreedy", "warmup_timesteps": 5, "epsilon_timesteps": 20}},
        {"epsilon": [[0, 1], [5, 1], [25, 0.05]]},
    ),
    (
        "ppo",
        {"model": {"fcnet_hiddens": [8], "conv_filters": [[4, [3, 3], 2]], "max_seq_len": 20}},
        {"model_config": {"fcnet_hiddens": [8], "conv_filters": [[4, 3, 2]]}, "sequence_length": 20},
    ),
    (
        "ppo",
        {"framework": "torch", "kl_coeff": 0.0, "exploration_config": {"type": "StochasticSampling"}},
        {},
    ),
    ("ppo", {"multiagent": {"policies": ["all"], "policies_to_train": ["all"]}}, {}),
    ("vdn", {"mixer": "vdn"}, {}),
    (
        "ppo",
        {"evaluation_num_episodes": 3, "evaluation_config": {"horizon": 4, "render_env": False}},
        {"evaluation_duration": 3, "evaluation_config": {"max_episode_steps": 4}},
    ),
]


def experiment(algorithm, values, *overrides):
    Path("old.yaml").write_text(files.dump({"algorithm": algorithm, "env": "cue-matching", **values}))
    return load_experiment("old.yaml", overrides)


def trials_of(config):
    """The settings that Tune's trials would get."""
    return [
        type(config)().update_from_dict(each).settings() for _, each in generate_variants(config.to_dict())
    ]


@pytest.mark.parametrize(("algorithm", "old", "new"), TAKEN)
def test_an_old_key_gives_the_same_settings_wherever_it_is_written(algorithm, old, new):
    expected = config_for(algorithm, **new).settings()
    assert config_for(algorithm, **old).settings() == expected
    assert config_for(algorithm).training(**old).settings() == expected
    assert trials_of(config_for(algorithm, **old)) == [expected]
    assert experiment(algorithm, {"seed": 0, **old}).settings == expected
    overrides = [f"{key}={json.dumps(value)}" for key, value in flat(old)]
    assert experiment(algorithm, {"seed": 0}, *overrides).settings == expected
    searched = {key: tune.grid_search([value]) for key, value in old.items() if key in COUNTERPARTS}
    assert trials_of(config_for(algorithm).training(**old | searched)) == [expected]


def flat(values, prefix=""):
    for key, value in values.items():
        if isinstance(value, dict) and key != "multiagent":
            yield from flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def test_search_spaces_inside_old_keys():
    config = config_for("qmix").training(
        train_batch_size=tune.grid_search([32, 64]), model={"fcnet_hiddens": tune.choice([[8]])}
    )
    config.exploration(exploration_config={"epsilon_timesteps": tune.grid_search([5])})
    found = [(s.train_batch_size_per_learner, s.network.fcnet_hiddens, s.epsilon) for s in trials_of(config)]
    assert found == [(size, [8], [[0, 1], [5, 0.05]]) for size in (32, 64)]
    with pytest.raises(ConfigError, match="a search space is for Tune"):
        config.build_algo()


def test_old_keys_laid_over_a_whole_config():
    whole = QMIXConfig().environment("cue-matching").to_dict()
    whole["model"]["fcnet_hiddens"] = [8]
    made = QMIXConfig().update_from_dict(whole | {"num_workers": 2, "buffer_size": 5}).settings()
    assert (made.num_env_runners, made.replay_capacity, made.network.fcnet_hiddens) == (2, 5, [8])
    assert made.normalize_observations and made.train_batch_size_per_learner == BATCH_SIZES  # not RLlib's


def test_a_config_that_tune_has_stored_and_restored():
    config = config_for("mappo", lr_schedule=JUMP)
    stored = json.dumps(config.to_dict(), cls=TuneFunctionEncoder)
    restored = type(config)().update_from_dict(TuneFunctionDecoder(allow_cloudpickle=True).decode(stored))
    restored.validate()
    assert restored.settings() == config.settings()


def test_either_name_overrides_the_other():
    assert experiment("ppo", {"num_epochs": 2}, "num_sgd_iter=3").settings.num_epochs == 3
    assert experiment("ppo", {"num_sgd_iter": 2}, "num_epochs=3").settings.num_epochs == 3
    assert experiment("ppo", {"lr_schedule": JUMP}, "lr_schedule=null").settings.lr == 5e-4
    assert (
        experiment("qmix", {}, "buffer_size=50", "algorithm=dqn").settings.replay_capacity_unit == "timesteps"
    )
    assert experiment("qmix", {"stop": {"env_steps": 1}}, "stop.timesteps_total=9").run.stop.env_steps == 9
    greedy = {"exploration_config": {"epsilon_timesteps": 50}}
    made = experiment("qmix", greedy, "exploration_config.final_epsilon=0.5")
    assert made.settings.epsilon == [[0, 1], [50, 0.5]]
    assert "given twice" in marl_says("plan", "cue-matching", "horizon=1", "max_episode_steps=2", status=2)


def test_one_shared_policy_is_taken():
    for spec in (PolicySpec(), (None, "observations", "actions", {})):
        config = config_for("ppo").multi_agent(policies={"all": spec}, policy_mapping_fn=lambda *_: "all")
        assert config.settings() == config_for("ppo").settings()


def test_a_repeated_step_makes_a_jump():
    schedule = config_for("ppo", lr_schedule=JUMP).settings().lr
    assert [scheduled(schedule, step) for step in (199_999, 200_000, 10**6)] == [5e-4, 1e-4, 1e-4]


def test_all_that_is_refused_comes_in_one_message():
    old = {
        "framework": "tf",
        "batch_mode": "complete_episodes",
        "vf_clip_param": 1000,
        "shuffle_sequences": False,
        "buffer_size": 5,
        "model": {"use_lstm": True, "fcnet_hiddens": [8], "dim": 42},
        "multiagent": {"policies": ["red", "blue"]},
        "num_sgd_itr": 3,
        "banana": 1,
        "gamma": 2,
    }
    named = {*old, "model.use_lstm", "model.dim"} - {"model"}
    for attempt in (lambda: config_for("ppo", **old), lambda: experiment("ppo", old)):
        with pytest.raises(ConfigError) as refusal:
            attempt()
        by_key = {
            re.search(r"([\w.]+)'? (is not|cannot)", line)[1]: line
            for line in str(refusal.value).splitlines()
        }
        assert by_key.keys() == named
        assert "'recurrent'" in by_key["model.use_lstm"] and "'groups'" in by_key["multiagent"]
        assert [key for key, line in by_key.items() if "Did you mean" in line] == ["num_sgd_itr"]
    assert all(re.search(r"old.yaml, line \d+: ", line) for line in by_key.values())


@pytest.mark.parametrize(
    ("algorithm", "old", "message"),
    [
        ("qmix", {"buffer_size": 5, "replay_capacity": 6}, "buffer_size and replay_capacity are one setting"),
        ("qmix", {"buffer_size": -5}, "replay_capacity cannot be -5"),
        ("qmix", {"mixer": "qplex"}, "mixer cannot be 'qplex'"),
        ("vdn", {"mixer": "qmix"}, "The algorithm qmix takes any mixer"),
        ("qmix", {"exploration_config": {"final_epsilon": 2}}, "final_epsilon cannot be 2"),
        ("qmix", {"exploration_config": {"type": "SoftQ"}}, "Use 'temperature'"),
        ("ppo", {"exploration_config": {"final_epsilon": 0}}, "PPO explores by sampling"),
        ("ppo", {"lr_schedule": [[9, 1], [0, 1]]}, "'lr_schedule'.*must rise"),
        ("ppo", {"train_batch_size": 64, "num_learners": 2}, "with several learners"),
        ("ppo", {"model": {"conv_filters": [[4, [3, 5], 2]]}}, "must be square"),
        ("ppo", {"model": 3}, "should be a mapping"),
        ("ppo", {"multiagent": {"policies": {"all": [None, None, None, {"lr": 1}]}}}, "config of its own"),
        ("ppo", {"multiagent": {"count_steps_by": "agent_steps"}}, "can only be 'env_steps'"),
        ("ppo", {"evaluation_config": {"num_sgd_iter": 1}}, "'evaluation_config.num_sgd_iter'"),
    ],
)
def test_what_cannot_be_taken_says_why(algorithm, old, message):
    with pytest.raises(ConfigError, match=message):
        config_for(algorithm, **old).validate()
    with pytest.raises(ConfigError, match=f"old.yaml, line .*{message}"):
        experiment(algorithm, old)


def test_old_callbacks_are_refused_before_they_are_called():
    class Old(RLlibCallback):
        def on_episode_end(self, *, worker, base_env, episode, **_):
            pass

    with pytest.raises(ConfigError, match="on_episode_end needs worker, base_env"):
        PPOConfig().update_from_dict({"env": "cue-matching", "callbacks": Old}).validate()


def table(heading):
    """The rows under a heading of the page; each cell as its words in backticks."""
    part = (ROOT / "docs/porting.md").read_text().split(f"## {heading}\n")[1].split("\n## ")[0]
    rows = re.findall(r"(?m)^\| (`.*)", part)
    return [[re.findall("`(.*?)`", cell) for cell in row.split("|")] for row in rows]


def test_the_pages_tables_match_the_code():
    assert {old: new for olds, (new,), *_ in table("Keys that are taken") for old in olds} == COUNTERPARTS
    listed = {
        key: tuple(files.read_value(text, key) for text in texts)
        for texts, keys, _ in table("Values that are taken")
        for key in keys
    }
    assert listed == {key: each.taken for key, each in UNMATCHED.items() if each.taken}
    base = {"algorithm": "qmix", "env": "cue-matching"}
    changes = [nested(key, value) for key, values in listed.items() for value in values]
    assert check_experiment("old", base, changes).settings == check_experiment("old", base).settings


def test_replay_in_episodes_follows_their_length():
    replay, added = EpisodeReplay(episodes=20, megabytes=1), 0
    for length, rounds, held in [(np.inf, 3, 150), (10, 20, 200), (50, 40, 1000), (5, 1, 100)]:
        replay.episode_length = length
        for _ in range(rounds):
            replay.add({"acted": np.arange(added, added := added + 50)})
        assert len(replay) == pytest.approx(held, rel=0.1)
        assert replay.contents()["acted"].tolist() == list(range(added - len(replay), added))


def test_replay_in_episodes_keeps_to_its_memory(caplog):
    replay = EpisodeReplay(episodes=10**6, megabytes=0.0015)  # 131 rows
    for _ in range(9):
        replay.add({"acted": np.arange(50)})
    assert 119 <= len(replay) <= 131 and caplog.text.count("replay_memory_mb") == 1


def test_old_results_sum_over_agents_and_buffer_size_counts_episodes():
    old = {"buffer_size": 30, "learning_starts": 10**6, "evaluation_interval": 1, "num_envs_per_worker": 4}
    with built(config_for("qmix", **old)) as trained:
        first, result = trained.train(), trained.train()
    assert result["learners"]["default_policy"]["replay_rows"] == pytest.approx(300, rel=0.15)
    assert (result["timesteps_total"], result["episodes_total"]) == (2048, 204)
    assert result["episodes_this_iter"] == 204 - first["episodes_total"]
    assert result["evaluation"]["episodes_this_iter"] == 10
    for each in (result, result["evaluation"]):
        assert each["episode_len_mean"] == 10
        for name in ("mean", "min", "max"):  # three agents share the reward
            shared = each["env_runners"][f"episode_return_{name}"]
            assert each[f"episode_reward_{name}"] == pytest.approx(3 * shared)


def test_ppo_samples_fragments_until_its_old_batch_is_full():
    old = {"train_batch_size": 200, "rollout_fragment_length": 25, "timesteps_per_iteration": 0}
    with built(config_for("ppo", num_envs_per_worker=2, **old)) as trained:
        result = trained.train()
    assert (result["timesteps_total"], result["env_runners"]["weights_version"]) == (200, 1)


@pytest.mark.parametrize(("mixer", "twin"), [("vdn", {}), (None, {"individual_rewards": True})])
def test_another_mixer_is_the_same_run_as_its_algorithm(mixer, twin):
    brief = {"num_envs_per_worker": 8, "learning_starts": 200, "timesteps_per_iteration": 500}
    with built(config_for(mixer or "dqn", **brief, **twin)) as trained:
        trained.train()
        expected = trained.get_weights()
    with built(config_for("qmix", mixer=mixer, **brief)) as trained:
        trained.train()
        np.testing.assert_equal(trained.get_weights(), expected)
        trained.save_to_path("saved")
    with pytest.raises(ConfigError, match="another network"):
        QMIX.from_checkpoint("saved", mixer="qmix")
    assert len(marl.load_policy("saved").act(CueMatching().reset(seed=0)[0])) == 3


def test_a_run_in_old_keys_resumes():
    old = {"mixer": None, "buffer_size": 20, "timesteps_per_iteration": 300, "num_envs_per_worker": 8}
    experiment("qmix", old | {"stop": {"timesteps_total": 300}})
    marl_says("train", "old.yaml", "--out", "run")
    marl_says("resume", "run", "stop.timesteps_total=700", "buffer_size=40")
    rows = [row["learners"]["default_policy"]["replay_rows"] for row in lines("run/metrics.jsonl")]
    assert rows == pytest.approx([200, 400], rel=0.25)

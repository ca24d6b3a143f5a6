"""The algorithms as RLlib's users drive them."""

import json
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import ray
import tree
from fakes import Scripted, notes
from gymnasium import spaces
from harness import built, config_for, greedy_return, learn, trainer_for
from ray import tune
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.core.learner.learner import Learner
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.core.rl_module.rl_module import RLModule
from ray.rllib.env.env_runner import EnvRunner
from ray.rllib.env.multi_agent_env import MultiAgentEnv

import marl
from marl.algorithms import PPO, QMIX, PPOConfig, QMIXConfig
from marl.envs.games import CueMatching
from marl.errors import ConfigError


def same(first, second):
    np.testing.assert_equal(first, second)
    return True


def test_setters_take_our_keys_and_older_names():
    config = QMIXConfig().environment("cue-matching", team_reward="sum").training(lr=0.1, epsilon=0.2)
    config.update_from_dict({"num_workers": 2, "num_gpus_per_worker": "auto", "devices": {"policy": "auto"}})
    config.rl_module(model_config=DefaultModelConfig(fcnet_hiddens=[8]), recurrent=True).debugging(local=True)
    settings = QMIXConfig().update_from_dict(config.to_dict()).settings()
    assert (settings.num_env_runners, settings.epsilon, settings.network.fcnet_hiddens) == (2, 0.2, [8])
    assert settings == config.settings()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: c.update_from_dict({"gama": 0.9}), "'gama'.*'gamma'"),
        (lambda c: c.training(entropy_coef=0.1), "'entropy_coef'.*'entropy_coeff'"),
        (lambda c: c.training(buffer_size=99), "'buffer_size' is not a setting.*not for ppo"),
        (lambda c: c.env_runners(batch_mode="complete_episodes"), "'batch_mode' is not a setting"),
        (lambda c: c.resources(num_gpus=2), "num_learners: 2, num_gpus_per_learner: 1"),
        (lambda c: c.multi_agent(policies={"one", "two"}), "Use 'groups'"),
        (lambda c: c.rl_module(model_config={"use_lstm": True}), "Use 'recurrent'"),
        (lambda c: c.env_runners(num_gpus_per_env_runner=-1), "num_gpus_per_env_runner cannot be -1"),
        (lambda c: c.environment(CueMatching()), "register_env"),
    ],
)
def test_what_is_not_honoured_is_refused(change, message):
    with pytest.raises(ConfigError, match=message):
        change(PPOConfig().environment("cue-matching")).build_algo()


def test_its_parts_are_rllibs_and_a_subclass_extends_its_hooks():
    class Counting(PPO):
        def training_step(self):
            super().training_step()
            self.metrics.log_value("rounds", 1, reduce="sum")

    config = config_for("ppo", num_envs_per_env_runner=8, train_batch_size_per_learner=256, num_epochs=1)
    config.algo_class = Counting
    with built(config) as trained:
        assert trained.train()["custom"] == {"rounds": 4}
        (learner,) = (each.get() for each in trained.learner_group.foreach_learner(lambda learner: learner))
        assert isinstance(learner, Learner) and isinstance(trained.env_runner, EnvRunner)
        modules = (learner.module["default_policy"], trained.env_runner.module["default_policy"])
        assert all(isinstance(each, RLModule) for each in (*modules, trained.get_module()))
        trained.learner_group.set_weights(zeros := tree.map_structure(np.zeros_like, trained.get_weights()))
        trained.env_runner_group.sync_weights(from_worker_or_learner_group=trained.learner_group)
        assert same(trained.get_weights(["default_policy"]), zeros)
        assert not any(each.any() for each in modules[1].parameters())


def test_rllib_trains_exactly_as_the_plain_trainer():
    settings = {"num_envs_per_env_runner": 8, "training_intensity": 2}
    with built(config_for("qmix", **settings)) as trained:
        result, state = trained.train(), trained.get_state()["learner_group"]
    with trainer_for("qmix", **settings) as trainer:
        assert trainer.train()["learners"] == result["learners"]
        assert "total_loss" in result["learners"]["default_policy"]
        assert same(trainer.get_state()["learner_group"], state)


def test_callbacks_and_evaluation():
    calls = Counter()

    class Watcher(RLlibCallback):
        def on_episode_step(self, *, episode, **_):
            episode.custom_data["steps"] = episode.custom_data.get("steps", 0) + 1

        def on_episode_end(self, *, episode, metrics_logger, **_):
            metrics_logger.log_value("counted", episode.custom_data["steps"], reduce="mean")

    events = [
        "on_algorithm_init",
        "on_environment_created",
        "on_train_result",
        "on_evaluate_start",
        "on_evaluate_end",
    ]
    config = config_for("ppo", CueMatching, num_envs_per_env_runner=2, env_config={"steps": 4})
    config.callbacks(Watcher, **{event: lambda event=event, **_: calls.update([event]) for event in events})
    config.evaluation(
        evaluation_interval=2, evaluation_duration=3, evaluation_config={"env_config": {"steps": 7}}
    )
    with built(config) as trained:
        assert isinstance(trained, Algorithm)
        first, second = trained.train(), trained.train()
    assert "evaluation" not in first and second["num_env_steps_sampled_lifetime"] == 2048
    assert (second["env_runners"]["counted"], second["env_runners"]["num_episodes"]) == (4, 256)
    judged = second["evaluation"]["env_runners"]
    assert (judged["counted"], judged["episode_len_mean"], judged["num_episodes"]) == (7, 7, 3)
    assert [calls[event] for event in events] == [1, 4, 2, 1, 1]


def test_evaluation_by_timesteps_and_by_a_custom_function():
    config = config_for("ppo").evaluation(evaluation_duration=35, evaluation_duration_unit="timesteps")
    with built(config) as trained:
        assert trained.evaluate()["env_runners"]["num_episodes"] == 3

    def custom(algorithm, runners):
        (episodes,) = runners.foreach_env_runner(lambda runner: runner.sample(num_episodes=2))
        return {"lengths": list(map(len, episodes))}, 20, 60

    with built(config.evaluation(custom_evaluation_function=custom)) as trained:
        assert trained.evaluate() == {"lengths": [10, 10]}


@pytest.mark.parametrize(("rule", "expected"), [("shared", 2), ("mean", pytest.approx(5 / 3)), ("sum", 5)])
def test_a_shared_reward_counts_once(rule, expected):
    script = [
        dict.fromkeys("abc", ([0],)),
        {"a": ([0], 1), "b": ([0], 1), "c": ([0], 1, True)},
        dict.fromkeys("ab", ([0], 1, True)),
    ]
    marl.register_env("shared", lambda _: Scripted(script))
    with built(
        config_for("vdn", "shared", team_reward=rule, min_sample_timesteps_per_iteration=0)
    ) as trained:
        result = trained.train()
    assert result["env_runners"]["episode_return_mean"] == expected
    assert result["episode_reward_mean"] == 5  # Ray 1.x's is always the sum


@pytest.mark.parametrize("algorithm", ["qmix", "ppo"])
def test_padded_actions_are_never_sent(algorithm):
    seen = {"a": (np.zeros(3),), "b": (np.zeros(5),)}
    observed = {"a": spaces.Box(0, 1, (3,)), "b": spaces.Box(0, 1, (5,))}
    env = Scripted(
        [seen, {k: (*v, 1, True) for k, v in seen.items()}], observed, {"b": spaces.Discrete(4)}, "ab"
    )
    marl.register_env("unequal", lambda _: env)
    with built(config_for(algorithm, "unequal")) as trained:
        trained.train()
    assert [{actions[agent] for actions in env.received} for agent in "ab"] == [{0, 1}, {0, 1, 2, 3}]


class OldCues(MultiAgentEnv):
    """As envs were written for RLlib's own QMIX: one space for all, and the state in each observation."""

    def __init__(self, config):
        super().__init__()
        self.game = CueMatching(agents=config["agents"])
        self.action_space = spaces.Discrete(4)
        self.observation_space = spaces.Dict(obs=spaces.Box(0, 1, (5,)), state=spaces.Discrete(2))

    def reset(self, *, seed=None, options=None):
        return self._wrap(self.game.reset(seed)[0]), {}

    def step(self, actions):
        observations, rewards, over, _, _ = self.game.step(actions)
        return self._wrap(observations), rewards, {"__all__": all(over.values())}, {"__all__": False}, {}

    def _wrap(self, observations):
        return {agent: {"obs": obs, "state": 1} for agent, obs in observations.items()}


def test_an_older_grouped_rllib_env_trains_unchanged():
    def create(config):
        env = OldCues(config)
        joint = {
            "obs_space": spaces.Tuple([env.observation_space] * 2),
            "act_space": spaces.Tuple([env.action_space] * 2),
        }
        return env.with_agent_groups({"group_1": ["agent_0", "agent_1"]}, **joint)

    tune.register_env("grouped", create)
    with built(config_for("qmix", "grouped", env_config={"agents": 2}, num_envs_per_worker=4)) as trained:
        assert (trained.team.members, trained.team.state_sizes) == ({"group_1": [0, 1]}, (2, 0))
        learn(trained, goal=9.5)


@pytest.mark.parametrize("algorithm", ["qmix", "mappo"])
def test_a_restore_brings_back_everything(algorithm):
    config = config_for(algorithm, num_envs_per_env_runner=8, recurrent=algorithm == "mappo")
    with built(config) as trained:
        trained.train()
        saved, state, score = trained.save("saved"), trained.get_state(), greedy_return(trained)
        trained.train()
        trained.restore(saved)  # back in time
        assert same(trained.get_state(), state)
    assert sorted(file.suffix for file in Path("saved").iterdir()) == [
        ".json",
        ".safetensors",
        ".safetensors",
    ]
    again = config.algo_class.from_checkpoint(saved.checkpoint)
    try:
        assert same(again.get_state(), state) and greedy_return(again) == score
        result = again.train()
    finally:
        again.stop()
    assert (result["training_iteration"], result["num_env_steps_sampled_lifetime"]) == (2, 2048)


def test_a_checkpoint_that_does_not_fit_is_named():
    with built(config_for("qmix", env_config={"agents": 2})) as trained:
        trained.save_to_path("saved")
    with pytest.raises(ConfigError, match=r"(?s)another team.*'agent_2'"):
        QMIX.from_checkpoint("saved", env_config={"agents": 3})
    with pytest.raises(ConfigError, match="holds qmix, not ppo"):
        PPO.from_checkpoint("saved")
    Path("saved/policy.safetensors").write_bytes(b"cut short")
    with pytest.raises(ConfigError, match="damaged"):
        marl.load_policy("saved")
    Path("saved/checkpoint.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(ConfigError, match="newer marl"):
        marl.load_policy("saved")


def test_local_mode_is_the_same_run_without_a_cluster():
    def run(**settings):
        config = config_for(
            "qmix", "fakes:Recorded", num_env_runners=2, num_envs_per_env_runner=2, seed=7, **settings
        )
        with built(config) as trained:
            trained.train()
            saved = trained.save_to_path("saved")
            trained.train()
            trained.restore_from_path(saved)
            acting = trained.env_runner_group.foreach_env_runner(lambda runner: runner.module.get_state())
            assert same(acting, [{"default_policy": trained.get_module().get_state()}] * 2)
            if not settings:  # RLlib's seeding would import it, which takes a quarter of a runner's start
                runners = trained.env_runner_group
                assert runners.foreach_env_runner(lambda _: "torch._inductor" in sys.modules) == [False] * 2
                assert runners.healthy_worker_ids() == [1, 2] and runners.num_healthy_remote_workers() == 2
            return trained.get_weights()

    local = run(local=True)
    assert not ray.is_initialized()
    assert same(run(), local)
    seeds = [env["seed"] for env in notes(".", "env")]
    assert len(set(seeds)) == 4 and sorted(seeds[:4]) == sorted(seeds[4:])

"""RLlib's own PPO and DQN. Returns are the team's, times its agents, since RLlib sums over them."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from fakes import notes, save_on_cuda
from gymnasium import spaces
from harness import built, survivors
from ray import tune
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.ppo import PPOConfig

import marl
from marl.envs.active_pose import ActivePose
from marl.envs.games import CueMatching
from marl.errors import ConfigError, PlacementError

SMALL = {"fcnet_hiddens": [32], "head_fcnet_hiddens": []}


def ppo():
    config = PPOConfig().training(
        lr=3e-3, gamma=0.3, train_batch_size_per_learner=400, minibatch_size=400, num_epochs=8
    )
    return config.rl_module(model_config=SMALL).debugging(seed=0)


def dqn():
    replay = {"type": "MultiAgentEpisodeReplayBuffer", "capacity": 5000}
    config = DQNConfig().training(lr=1e-2, gamma=0.3, epsilon=[[0, 1], [600, 0]], replay_buffer_config=replay)
    config.training(num_steps_sampled_before_learning_starts=100).env_runners(rollout_fragment_length=4)
    config.reporting(min_sample_timesteps_per_iteration=200, metrics_num_episodes_for_smoothing=10)
    return config.rl_module(model_config=SMALL).debugging(seed=0)


@pytest.mark.parametrize(("stock", "steps"), [(ppo, 2400), pytest.param(dqn, 1000, marks=pytest.mark.slow)])
def test_they_learn_the_founding_case(stock, steps):
    save_on_cuda({"weight": torch.eye(5)}, "reader.pth")
    config = stock().environment("fakes:Founding")
    config.env_runners(num_env_runners=2, num_envs_per_env_runner=2, num_gpus_per_env_runner=0.5)
    with built(marl.stock_config(config, simulated_gpus=1)) as trained:
        while (result := trained.train())["num_env_steps_sampled_lifetime"] < steps:
            pass
        assert result["env_runners"]["episode_return_mean"] > 3 * 8  # random play earns 3 * 2.5
        trainer, *runners = trained.placement()["processes"]
    assert (trainer["envs"], trainer["cuda_visible_devices"]) == (0, "")
    assert [(each["envs"], len(each["models"]), each["devices"]["policy"]) for each in runners] == [
        (2, 1, "cpu")
    ] * 2
    envs = notes(".", "env")
    assert sorted((env["runner_index"], env["env_index"], env["visible"]) for env in envs) == [
        (runner, env, "0") for runner in (1, 2) for env in (0, 1)
    ]
    assert len(notes(".", "close")) == 4 and not survivors(
        [each["child"] for each in notes(".", "simulator")]
    )


@pytest.mark.parametrize("stock", [ppo, dqn])
@pytest.mark.slow
def test_they_train_on_active_pose(stock, monkeypatch):
    rewards, step = [], ActivePose.step

    def noting_rewards(*arguments):
        rewards.append(np.mean((taken := step(*arguments)).reward))
        return taken

    monkeypatch.setattr(ActivePose, "step", noting_rewards)
    config = (
        stock().environment("active-pose", env_config={"episode_steps": 20}).env_runners(num_env_runners=0)
    )
    with built(marl.stock_config(config)) as trained:
        before = trained.get_weights()["team"]
        before = {name: array.copy() for name, array in before.items()}
        rewards.clear()  # of the search for masks
        reported = trained.train()["env_runners"]["episode_return_mean"]
        after = trained.get_weights()["team"]
        (trainer,) = trained.placement()["processes"]
    assert reported == pytest.approx(3 * np.reshape(rewards, (-1, 20)).sum(1).mean(), rel=1e-4)
    assert any((before[name] != after[name]).any() for name in before)
    assert not survivors([trainer["simulators"][0]["pid"]])


@pytest.mark.slow
def test_groups_and_evaluation_under_tune(tmp_path):
    config = ppo().environment("cue-matching").evaluation(evaluation_interval=1, evaluation_duration=2)
    config.env_runners(num_env_runners=1, num_cpus_per_env_runner=0.5, num_gpus_per_env_runner="auto")
    config = marl.stock_config(
        config, simulated_gpus=1, groups={"pair": ["agent_0", "agent_2"], "lone": ["agent_1"]}
    )
    run = tune.RunConfig(stop={"training_iteration": 1}, storage_path=str(tmp_path))
    (result,) = tune.Tuner(config.algo_class, param_space=config, run_config=run).fit()
    assert result.error is None and {"pair", "lone"} <= set(result.metrics["learners"])
    assert result.metrics["evaluation"]["env_runners"]["episode_len_mean"] == 10
    processes = json.loads(Path(result.path, "placement.json").read_text())["processes"]
    assert [(each["role"], each["gpu_share"], each["envs"]) for each in processes] == [
        ("trainer", 0, 0),
        ("runner", 0.5, 1),
        ("evaluation runner", 0.5, 1),
    ]


def test_with_no_runners_the_trainer_holds_the_share():
    config = ppo().environment("fakes:Recorded").env_runners(num_env_runners=0, num_gpus_per_env_runner=0.5)
    with built(marl.stock_config(config, simulated_gpus=1)):
        assert [(env["pid"], env["visible"]) for env in notes(".", "env")] == [(os.getpid(), "0")]


class LateMasks(CueMatching):
    def step(self, actions):
        *results, infos = super().step(actions)
        return *results, {agent: {"action_mask": [1, 1, 1, 0]} for agent in infos}


class Unequal(CueMatching):
    def action_space(self, agent):
        return spaces.Discrete(4 + (agent == "agent_0"))


@pytest.mark.parametrize(
    ("env", "cause"),
    [("fakes:Masked", "masks the actions of"), (LateMasks, "masks the actions of"), (Unequal, "`groups`")],
)
def test_a_policy_that_would_need_masks_is_refused(env, cause):
    with pytest.raises(ConfigError, match=cause):
        marl.stock_config(ppo().environment(env).env_runners(num_env_runners=0)).build_algo()


def test_what_cannot_work_is_refused():
    config = ppo().environment("cue-matching").env_runners(num_env_runners=2, num_gpus_per_env_runner=0.6)
    with pytest.raises(PlacementError, match=r"num_gpus_per_env_runner=0\.5"):
        marl.stock_config(config, simulated_gpus=1).build_algo()
    with pytest.raises(ConfigError, match="Set it on the config"):
        marl.stock_config(config, lr=1)
    config.env_runners(num_env_runners=0, num_gpus_per_env_runner=0)
    with pytest.raises(ConfigError, match="must name every group"):
        marl.stock_config(config, groups={"pair": ["agent_0", "agent_1"]}).build_algo()

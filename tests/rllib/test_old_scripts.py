"""Ray 1.x's Tune scripts, with marl imported."""

import json
import re
import sys
import uuid
from pathlib import Path
from unittest import mock

import pytest
import ray
from harness import ROOT, lines, marl_says, processes_marked, run, survivors
from ray import tune
from ray.rllib.algorithms.ppo import PPOConfig
from ray.tune.registry import get_trainable_cls

import marl.algorithms
from marl.envs.games import CueMatching
from marl.errors import ConfigError
from marl.rllib import tune_hooks

LAB = """
from gymnasium import spaces
from ray.rllib.env.multi_agent_env import MultiAgentEnv
from marl.envs.games import CueMatching

class Cameras(MultiAgentEnv):
    def __init__(self, env_config):
        super().__init__()
        self.game, self.agent_ids = CueMatching(agents=2), ["agent_0", "agent_1"]
        self.action_space, self.observation_space = spaces.Discrete(4), spaces.Box(0, 1, (5,))
        open("my_lab.py").close()  # relative paths keep their meaning

    def reset(self, *, seed=None, options=None):
        return self.game.reset(seed)

    def step(self, actions):
        observations, rewards, over, _, _ = self.game.step(actions)
        return observations, rewards, {"__all__": all(over.values())}, {"__all__": False}, {}
"""
AFTERWARDS = """
import os, ray
assert ray.util.get_node_ip_address() == "127.0.0.1"
logs = os.listdir(ray._private.worker._global_node.get_logs_dir_path())
assert "raylet.out" in logs and "dashboard.log" not in logs  # the API server's
print("return", trial.last_result["evaluation"]["episode_reward_mean"])
"""


@pytest.mark.slow
def test_the_pages_script():
    script = re.search(r"(?s)```python\n(.*?)```", (ROOT / "docs/porting.md").read_text())[1]
    Path("my_lab.py").write_text(LAB)
    Path("old.py").write_text(script + AFTERWARDS)
    mark = str(uuid.uuid4())
    shown = run(sys.executable, "old.py", MARK=mark, HOME=str(Path.cwd())).stdout
    assert float(re.search(r"(?m)^return (\S+)", shown)[1]) > 16  # of 20; random play earns 5
    assert not survivors(processes_marked(mark))
    (folder,) = [each.parent for each in Path("ray_results").glob("*/*/run.json")]
    assert 4000 <= lines(folder / "metrics.jsonl")[-1]["env_steps"] < 5000
    _, *runners = json.loads((folder / "placement.json").read_text())["processes"]
    assert [runner["gpu_share"] for runner in runners] == [0.5, 0.5]
    marl_says("export", folder, "--out", "policy.pt2")
    assert Path("policy.pt2").exists()


def test_marl_may_be_imported_after_tune():
    code = (
        "from ray.tune import run; import sys, marl; assert 'torch' not in sys.modules;"
        "run('QMIX', config={'env': 'cue-matching', 'noisy': True})"
    )
    assert "'noisy' is not a setting" in run(sys.executable, "-c", code, status=1).stderr


def test_importing_marl_needs_only_the_standard_library():
    assert run(sys.executable, "-S", "-c", "import marl; print(marl.__name__)").stdout == "marl\n"


def test_names():
    for name in ("QMIX", "VDN", "MAPPO", "marl.QMIX", "marl.PPO", "marl.DQN"):
        assert get_trainable_cls(name) is getattr(marl.algorithms, name.removeprefix("marl."))
    assert all(get_trainable_cls(name).__module__.startswith("ray.rllib") for name in ("PPO", "DQN"))


BAD = {"env": "cue-matching", "optim_alpha": 0.9, "noisy": tune.grid_search([False, True])}


@pytest.mark.parametrize(
    "launch",
    [
        lambda: tune.run("QMIX", config=BAD),
        lambda: tune.run(marl.algorithms.QMIX, config=BAD),
        lambda: tune.Tuner("QMIX", param_space=BAD, run_config=tune.RunConfig(storage_path=here())).fit(),
        lambda: tune.run_experiments({"old": {"run": "QMIX", "config": BAD}}),
    ],
)
def test_a_whole_grid_is_refused_before_ray_starts(launch):
    with pytest.raises(ConfigError, match=r"(?s)'optim_alpha'.*'noisy'"):
        launch()
    assert not ray.is_initialized()


def test_a_stop_that_cannot_come_is_refused():
    with pytest.raises(ConfigError, match="'agent_timesteps_total' is never reported"):
        tune.run("VDN", config={"env": "cue-matching"}, stop={"agent_timesteps_total": 9})
    assert not ray.is_initialized()


def test_a_config_object_gets_our_ray_from_tune_run(monkeypatch):
    def connect(address, simulated_gpus, folders):
        raise SystemExit(simulated_gpus)

    monkeypatch.setattr("marl.cluster.startup.connect", connect)
    ours = marl.algorithms.QMIXConfig().environment("cue-matching").resources(simulated_gpus=3)
    for config in (ours, marl.stock_config(PPOConfig().environment("cue-matching"), simulated_gpus=3)):
        with pytest.raises(SystemExit, match="3"):
            tune.run(config.algo_class, config=config)
    assert not ray.is_initialized()


def here():
    return str(Path.cwd())


@pytest.mark.slow
def test_grids_checkpoints_and_a_second_ray():
    tune.register_env("cues", lambda config: CueMatching(**config))
    config = {"env": "cues", "mixer": tune.grid_search(["vdn", None]), "buffer_size": 50}
    stop = {"timesteps_total": 1000}
    analysis = tune.run("QMIX", config=config, stop=stop, checkpoint_at_end=True, storage_path=here())
    assert [trial.config["mixer"] for trial in analysis.trials] == ["vdn", None]
    last = analysis.trials[-1]
    marl_says("resume", last.path, "env=cue-matching", "stop.timesteps_total=2000", "--local")
    assert lines(Path(last.path, "metrics.jsonl"))[-1]["env_steps"] == 2048

    later = {"timesteps_total": 2000}
    again = tune.run(
        "QMIX", config=last.config, stop=later, restore=last.checkpoint.path, storage_path=here()
    )
    assert again.trials[0].last_result["iterations_since_restore"] == 1

    # Other GPUs need another Ray, which must still know the env.
    config = {"env": "cues", "num_gpus": 1, "simulated_gpus": 1, "num_sgd_iter": tune.grid_search([1])}
    run_config = tune.RunConfig(stop=stop, storage_path=here())
    (result,) = tune.Tuner("marl.PPO", param_space=config, run_config=run_config).fit()
    assert result.metrics["timesteps_total"] == 1024 and ray.cluster_resources()["GPU"] == 1


def test_an_env_beside_the_config_counts():
    spec = {"run": marl.algorithms.QMIX, "env": "cue-matching", "config": {"num_workers": 0}}
    with mock.patch("marl.algorithms.QMIX.prepare_tune") as prepare:
        tune_hooks._prepare(spec, has_searcher=False)
    assert prepare.call_args.args[0]["env"] == "cue-matching"

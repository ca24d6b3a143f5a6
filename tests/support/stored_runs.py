"""The tiny runs in tests/stored, and how they are made.

To add a release's, run `python tests/support/stored_runs.py tests/stored/COMMIT RUN...` with that release's
marl.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from gymnasium import spaces
from typer.testing import CliRunner

import marl
from marl.cli import app
from marl.envs.games import CueMatching
from marl.runs.checkpoint import Checkpoint

STEPS = 128  # of an iteration
COMMON = {
    "env": "stored_runs:Cues",
    "seed": 3,
    "num_envs_per_env_runner": 2,
    "model_config": {"fcnet_hiddens": [8, 5], "fcnet_activation": "tanh"},
    "gamma": 0.5,
    "min_sample_timesteps_per_iteration": STEPS,
    "stop": {"env_steps": STEPS},
}
Q = {
    "num_steps_sampled_before_learning_starts": 32,
    "replay_capacity": 64,
    "lr": 0.005,
    "train_batch_size_per_learner": 32,
}
PPO = {"train_batch_size_per_learner": STEPS, "minibatch_size": 64, "num_epochs": 4, "lr": 0.01}
FILTERS = {"fcnet_hiddens": [8], "fcnet_activation": "tanh", "conv_filters": [[4, 2, 2]]}
GLANCE = {"fcnet_hiddens": [8], "encoder": "stored_runs:glance"}
RUNS = {
    "qmix": {"algorithm": "qmix", "mixing_embed_dim": 4, **Q},
    "vdn": {"algorithm": "vdn", "groups": {"a": ["agent_0"], "b": ["agent_1"]}, "n_step": 2, **Q},
    "dqn": {"algorithm": "dqn", "dueling": True, "share_weights": False, "td_lambda": 0.5, **Q},
    "ppo": {"algorithm": "ppo", "env_config": {"continuous": True}, **PPO},
    "mappo": {"algorithm": "mappo", **PPO},
    "recurrent": {"algorithm": "qmix", "recurrent": True, "mixing_embed_dim": 4, **Q},
    "images": {"algorithm": "mappo", "env_config": {"picture": "uint8"}, "model_config": FILTERS, **PPO},
    "grids": {"algorithm": "ppo", "env_config": {"picture": "float32"}, "model_config": FILTERS, **PPO},
    "rules": {
        "algorithm": "vdn",
        **Q,
        "max_episode_steps": 7,
        "gamma": None,
        "train_batch_size_per_learner": None,
    },
    "masac": {"algorithm": "masac", "env_config": {"picture": "uint8"}, "model_config": GLANCE, **Q},
}
SWEEP = RUNS["grids"] | {"sweep": {"grid": {"lr": [0.01]}}}


class Cues(CueMatching):
    def __init__(self, picture=None, continuous=False):
        super().__init__(agents=2)
        self._picture = picture
        if picture:
            self._observed = spaces.Box(0, 255, (4, 4, 1), picture)
        if continuous:
            self._acted = spaces.Box(0, 3, (1,))

    def _deal(self):
        seen = super()._deal()
        if not self._picture:
            return seen
        return {
            agent: (200 * np.outer(row[:4], [1, 1, row[4], 0]))[..., None].astype(self._picture)
            for agent, row in seen.items()
        }

    def step(self, actions):
        return super().step({agent: int(np.round(action).item()) for agent, action in actions.items()})


def glance(space):
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(16, 6))


def says(*words):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output


def actions_of(run, name):
    """The policy's, on the first observations of some episodes."""
    policy, env = marl.load_policy(run, encoder=glance), Cues(**RUNS[name].get("env_config", {}))
    chosen = [policy.act(env.reset(seed)[0]) for seed in range(40)]
    return np.array([list(each.values()) for each in chosen], float).ravel()


def resumed(run, copy):
    """The weights and Adam's moments of a copy of the run, after one more iteration."""
    shutil.copytree(run, copy, symlinks=True)
    says("resume", copy, f"stop.env_steps={2 * STEPS}")
    learner = Checkpoint(copy, "training").read("training")["learner_group"]["learner"]
    weights = {f"{group}/{key}": a for group, own in learner["rl_module"].items() for key, a in own.items()}
    return weights | {
        f"{group}/adam/{key}/{name}": a
        for group, own in learner["optimizer"].items()
        for name, state in own.items()
        for key, a in state.items()
    }


def make(target, names):
    os.chdir(scratch := tempfile.mkdtemp())
    for name in names:
        Path("run.json").write_text(json.dumps(COMMON | RUNS[name]))
        says("train", "run.json", "--out", target / name)
        expected = resumed(target / name, Path(scratch, name))
        np.savez_compressed(target / f"{name}.npz", actions=actions_of(target / name, name), **expected)
    Path("sweep.json").write_text(json.dumps(COMMON | SWEEP))
    says("sweep", "sweep.json", "--out", target / "sweep")
    # What tells of the machine that made them is left out.
    for pattern in ("logs", "tune", "events.out.*", "placement.json", "run.lock"):
        for path in list(target.rglob(pattern)):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    for file in [*target.rglob("*.json"), *target.rglob("*.yaml")]:
        file.write_text(file.read_text().replace(scratch, "/nonexistent"))


if __name__ == "__main__":
    make(Path(sys.argv[1]).resolve(), sys.argv[2:])

"""binaries/lookout on a real Godot 4: the one that GODOT names, or else one on PATH."""

import os
import shutil
import signal

import numpy as np
import psutil
import pytest
from engines import episodes
from harness import ROOT, batch_of, events, survivors, trainer_for, until

from marl.envs.engines.godot import Godot

GODOT = shutil.which(os.environ.get("GODOT", "godot4")) or shutil.which("godot")
HAS_DISPLAY = os.environ.get("DISPLAY") or shutil.which("Xvfb")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not (GODOT and HAS_DISPLAY), reason="needs Godot 4 and Xvfb"),
]


@pytest.fixture
def config():
    """It runs a copy of the project, which needs no export templates."""
    shutil.copytree(ROOT / "binaries/lookout", "lookout", ignore=shutil.ignore_patterns(".godot"))
    args = ["--path", os.path.abspath("lookout"), "--arenas=2"]
    return {"binary": GODOT, "args": args, "agents_per_arena": 2, "graphics": True}


def test_each_picture_shows_the_moment_that_was_paid_for(config):
    with batch_of(lambda: Godot(**config), 2) as envs:
        played = [episode for own in episodes(envs, 2, answer=lambda seen: 1) for episode in own]
    steps = [step for episode in played for step in episode[1:-1]]
    pictures = np.array([step.obs_batch.pixels[0] for step in steps]).reshape(-1, 2, 64, 64, 3).astype(int)
    assert (np.ptp(pictures[:, :, 0], axis=-1) < 5).all() and (pictures[:, :, -1].argmax(-1) == 1).all()
    offsets = []  # of the red and the blue visitor from the nearer camera's axis, in pixels
    for channel in (0, 2):
        is_visitor = (pictures[..., channel] > 200) & (pictures[..., 1] < 50)
        sums, counts = (is_visitor * (np.arange(64) - 31.5)).sum((2, 3)), is_visitor.sum((2, 3))
        offsets.append(np.where(counts > 0, np.abs(sums) / np.maximum(counts, 1), np.inf).min(1))
    # 15 degrees are 7.2 pixels. One visitor may hide the other.
    surely, perhaps = (np.less(offsets, 5.5).mean(0), np.less(offsets, 9).mean(0))
    rewards = np.array([step.reward[0, 0] for step in steps])
    assert (surely <= rewards).all() and (rewards <= perhaps).mean() > 0.95 and surely.sum() > 3
    assert all(len(episode) == 33 and episode[-1].truncated[0] for episode in played)


def test_a_killed_game_is_replaced_and_no_game_or_display_is_left(config):
    before = set(psutil.Process().children())
    sizes = {"train_batch_size_per_learner": 128, "min_sample_timesteps_per_iteration": 1, "num_epochs": 1}
    with trainer_for("ppo", "godot", env_config=config, num_envs_per_env_runner=2, **sizes) as run:
        started = set(psutil.Process().children()) - before
        (game,) = (each for each in started if each.name() != "Xvfb")
        os.kill(game.pid, signal.SIGKILL)
        assert until(lambda: run.train()["env_runners"]["num_episodes_lifetime"], 30)
        started |= set(psutil.Process().children()) - before
    assert len(events("env_restart")) == 1 and not survivors([each.pid for each in started], 0)

"""What a run reports is about the weights and the episodes that it names."""

from pathlib import Path

import numpy as np
import pytest
from harness import built, config_for, lines, marl_says, played_by

import marl
from marl.envs.games import CueMatching
from marl.runs.checkpoint import Checkpoint


def test_each_evaluation_competes_with_the_weights_that_it_scored():
    ruin = ["algorithm=ppo", "lr=[[0, 0.003], [5200, 0.003], [5201, 30]]", "stop.env_steps=9000"]
    marl_says("train", "cue-matching", *ruin, "evaluation_interval=2", "keep_checkpoints=1", "--out", "run")
    rows = [row for row in lines("run/metrics.jsonl") if "evaluation" in row]
    scores = {row["env_steps"]: row["evaluation"]["episode_return"] for row in rows}
    best, last = (Checkpoint(Path("run", name)).manifest["run"] for name in ("best", "."))
    assert best["score"] == scores[best["env_steps"]] == max(scores.values()) and last["score"] is None
    assert played_by(marl.load_policy("run/best"), CueMatching()) > 9
    assert played_by(marl.load_policy("run"), CueMatching()) < 7


class Uneven(CueMatching):
    def reset(self, seed=None, options=None):
        self._steps = (2, 40)[seed % 2]
        return super().reset(seed)


def test_callbacks_hear_of_the_scored_episodes_alone():
    heard = {event: [] for event in ("on_episode_start", "on_episode_step", "on_episode_end")}
    listeners = {e: lambda episode, e=e, **_: heard[e].append(episode.seed) for e in heard}
    config = config_for("ppo", Uneven, num_envs_per_env_runner=16, evaluation_duration=4)
    with built(config.callbacks(**listeners)) as trained:
        trained.evaluate()
        assert list(map(len, heard.values())) == [4, 84, 4] and min(heard["on_episode_step"]) >= 2**30
        episodes = trained.train()["env_runners"]["num_episodes"]
        assert len(heard["on_episode_end"]) == 4 + episodes


@pytest.mark.parametrize("algorithm", ["qmix", "masac"])
def test_values_that_the_rewards_do_not_allow_are_reported(algorithm, caplog):
    with built(config_for(algorithm, gamma=0.9, training_intensity=4, center_values=False)) as trained:
        assert not trained.train()["events"]
        weights = trained.get_weights()
        weights["default_policy"]["actor.value_offset"] = np.array(1e4, np.float32)
        trained.set_weights(weights)
        assert trained.train()["events"] == {"values_out_of_range": 1}
    assert "its rewards allow only 0 to 10" in caplog.text

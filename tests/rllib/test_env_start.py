"""What envs need as they start: their variables, and a turn."""

import os
import time
from pathlib import Path

import pytest
from harness import built, config_for

import marl
from marl.envs.games import CueMatching
from marl.errors import ConfigError

NEEDY = """
import os, time
from pathlib import Path
from ray.rllib.callbacks.callbacks import RLlibCallback
from marl.envs.games import CueMatching

HOME = os.environ.get("NEEDY_HOME")

class Callbacks(RLlibCallback):
    pass

class Needy(CueMatching):
    '''It takes a port from a shared file as it is built, and launches on it in its first reset.'''

    def __init__(self):
        assert HOME == "7", HOME
        super().__init__()
        Path("shared.ini").write_text(port := f"{os.getpid()} {id(self)}")
        self.port = port

    def reset(self, **options):
        if self.port:
            time.sleep(0.3)
            assert Path("shared.ini").read_text() == self.port, "another env has changed the file"
            self.port = None
        return super().reset(**options)
"""


@pytest.mark.parametrize("runners", [0, 2])
def test_variables_precede_the_import_and_envs_start_one_at_a_time(runners, monkeypatch):
    Path(f"needy{runners}.py").write_text(NEEDY)
    monkeypatch.syspath_prepend(".")
    config = config_for("ppo", f"needy{runners}:Needy", env_vars={"NEEDY_HOME": 7}, start_one_at_a_time=True)
    if runners:  # a runner imports the module as it unpickles this
        config.callbacks(__import__("needy2").Callbacks)
    config.env_runners(
        num_env_runners=runners, num_envs_per_env_runner=2, env_stepping="threads", max_restarts=0
    )
    with built(config) as trained:
        assert trained.train()["events"] == {}
    assert "NEEDY_HOME" not in os.environ


def test_an_env_that_hangs_in_its_turn_gives_it_up():
    hung = []

    def create(config):
        if not hung:
            hung.append(True)
            time.sleep(20)
        return CueMatching()

    marl.register_env("hanging", create)
    config = config_for("ppo", "hanging", start_one_at_a_time=True, env_stepping="threads", start_timeout_s=1)
    start = time.monotonic()
    with built(config) as trained:
        assert trained.event_log.counts == {"env_restart": 1} and time.monotonic() - start < 19


def test_the_gpus_are_not_chosen_by_a_variable():
    with pytest.raises(ConfigError, match=r"devices.runners"):
        config_for("ppo", env_vars={"CUDA_VISIBLE_DEVICES": 0}).validate()

import importlib.util
import json
import sys
from pathlib import Path
from unittest import mock

import pytest
from harness import command, marl_here

from marl.envs.sumo_grid import SumoGrid
from marl.errors import ConfigError


@pytest.mark.skipif(not importlib.util.find_spec("libsumo"), reason="needs marl-sim[sumo]")
@pytest.mark.slow
def test_learned_lights_keep_fewer_cars_waiting_than_fixed_ones():
    marl_here("train", "sumo-grid", "stop.env_steps=14000", "final_evaluation_episodes=4", "--out", "run")
    fixed = json.loads(command("eval", "run", "env_config.fixed_time=true", "--episodes", 4, "--json").stdout)
    learned = json.loads(Path("run/evaluation.json").read_text())
    assert learned["metrics"]["cars_waiting"] < 0.7 * fixed["metrics"]["cars_waiting"]


def test_it_never_falls_back_to_a_traci_server(monkeypatch):
    for name in ("sumo", "sumo_rl", "traci"):
        monkeypatch.setitem(sys.modules, name, mock.Mock(isLibsumo=lambda: False))
    monkeypatch.setenv("LIBSUMO_AS_TRACI", "quiet")
    with pytest.raises(ConfigError, match="open to other machines"):
        SumoGrid()

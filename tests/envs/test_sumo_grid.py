import importlib.util
import json
from pathlib import Path

import pytest
from harness import command, marl_here


@pytest.mark.skipif(not importlib.util.find_spec("libsumo"), reason="needs marl-sim[sumo]")
@pytest.mark.slow
def test_learned_lights_keep_fewer_cars_waiting_than_fixed_ones():
    marl_here("train", "sumo-grid", "stop.env_steps=14000", "final_evaluation_episodes=4", "--out", "run")
    fixed = json.loads(command("eval", "run", "env_config.fixed_time=true", "--episodes", 4, "--json").stdout)
    learned = json.loads(Path("run/evaluation.json").read_text())
    assert learned["metrics"]["cars_waiting"] < 0.7 * fixed["metrics"]["cars_waiting"]

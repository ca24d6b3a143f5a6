"""An env that does not draw its images is named as the cause of blind training."""

import numpy as np
import pytest
from gymnasium import spaces
from harness import built, config_for, trainer_for
from small_games import Game


class Screens(Game):
    """Like PettingZoo's pong, it draws only if it has a render mode."""

    def __init__(self, render_mode=None, background=0):
        super().__init__()
        self.render_mode, self.background = render_mode, background

    def observation_space(self, agent):
        return spaces.Box(0, 255, (4, 4, 1), np.uint8)

    def observe(self, agents):
        screens = {agent: np.full((4, 4, 1), self.background, np.uint8) for agent in agents}
        if self.render_mode:
            screens["agent_1"][self.shown["agent_1"]] = 255
        return screens


@pytest.mark.parametrize(
    ("options", "found"),
    [({}, "have been black"), ({"background": 9}, "have not changed"), ({"render_mode": "rgb_array"}, None)],
)
def test_training_says_once_that_images_never_change(options, found, caplog):
    config = config_for("ppo", Screens, env_config=options, num_envs_per_env_runner=32, num_epochs=1)
    with built(config) as trained:
        while trained.env_steps < 2000:
            trained.train()
    said = [each.getMessage() for each in caplog.records if "render_mode=rgb_array" in each.getMessage()]
    assert [found in each for each in said] == ([True] if found else [])


@pytest.mark.parametrize("render_mode", [None, "rgb_array"])
def test_it_says_so_behind_perception_too(render_mode, caplog, monkeypatch):
    monkeypatch.setattr("marl.envs.specs.still_images.WATCHED_STEPS", 20)
    settings = {"env_config": {"render_mode": render_mode}, "perception": "cameras:small"}
    with trainer_for("dqn", Screens, **settings) as trainer:
        trainer.runners.runners[0].collect(30)
    assert ("have not changed" in caplog.text) == (render_mode is None)

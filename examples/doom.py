"""Only outside parts: ViZDoom's binary is the simulator, and a pretrained ResNet from the Hub sees.

    pip install vizdoom 'marl-sim[models]'
    marl train examples/doom.yaml

A monster stands somewhere along the far wall. The agent moves sideways and shoots. The env gives raw frames,
and doom.yaml names the model.
"""

import os
import tempfile

import gymnasium
import numpy as np
import vizdoom

BUTTONS = np.eye(3).tolist()  # left, right, shoot
TICS = 4  # of the game, in a step


class Doom(gymnasium.Env):
    render_mode = "rgb_array"
    observation_space = gymnasium.spaces.Box(0, 255, (240, 320, 3), np.uint8)
    action_space = gymnasium.spaces.Discrete(len(BUTTONS))

    def __init__(self):
        self.folder = tempfile.TemporaryDirectory()
        self.game = game = vizdoom.DoomGame()
        game.load_config(os.path.join(vizdoom.scenarios_path, "basic.cfg"))
        game.set_doom_config_path(os.path.join(self.folder.name, "doom.ini"))
        game.set_window_visible(False)
        game.set_screen_format(vizdoom.ScreenFormat.RGB24)
        game.init()  # starts the binary; marl ends it even if this process is killed

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.game.set_seed(int(self.np_random.integers(2**31)))
        self.game.new_episode()
        return self.render(), {}

    def step(self, action):
        reward = self.game.make_action(BUTTONS[action], TICS)
        late = self.game.is_episode_timeout_reached()
        return self.render(), reward, self.game.is_episode_finished() and not late, late, {}

    def render(self):
        if state := self.game.get_state():  # there is none once the episode is over
            self.frame = state.screen_buffer
        return self.frame

    def close(self):
        self.game.close()
        self.folder.cleanup()

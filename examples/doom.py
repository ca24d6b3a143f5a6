"""Only outside parts: ViZDoom's binary is the simulator, and a pretrained ResNet from the Hub sees.

    pip install vizdoom 'marl-sim[models]'
    marl train examples/doom.yaml

A monster stands somewhere along the far wall. The agent moves sideways and shoots.
"""

import os
import tempfile

import cv2
import gymnasium
import numpy as np
import vizdoom

import marl

MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])  # ImageNet's
BUTTONS = np.eye(3).tolist()  # left, right, shoot
TICS = 4  # of the game, in a step


class Doom(gymnasium.Env):
    render_mode = "rgb_array"
    action_space = gymnasium.spaces.Discrete(len(BUTTONS))

    def __init__(self, model="hf:microsoft/resnet-50"):
        # One copy for all of a runner's envs, on its device. It mixes no rows, so calls may be joined.
        self.eyes = marl.load_model(model, join_calls=True)
        self.folder = tempfile.TemporaryDirectory()
        self.game = game = vizdoom.DoomGame()
        game.load_config(os.path.join(vizdoom.scenarios_path, "basic.cfg"))
        game.set_doom_config_path(os.path.join(self.folder.name, "doom.ini"))
        game.set_window_visible(False)
        game.set_screen_format(vizdoom.ScreenFormat.RGB24)
        game.init()  # starts the binary; marl ends it even if this process is killed
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, self.look().shape)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.game.set_seed(int(self.np_random.integers(2**31)))
        self.game.new_episode()
        return self.look(), {}

    def step(self, action):
        reward = self.game.make_action(BUTTONS[action], TICS)
        late = self.game.is_episode_timeout_reached()
        return self.look(), reward, self.game.is_episode_finished() and not late, late, {}

    def look(self):
        if state := self.game.get_state():  # there is none once the episode is over
            self.frame = state.screen_buffer
        horizon = cv2.resize(self.frame[88:152], (160, 32), interpolation=cv2.INTER_AREA)
        pixels = (horizon / np.float32(255) - MEAN) / STD
        # An early stage's map still tells where things are; the last one tells only what they are.
        stages = self.eyes(pixels.transpose(2, 0, 1)[None], output_hidden_states=True)["hidden_states"]
        return stages[2][0].reshape(16, -1, *stages[2].shape[2:]).mean((1, 2)).ravel()

    def render(self):
        return self.frame

    def close(self):
        self.game.close()
        self.folder.cleanup()

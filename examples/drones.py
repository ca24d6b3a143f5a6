"""Two PyFlyt quadcopters learn to face a box, each from its own camera. The env has no marl code.

    pip install PyFlyt 'marl-sim[models]'
    marl train examples/drones.yaml

The box stands at a random bearing. A drone turns left, holds or turns right, and earns 1 for each step that
it ends facing the box. drones.yaml names the vision model.
"""

from typing import ClassVar

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv
from PyFlyt.core import Aviary

STARTS = np.array([[0, -0.4, 1.0], [0, 0.4, 1.0]])  # in metres
DISTANCE, BOX_SIDE = 2.0, 0.8
WIDEST_BEARING, WIDEST_HEADING, FACING = 1.2, 1.3, 0.25  # in radians
YAW_RATE = 2.0  # in radians a second
TICKS, STEPS = 10, 20  # of the simulator in a step, and of an episode
VELOCITY_CONTROL = 6  # PyFlyt's flight mode


class Drones(ParallelEnv):
    metadata: ClassVar = {"name": "drones", "render_modes": ["rgb_array"]}
    render_mode = "rgb_array"

    def __init__(self, size=56):
        self.possible_agents, self.size = ["drone_0", "drone_1"], size
        camera = {"use_camera": True, "camera_angle_degrees": 0, "camera_resolution": (size, size)}
        self.sim = sim = Aviary(STARTS, np.zeros((2, 3)), "quadx", drone_options=camera)
        shape = sim.createVisualShape(sim.GEOM_BOX, halfExtents=[BOX_SIDE / 2] * 3, rgbaColor=[1, 0, 0, 1])
        self.box = sim.createMultiBody(0, -1, shape)
        sim.register_all_new_bodies()
        for drone in sim.drones:
            drone.use_camera = False  # or it would draw at every tick
        sim.set_mode(VELOCITY_CONTROL)
        sim.step()  # the first one compiles PyFlyt's physics, which takes seconds

    def observation_space(self, agent):
        camera = spaces.Box(0, 255, (self.size, self.size, 3), np.uint8)
        gyro = spaces.Box(-np.inf, np.inf, (3,))
        return spaces.Dict({"camera": camera, "gyro": gyro, "action_mask": spaces.MultiBinary(3)})

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.agents, self.steps = list(self.possible_agents), 0
        random = self.sim.np_random  # the motors' noise comes from it too
        random.bit_generator.state = np.random.default_rng(seed).bit_generator.state
        bearing = random.uniform(-WIDEST_BEARING, WIDEST_BEARING)
        self.goal = np.array([DISTANCE * np.cos(bearing), DISTANCE * np.sin(bearing), 1])
        self.sim.resetBasePositionAndOrientation(self.box, self.goal, [0, 0, 0, 1])
        for drone in self.sim.drones:
            drone.reset()
            for controller in drone.z_PIDs:  # PyFlyt's own reset leaves out the height's
                controller.reset()
            drone.update_state()
            drone.set_mode(VELOCITY_CONTROL)
        return self.look(), self.infos()

    def step(self, actions):
        turns = [[0, 0, YAW_RATE * (actions[agent] - 1), 0] for agent in self.possible_agents]
        self.sim.set_all_setpoints(np.array(turns))
        for _ in range(TICKS):
            self.sim.step()
        self.steps, infos = self.steps + 1, self.infos()
        rewards = {agent: float(abs(info["error"]) < FACING) for agent, info in infos.items()}
        if late := self.steps >= STEPS:
            self.agents = []
        return self.look(), rewards, dict.fromkeys(rewards, False), dict.fromkeys(rewards, late), infos

    def look(self):
        self.frames, observations = [], {}
        for index, agent in enumerate(self.possible_agents):
            self.frames.append(np.uint8(self.sim.drones[index].camera.capture_image()[0][..., :3]))
            gyro, (_, _, heading), _, _ = self.sim.state(index)
            legal = np.int8([heading > -WIDEST_HEADING, 1, heading < WIDEST_HEADING])
            observations[agent] = {"camera": self.frames[-1], "gyro": np.float32(gyro), "action_mask": legal}
        return observations

    def infos(self):
        """Each drone's `error`: the angle from its heading to the box. Only the expert reads it."""
        infos = {}
        for index, agent in enumerate(self.possible_agents):
            _, (_, _, heading), _, position = self.sim.state(index)
            east, north, _ = self.goal - position
            infos[agent] = {"error": float((np.arctan2(north, east) - heading + np.pi) % (2 * np.pi) - np.pi)}
        return infos

    def render(self):
        return np.concatenate(self.frames, 1)

    def close(self):
        self.sim.disconnect()


def expert(observations, infos):
    """A script that knows where the box is."""
    errors = {agent: infos[agent]["error"] for agent in observations}
    return {agent: int(1 + np.sign(error) * (abs(error) > 0.15)) for agent, error in errors.items()}

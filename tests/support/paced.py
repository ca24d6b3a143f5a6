"""Envs for processes and for async sampling. It imports no torch, so that their processes start quickly."""

import ctypes
import json
import os
import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np
from gymnasium import spaces

import marl
from marl.envs import BatchedEnv, Observation, Step
from marl.envs.games import CueMatching

STEPS = Counter()  # by env index, in this process
SIMULATION = {"time": 0}


class Paced(CueMatching):
    """Env i takes `seconds[i]` a step. Env 0 runs `fault` at its third step, once in all."""

    def __init__(self, seconds=(0,), fault="", simulator=False, reset_s=0):
        super().__init__()
        self.here, self.fault, self.taken, self.reset_s = marl.context(), fault, 0, reset_s
        self.seconds = seconds[min(self.here.env_index, len(seconds) - 1)]
        self.pid, self.modules = os.getpid(), [name for name in ("torch", "ray") if name in sys.modules]
        script = str(Path(__file__).with_name("echo_server.py"))
        self.simulator = simulator and marl.Simulator([sys.executable, "-S", script, "{port}"])
        with open("pids.jsonl", "a") as file:
            print(json.dumps([self.pid, *([self.simulator.pid] if simulator else [])]), file=file)

    def reset(self, seed=None, options=None):
        time.sleep(self.reset_s * (not self.here.env_index))
        return super().reset(seed)

    def step(self, actions):
        time.sleep(self.seconds)
        self.taken += 1
        STEPS[self.here.env_index] += 1
        if self.fault and self.taken == 3 and not (self.here.env_index or Path("happened").exists()):
            Path("happened").touch()
            globals()[self.fault]()
        return super().step(actions)


def segfault():
    ctypes.string_at(0)


def hang_in_c():
    ctypes.PyDLL(None).sleep(1000)  # which keeps the GIL


def wait_for_release():
    while not Path("release").exists():
        time.sleep(0.02)


class LostIt(OSError):
    pass


def lose_it():
    raise LostIt("lost it")


class Clocked(CueMatching):
    """Its clock is the process's, as libsumo's simulation is."""

    def reset(self, seed=None, options=None):
        SIMULATION["time"] = 0
        return super().reset(seed)

    def step(self, actions):
        SIMULATION["time"] += 1
        seen, rewards, *rest = super().step(actions)
        return seen, dict.fromkeys(rewards, float(SIMULATION["time"])), *rest


class Exclusive(CueMatching):
    def __init__(self):
        super().__init__()
        if SIMULATION.setdefault("owner", self) is not self:
            segfault()


class Frames(BatchedEnv):
    """Shows its index among the runner's envs in every pixel, and the step in its state."""

    observation_space, action_space = spaces.Box(0, 255, (96, 96, 3), np.uint8), spaces.Discrete(2)
    possible_agents = ("a",)

    def __init__(self):
        here = marl.context()
        self.num_envs, self._time = here.num_envs, np.zeros(here.num_envs)
        self._frames = np.zeros((here.num_envs, 1, 96, 96, 3), np.uint8)
        self._frames.T[:] = here.env_index + np.arange(here.num_envs)

    def reset(self, indices, seeds):
        self._time[indices] = 0
        return Observation(self._frames[indices], self._time[indices, None])

    def step(self, actions):
        self._time += 1
        over = self._time == 5
        return Step(Observation(self._frames, self._time[:, None]), np.ones(len(over)), over, over)

    def baselines(self):
        return {"still": lambda seen: np.zeros((len(seen.obs), 1), int)}

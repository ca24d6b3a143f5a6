"""Envs that go wrong on cue. Runners import this module too."""

import os
import subprocess
import time
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from fakes import ECHO_SERVER, Recorded, note
from gymnasium import spaces

import marl
from marl.envs import BatchedEnv, Observation, Step
from marl.simulators import UnrealCVClient

HOARD = []


def first_time(name):
    """True once, among all processes."""
    try:
        Path(f"{name}.happened").touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def swallow_everything():
    while True:
        try:
            time.sleep(60)
        except BaseException:
            continue


def start_strays():
    """Processes that an env starts by itself, each hiding in another way. Returns their pids."""
    ignoring = "trap '' TERM; exec sleep 300"
    children = [
        subprocess.Popen(["sh", "-c", ignoring], start_new_session=True).pid,
        subprocess.Popen(["/bin/sleep", "300"], env={}, start_new_session=True).pid,
    ]
    daemon = f'setsid sh -c "{ignoring}" >/dev/null 2>&1 & echo $!'
    return [*children, int(subprocess.check_output(["sh", "-c", daemon]))]


class Troubled(Recorded):
    """Each step asks a simulator. `faults` holds [when, statement] pairs, both Python.

    A statement runs after a step or reset, in the first env for which `when` holds. With `always`, in any.
    """

    def __init__(self, faults=(), always=False, strays=False, model=False, **options):
        super().__init__(**options)
        self.here, self.faults, self.always = marl.context(), faults, always
        self.steps = self.resets = 0
        self.simulator = marl.Simulator(ECHO_SERVER)
        self.client = UnrealCVClient(self.simulator.port)
        self.width = 5
        self.eyes = model and marl.load_model(lambda: Eyes(self.width))
        note(".", "simulator", child=self.simulator.pid, strays=start_strays() if strays else [])

    def reset(self, seed=None, options=None):
        self.resets += 1
        return self._trouble(super().reset(seed), step=0, reset=self.resets)

    def step(self, actions):
        self.client.request("step")
        self.steps += 1
        return self._trouble(super().step(actions), step=self.steps, reset=0)

    def _deal(self):
        seen = super()._deal()
        return dict(zip(seen, self.eyes(np.array(list(seen.values()))), strict=True)) if self.eyes else seen

    def _trouble(self, results, **facts):
        facts |= {"env": self.here.env_index, "runner": self.here.runner_index, "self": self}
        names = globals() | facts | {"results": results, "os": os}
        for number, (when, statement) in enumerate(self.faults):
            if eval(when, names) and (self.always or first_time(number)):
                exec(statement, names)
        return results


class Declaring(Troubled):
    auxiliary_targets: ClassVar = {"place": {"size": 2}}


class SlowToStart(Troubled):
    """Once a file named `rebuilding` exists, it starts only when there is one named `release`."""

    def __init__(self, **options):
        time.sleep(2.1)
        while Path("rebuilding").exists() and not Path("release").exists():
            time.sleep(0.05)
        super().__init__(**options)


class Eyes(torch.nn.Linear):
    """Passes its input on. A file named `kill` or `blind` in the working folder makes one call do that."""

    independent_rows = True

    def __init__(self, width):
        super().__init__(width, width, bias=False)
        torch.nn.init.eye_(self.weight)
        note(".", "model")

    def forward(self, seen):
        if Path("kill").exists() and first_time("kill"):
            os.kill(os.getpid(), 9)
        return super().forward(seen) * (np.nan if Path("blind").exists() and first_time("blind") else 1)


class Counting(BatchedEnv):
    """Observes the step within a 10-step episode. At its 5th step env 1 fails, or with `whole` all do."""

    observation_space, action_space, possible_agents = spaces.Box(0, 10, (1,)), spaces.Discrete(2), ("a",)

    def __init__(self, whole=False):
        self.num_envs, self._whole = marl.context().num_envs, whole
        self._time = np.zeros(self.num_envs)
        note(".", "env")

    def reset(self, indices, seeds):
        self._time[indices] = 0
        return Observation(self._time[indices, None, None])

    def step(self, actions):
        self._time += 1
        failed = {1: OSError("lost it")} if self._time[0] == 5 and first_time("batch") else {}
        if failed and self._whole:
            raise failed[1]
        over = self._time == 10
        return Step(Observation(self._time[:, None, None], failed=failed), np.ones(len(over)), over, over)


class CountingApart(Counting):
    def restart(self, index):
        note(".", "restart", index=index)

"""Simulators whose steps and resets take the times that a case sets, and an env that only computes."""

import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import marl
from marl.envs.games import CueMatching
from marl.simulators import UnrealCVClient

STEP_S = 0.05
CASES = ("equal", "sigma 0.5", "sigma 1", "one slow", "slow resets", "one hung")
case = CASES[0]
work: list[tuple[float, float]] = []  # of this process's simulators: when each call began, and its own time


class Uneven(CueMatching):
    """Episodes take 50 steps, and end at different times."""

    def __init__(self) -> None:
        super().__init__(steps=50)
        script, here = Path(__file__).with_name("slow_simulator.py"), marl.context()
        self._simulator = marl.Simulator([sys.executable, "-I", "-S", str(script), "{port}"])
        self._client = UnrealCVClient(self._simulator.port, timeout_s=3600)
        self._times, self._is_first = (
            np.random.default_rng(here.seed),
            here.runner_index <= 1 > here.env_index,
        )
        self._left = 0

    def reset(self, seed: int | None = None, options: Any = None) -> Any:
        self._work(1.0 if case == "slow resets" else STEP_S)
        self._left = self._times.integers(30, 50)
        return super().reset(seed)

    def step(self, actions: Any) -> Any:
        sigma = float(case.split()[1]) if case.startswith("sigma") else 0
        seconds = STEP_S * self._times.lognormal(-(sigma**2) / 2, sigma)
        if self._is_first and case == "one hung":
            self._client.request("3600")
        self._work(seconds * (10 if self._is_first and case == "one slow" else 1))
        seen, rewards, terminated, _, infos = super().step(actions)
        self._left -= 1
        return seen, rewards, terminated, dict.fromkeys(terminated, self._left <= 0), infos

    def close(self) -> None:
        self._simulator.close()

    def _work(self, seconds: float) -> None:
        work.append((time.time(), seconds))
        self._client.request(f"{seconds:.6f}")


@dataclass
class Switch:
    case: str

    def __call__(self, runner: Any) -> None:
        globals()["case"] = self.case


@dataclass
class Worked:
    start: float
    stop: float

    def __call__(self, runner: Any) -> float:
        return sum(max(min(at + took, self.stop) - max(at, self.start), 0) for at, took in list(work))


class Computing(CueMatching):
    """Each step takes 2 ms of CPU time, in pure Python."""

    def __init__(self) -> None:
        super().__init__(steps=50)

    def step(self, actions: Any) -> Any:
        stop = time.thread_time() + 0.002
        while time.thread_time() < stop:
            sum(range(500))
        return super().step(actions)

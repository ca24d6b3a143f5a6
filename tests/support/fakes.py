"""Envs, models and files that the tests share. Runners import this module too."""

import json
import os
import shlex
import sys
import time
from pathlib import Path
from typing import ClassVar
from unittest import mock

import numpy as np
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv

import marl
from marl.envs.games import CueMatching
from marl.envs.specs.spaces import image_axes
from marl.simulators import UnrealCVClient

ECHO_SERVER = [sys.executable, "-S", str(Path(__file__).with_name("echo_server.py")), "{port}"]


def save_on_cuda(state, path, gpu=3, **options):
    """A file just as torch.save writes it for tensors on that card."""
    with mock.patch("torch.serialization.location_tag", lambda storage: f"cuda:{gpu}"):
        torch.save(state, path, **options)
    return path


def note(folder, kind, **facts):
    """Leaves a record that any process can read."""
    facts |= {"kind": kind, "pid": os.getpid(), "visible": os.environ.get("CUDA_VISIBLE_DEVICES")}
    with open(Path(folder, "notes.jsonl"), "a") as file:
        file.write(json.dumps(facts) + "\n")


def notes(folder, kind):
    file = Path(folder, "notes.jsonl")
    rows = map(json.loads, file.read_text().splitlines() if file.exists() else [])
    return [row for row in rows if row["kind"] == kind]


class CueReader(torch.nn.Linear):
    """Only its saved weights pass the cue on; as built, it shows nothing."""

    def __init__(self, folder="."):
        super().__init__(5, 5, bias=False)
        torch.nn.init.zeros_(self.weight)
        note(folder, "model")


class Recorded(CueMatching):
    def __init__(self, folder=".", **options):
        super().__init__(**options)
        here, self.folder = marl.context(), folder
        facts = {
            key: getattr(here, key) for key in ("runner_index", "env_index", "seed", "evaluation", "device")
        }
        note(folder, "env", cwd=os.getcwd(), **facts)

    def close(self):
        note(self.folder, "close")


class Founding(Recorded):
    """Cues travel through a simulator, and then through a model."""

    def __init__(self, folder=".", weights="reader.pth"):
        super().__init__(folder)
        self.simulator = marl.Simulator(ECHO_SERVER)
        self.client = UnrealCVClient(self.simulator.port)
        self.reader = marl.load_model(lambda: CueReader(self.folder), weights=weights)
        note(
            folder,
            "simulator",
            child=self.simulator.pid,
            port=self.simulator.port,
            seen=self.client.request("gpu"),
        )
        assert int(self.client.request("pid")) == self.simulator.pid

    def _deal(self):
        frames = json.loads(
            self.client.request(json.dumps([row.tolist() for row in super()._deal().values()]))
        )
        return dict(zip(self.agents, self.reader(np.array(frames)), strict=True))

    def close(self):
        super().close()
        self.client.close()
        self.simulator.close()


class Careless(CueMatching):
    def __init__(self, weights):
        super().__init__()
        torch.load(weights, weights_only=True)


class Faulty(Recorded):
    """Runs `fault`, a Python statement, at its `at`th step."""

    def __init__(self, fault, at=3, folder="."):
        super().__init__(folder)
        self.simulator = marl.Simulator(ECHO_SERVER)  # and never closes it
        note(folder, "simulator", child=self.simulator.pid)
        self._fault, self._left = fault, at

    def step(self, actions):
        results = super().step(actions)
        self._left -= 1
        if self._left == 0:
            exec(self._fault)
        return results


class Scripted(ParallelEnv):
    """Replays `script`: for the reset and each step, {agent: (obs, reward, terminated, truncated, info)}."""

    def __init__(self, script, observed=None, acted=None, possible=("a", "b", "c")):
        self.script, self.possible_agents, self.received = script, list(possible), []
        self._observed, self._acted = observed or {}, acted or {}

    def observation_space(self, agent):
        return self._observed.get(agent, spaces.Box(-9, 9, (1,)))

    def action_space(self, agent):
        return self._acted.get(agent, spaces.Discrete(2))

    def reset(self, seed=None, options=None):
        self._time = -1
        observations, *_, infos = self.step(None)
        return observations, infos

    def step(self, actions):
        self.received += [actions] if actions is not None else []
        self._time += 1
        rows = {
            agent: (*row, *(0, False, False, {})[len(row) - 1 :])
            for agent, row in self.script[self._time].items()
        }
        self.agents = [agent for agent, row in rows.items() if not (row[2] or row[3])]
        return tuple({agent: row[column] for agent, row in rows.items()} for column in range(5))


class Masked(CueMatching):
    """One wrong answer is illegal, and raises."""

    def _deal(self):
        seen = super()._deal()
        self._illegal = {agent: (cue + 1) % 4 for agent, cue in zip(self.agents, self._cues, strict=True)}
        return {a: {"observation": seen[a], "action_mask": np.arange(4) != self._illegal[a]} for a in seen}

    def observation_space(self, agent):
        return spaces.Dict(observation=self._observed, action_mask=spaces.MultiBinary(4))

    def step(self, actions):
        assert all(actions[agent] != illegal for agent, illegal in self._illegal.items())
        return super().step(actions)


class Recall(CueMatching):
    """The cue shows at the first step alone. Without memory the best return is 1.75 of 4."""

    def __init__(self):
        super().__init__(agents=2, steps=4)

    def _deal(self):
        if self._time == 0:
            return super()._deal()
        return dict.fromkeys(self.agents, np.array([0, 0, 0, 0, self._time / 4], np.float32))


class Pictured(CueMatching):
    """The cue is a bright square in one corner of a noisy image, beside the time and a decoy."""

    def __init__(self, shape=(12, 12, 3)):
        super().__init__(agents=2)
        self._shape, self._axes = tuple(shape), image_axes(shape)

    def observation_space(self, agent):
        rest = spaces.Tuple([spaces.Box(0, 1, (1,)), spaces.Discrete(2)])
        return spaces.Dict(camera=spaces.Box(0, 255, self._shape, np.uint8), rest=rest)

    def _deal(self):
        seen = super()._deal()
        for agent, cue in zip(self.agents, self._cues, strict=True):
            image = self._random.integers(100, size=self._shape, dtype=np.uint8)
            top, left = (6 * corner + self._random.integers(3) for corner in divmod(cue, 2))
            np.moveaxis(image, self._axes, (0, 1))[top : top + 4, left : left + 4] += 150
            seen[agent] = {"camera": image, "rest": (seen[agent][-1:], self._random.integers(2))}
        return seen


class Glance(torch.nn.Module):
    """A user's own network, for Pictured."""

    def __init__(self, space, cells=2):
        super().__init__()
        assert space["camera"].shape == (12, 12, 3) and space["rest"][1].shape == (2,)
        self.pool, self.norm = torch.nn.AdaptiveAvgPool2d(cells), torch.nn.BatchNorm2d(3)

    def forward(self, seen):
        assert seen["camera"].min() >= 0 and seen["camera"].max() <= 1
        pooled = self.norm(self.pool(seen["camera"].permute(0, 3, 1, 2))).flatten(1)
        return torch.cat([10 * (pooled - 0.25), seen["rest"][0]], 1)


class Scaled(CueMatching):
    """Observations and rewards far from size 1."""

    def __init__(self, scale):
        super().__init__()
        self._scale = scale

    def _deal(self):
        return {agent: (obs + 5) * self._scale for agent, obs in super()._deal().items()}

    def step(self, actions):
        observations, rewards, *rest = super().step(actions)
        return observations, {agent: reward * self._scale for agent, reward in rewards.items()}, *rest


class Duel(CueMatching):
    """Zero-sum: agent_0 wins 1 by naming agent_1's action, and loses 1 otherwise. Each sees agent_0's cue."""

    def __init__(self):
        super().__init__(agents=2)

    def _deal(self):
        return dict.fromkeys(self.agents, super()._deal()["agent_0"])

    def step(self, actions):
        observations, _, *rest = super().step(actions)
        won = 1.0 if actions["agent_0"] == actions["agent_1"] else -1.0
        return observations, {"agent_0": won, "agent_1": -won}, *rest


def next_cue(observations, infos):
    """A script for Duel."""
    return {agent: (int(seen[:4].argmax()) + 1) % 4 for agent, seen in observations.items()}


class Pointing(CueMatching):
    """Continuous actions from 10 to 20, whose four quarters are the answers."""

    def action_space(self, agent):
        return spaces.Box(10, 20, (1,))

    def step(self, actions):
        assert all(self.action_space(agent).contains(action) for agent, action in actions.items())
        return super().step({agent: min(int((action[0] - 10) / 2.5), 3) for agent, action in actions.items()})


class Endless(CueMatching):
    """Reward 1 a step, cut after 5; with `both`, that step also terminates."""

    def __init__(self, both=False):
        super().__init__(agents=1, steps=5)
        self._both = both

    def _deal(self):
        return {agent: np.zeros(5, np.float32) for agent in super()._deal()}

    def step(self, actions):
        observations, rewards, over, _, infos = super().step(actions)
        return (
            observations,
            dict.fromkeys(rewards, 1.0),
            {a: over[a] and self._both for a in over},
            over,
            infos,
        )


class IniOnly(Recorded):
    """Its simulator reads the port from a shared file, slowly. Steps wait for `crowd` simulators."""

    def __init__(self, crowd):
        super().__init__()
        script = f"sleep 0.2; exec {shlex.join(ECHO_SERVER[:-1])} $(sed -n s/^Port=//p unrealcv.ini)"
        self.simulator, self._crowd = marl.Simulator(["sh", "-c", script], ini="unrealcv.ini"), crowd
        self.client = UnrealCVClient(self.simulator.port)
        reached = int(self.client.request("pid"))
        note(".", "simulator", child=self.simulator.pid, port=self.simulator.port, reached=reached)

    def step(self, actions):
        while self._crowd and len(notes(".", "simulator")) < self._crowd:
            time.sleep(0.1)
        self._crowd = 0
        return super().step(actions)


class Spotting(ParallelEnv):
    """Of the things that an agent sees, one is marked, and shows which of four actions pays.

    Some rows are padding. It feeds the action that would have paid as an auxiliary target, on even steps.
    """

    metadata: ClassVar = {"name": "spotting"}

    def __init__(self, agents=2, things=4, targets=None, pay=1.0):
        self.possible_agents, self.things, self.pay = [f"agent_{id}" for id in range(agents)], things, pay
        self.auxiliary_targets = targets

    def observation_space(self, agent):
        return spaces.Dict({"own": spaces.Box(0, 1, (1,)), "things": spaces.Box(0, 1, (self.things, 5))})

    def action_space(self, agent):
        return spaces.Discrete(4)

    def reset(self, seed=None, options=None):
        self.random, self.time, self.agents = np.random.default_rng(seed), 0, list(self.possible_agents)
        return self._deal(), {}

    def step(self, actions):
        self.time += 1
        rewards = {agent: self.pay * (actions[agent] == self.answers[agent]) for agent in self.agents}
        infos = {agent: {"targets": {"answer": np.eye(4)[self.answers[agent]]}} for agent in self.agents}
        ends, fed = dict.fromkeys(self.agents, self.time == 10), self.auxiliary_targets and self.time % 2 == 0
        return self._deal(), rewards, dict.fromkeys(ends, False), ends, infos if fed else {}

    def _deal(self):
        self.answers, seen = {}, {}
        for agent in self.agents:
            things = np.eye(5)[self.random.integers(4, size=self.things)]
            things[0, 4], self.answers[agent] = 1, things[0].argmax()
            things[1:] *= self.random.random((self.things - 1, 1)) < 0.7
            seen[agent] = {"own": np.zeros(1), "things": self.random.permutation(things)}
        return seen


class Reshaped(CueMatching):
    """Cue matching in other spaces. `shown` makes a cue an observation, and `read` an action a cue."""

    def __init__(self, observed=None, shown=None, acted=None, read=None):
        super().__init__(agents=2)
        self._observed, self._acted = observed or self._observed, acted or self._acted
        self._shown, self._read = shown, read or int

    def _deal(self):
        seen = super()._deal()
        if self._shown is None:
            return seen
        return {agent: self._shown(cue, self._random) for agent, cue in zip(seen, self._cues, strict=True)}

    def step(self, actions):
        assert all(self._acted.contains(action) for action in actions.values()), actions
        return super().step({agent: self._read(action) for agent, action in actions.items()})

"""Envs and scripts for the tests of videos and of `marl eval`."""

import json
import sys
from contextlib import nullcontext
from unittest import mock

import numpy as np

from marl.envs.games import CueMatching


class Drawn(CueMatching):
    """Draws only once it is told to. With `fails_after`, it cannot once its process has drawn that often."""

    render_mode, drawn = None, 0

    def __init__(self, fails_after=None, **options):
        super().__init__(**options)
        self._fails_after = fails_after

    def render(self):
        Drawn.drawn += 1
        if self._fails_after and Drawn.drawn > self._fails_after:
            raise OSError("the display is gone")
        return np.full((16, 16, 3), 20 * Drawn.drawn % 256, np.uint8)


def expert(observations, infos):
    return {agent: int(seen[:-1].argmax()) for agent, seen in observations.items()}


class Tuned:
    """A script that marl cannot build."""

    def __init__(self, gain):
        self.gain = gain

    act = staticmethod(expert)


class Greeting(CueMatching):
    """Pays 1 at each step if two agents choose the same action."""

    def __init__(self):
        super().__init__(agents=2, cues=2, steps=5)

    def step(self, actions):
        seen, rewards, *rest = super().step(actions)
        return seen, dict.fromkeys(rewards, float(len(set(map(int, actions.values()))) == 1)), *rest


def scored(*words):
    """What `marl eval --json` prints, from this process, whose own stdout must stay as it is."""
    from harness import marl_here

    with mock.patch("marl.cli.eval.own_stdout", lambda: nullcontext(sys.stdout)):
        return json.loads(marl_here("eval", *words, "--json").stdout)

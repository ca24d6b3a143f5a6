"""Envs that touch their whole process."""

import argparse
import ctypes
import random
import signal
import sys
import threading

import numpy as np
import torch

from marl.envs.games import CueMatching


class Meddling(CueMatching):
    """It changes every switch as it starts, and relies on them in its steps."""

    def __init__(self):
        super().__init__()
        torch.set_grad_enabled(False)
        torch.set_default_dtype(torch.float64)
        torch.set_num_threads(3)
        np.seterr(all="raise")
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        sys.argv = ["engine"]

    def step(self, actions):
        assert not torch.is_grad_enabled() and torch.zeros(1).dtype == torch.float64
        assert np.geterr()["under"] == "raise" and sys.argv == ["engine"]
        return super().step(actions)


class Seeding(CueMatching):
    def reset(self, seed=None, options=None):
        for seed_with in (random.seed, np.random.seed, torch.manual_seed):
            seed_with(0)
        return super().reset(seed, options)


class Scripted(CueMatching):
    """It was once a script: it parses the command line, and leaves a thread running."""

    def __init__(self):
        super().__init__()
        argparse.ArgumentParser().parse_args()
        threading.Thread(target=threading.Event().wait, daemon=False).start()


class Crashing(CueMatching):
    def step(self, actions):
        ctypes.string_at(0)


class Engine(CueMatching):
    """A process can open it once."""

    is_open = False

    def __init__(self):
        super().__init__()
        if Engine.is_open:
            raise RuntimeError("the engine is open already")
        Engine.is_open = True

    def close(self):
        Engine.is_open = False


class Chatty(CueMatching):
    def step(self, actions):
        *rest, infos = super().step(actions)
        return *rest, infos | {"positions": np.zeros(3)}

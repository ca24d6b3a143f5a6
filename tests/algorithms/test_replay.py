import numpy as np
import pytest

from marl.algorithms.replay import Replay
from marl.errors import ConfigError


def test_windows_are_consecutive_and_cover_just_the_newest_rows():
    replay, random, written = Replay(20), np.random.default_rng(0), 0
    for count in (7, 9, 11, 45, 3):
        replay.add({"time": np.arange(written, written + count), "acted": np.ones(count, bool)})
        written += count
        windows = replay.sample(500, 4, random)["time"]
        assert (np.diff(windows) == 1).all()
        assert set(windows.ravel()) == set(range(max(0, written - 20), written))
        assert replay.contents()["time"].tolist() == list(range(max(0, written - 20), written))


def test_replay_too_large_for_the_machine_is_refused():
    with pytest.raises(ConfigError, match="This would fit: replay_capacity="):
        Replay(10**9).add({"obs": np.zeros((1, 84, 84, 3), np.float32), "acted": np.ones(1, bool)})

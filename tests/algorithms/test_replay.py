import numpy as np
import pytest
from gymnasium import spaces
from harness import group_of, random_stream, trainer_for
from hypothesis import given
from hypothesis import strategies as st

from marl.algorithms.replay import Replay
from marl.errors import ConfigError
from marl.learning.shared_frames import with_whole_columns

FRAMES = {"pixels": np.zeros((1, 84, 84, 3), np.uint8), "acted": np.ones(1, bool)}


@given(st.integers(4, 20), st.integers(1, 4), st.lists(st.integers(4, 50), min_size=1, max_size=6))
def test_windows_are_consecutive_and_cover_just_the_newest_rows(capacity, length, counts):
    replay, random, written = Replay(capacity, megabytes=1), np.random.default_rng(0), 0
    for count in counts:
        replay.add({"time": np.arange(written, written + count), "acted": np.ones(count, bool)})
        written += count
        windows, newest = (
            replay.sample(500, length, random)["time"],
            range(max(0, written - capacity), written),
        )
        assert (np.diff(windows) == 1).all() and set(windows.ravel()) == set(newest)
        assert replay.contents()["time"].tolist() == list(newest)


def test_replay_is_capped_in_bytes_and_says_so(caplog):
    replay = Replay(10**7, megabytes=1)  # 212 GB uncapped
    for _ in range(60):
        replay.add(FRAMES)
    assert len(replay) == 49 and replay.contents()["pixels"].dtype == np.uint8
    assert "holds 49 env steps" in caplog.text


@pytest.mark.parametrize(
    ("megabytes", "message"), [(1e9, "would fit: replay_memory_mb="), (0.1, "one sequence")]
)
def test_replay_too_large_or_too_small_is_refused(megabytes, message):
    with pytest.raises(ConfigError, match=message):
        Replay(10**9, megabytes, least=9).add(FRAMES)


@pytest.mark.parametrize("capacity", [70, 1000])
def test_windows_span_fragments_and_keep_to_one_env(capacity):
    replay, steps = Replay(capacity, megabytes=1), np.tile(np.arange(5), 2)
    env = np.repeat([1, 2], 5)
    for fragment in range(12):  # of 4 steps, and the row that the next one repeats
        seam = (steps == 4) * (env + 10 * (fragment + 1)) - (steps == 0) * (env + 10 * fragment)
        rows = {"time": 4 * fragment + steps, "env": env, "acted": steps < 4, "fresh": steps == 0}
        replay.add(rows | {"seam": seam})
    restored = Replay(capacity, megabytes=1)
    restored.add(replay.contents())
    for each in (replay, restored):
        windows = each.sample(300, 12, np.random.default_rng(0))
        whole = windows["acted"].all(1)
        assert whole.sum() > 100 and not windows["fresh"][whole, 1:].any()
        assert (np.diff(windows["time"][whole]) == 1).all() and not np.diff(windows["env"][whole]).any()


@pytest.mark.parametrize("added", [0, 7, 200])
def test_a_snapshot_holds_the_rows_of_its_moment_and_copies_only_those_overwritten(added, monkeypatch):
    monkeypatch.setattr("marl.algorithms.replay_snapshot.PIECE_BYTES", 100)
    group, replay = group_of(spaces.Discrete(2)), Replay(50, 1)
    replay.add(random_stream(group, 30))
    replay.add(random_stream(group, 35, seed=1))
    expected, snapshot = replay.contents(), replay.snapshot()
    pieces = {name: [column.read()] for name, column in snapshot.items()}
    for seed in range(added):
        replay.add(random_stream(group, 1, seed=seed))
    assert sum(map(len, snapshot["obs"]._saved)) == max(min(added, 50) - 2, 0)
    for name, column in snapshot.items():
        while (piece := column.read()) is not None:
            pieces[name].append(piece)
    np.testing.assert_equal({name: np.concatenate(each) for name, each in pieces.items()}, expected)


def test_stacked_frames_are_stored_once_and_come_back_whole():
    settings = {"frame_stack": 4, "num_envs_per_env_runner": 2, "env_config": {"leaves": True}}
    with trainer_for("qmix", "cameras:Spots", **settings) as trainer:
        (group,), runner = trainer.team.groups, trainer.runners.runners[0]
        streams = [runner.sample(num_timesteps=14)[0].streams[group.name] for _ in range(12)]
    shared, whole, restored, frame = (
        Replay(150, 9, group=group),
        Replay(150, 9),
        Replay(150, 9, group=group),
        768,
    )
    for stream in streams:
        shared.add(stream)
        whole.add(stream)
    stored = {name: np.concatenate([*pieces_of(each)]) for name, each in shared.snapshot().items()}
    np.testing.assert_equal(stored, shared.contents())
    assert "pixels" not in stored and stored["pixels.pieces"].nbytes <= 150 * 2 * frame
    restored.add(stored)
    np.testing.assert_equal(*(each.sample(40, 4, np.random.default_rng(0)) for each in (shared, whole)))
    np.testing.assert_equal(with_whole_columns(restored.contents()), whole.contents())
    (uncut := Replay(150, 9)).add(stored)
    np.testing.assert_equal(uncut.contents(), whole.contents())
    small, plain = Replay(10**6, 0.2, group=group), Replay(10**6, 0.2)
    for stream in streams:
        small.add(stream)
        plain.add(stream)
    assert len(small) > 2.5 * len(plain)


def pieces_of(column):
    while (piece := column.read()) is not None:
        yield piece

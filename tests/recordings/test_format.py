import json
import tracemalloc
from pathlib import Path

import cameras
import experts
import numpy as np
import pyarrow as pa
import pytest
import small_games
from gymnasium import spaces
from harness import ROOT, trainer_for

import marl
from marl.envs.games import CueMatching, TwoStep
from marl.errors import ConfigError, EnvError
from marl.recordings import tap
from marl.recordings.folder import Recording

ONE = {"a": spaces.Box(0, 9, (1,))}, {"a": spaces.Discrete(2)}


def episodes(folder="demos"):
    return list(Recording(folder).episodes())


def only_file(folder="demos"):
    (file,) = Path(folder).glob("*.arrows")
    return file


def test_pyarrow_alone_reads_the_spaces_masks_absences_and_both_endings():
    acted = spaces.Dict(turn=spaces.Box(10, 20, (1,)), gear=spaces.Discrete(3, start=5))
    seen = dict.fromkeys("ab", spaces.Box(0, 9, (1,)))
    move = {"turn": [12.5], "gear": 6}
    with marl.RecordingWriter("demos", seen, dict.fromkeys("ab", acted), spaces.Box(0, 9, (1,))) as writer:
        writer.reset({"a": [1], "b": [2]}, {"a": {"action_mask": [0, 1, 1]}}, state=[7])
        writer.step({"a": move, "b": move}, {"a": [3], "b": [4]}, {"b": -1}, {"b": True}, False, state=[8])
        writer.step({"a": move}, {"a": [5]}, 2.0, False, True, state=[9])
        writer.reset({"a": [1]}, state=[7])
        writer.step({"a": move}, {}, 0, True, False)
    header = json.loads(Path("demos/recording.json").read_text())
    assert header["format"] == 1 and header["team"]["agents"][1]["actions"]["low"] == [5, 10]
    first, second = (batch.to_pydict() for batch in pa.ipc.open_stream(only_file()))
    assert first["obs"] == [[1, 2], [3, 0], [5, 0]] and first["state"] == [[7], [8], [9]]
    assert first["present"] == [[True, True], [True, False], [True, False]]
    assert first["action"] == [[6, 12.5, 6, 12.5], [6, 12.5, 0, 0], [0, 0, 0, 0]]
    assert first["reward"] == [[0, -1], [2, 0], [0, 0]] and first["one_reward"] == [False, True, False]
    assert first["action_mask"][0][:3] == [False, True, True]
    assert (first["truncated"], first["terminated"]) == ([False, True, False], [False] * 3)
    assert (second["truncated"], second["terminated"]) == ([False] * 2, [True, False])


def test_a_recording_of_format_1_still_opens():
    stored = episodes(ROOT / "tests/stored/recording-1")
    new = episodes(experts.write("demos", cameras.Spots(leaves=True), experts.spot, range(2)))
    np.testing.assert_equal(stored, new)
    assert sum(each["reward"].sum() for each in stored) == 14


def test_a_file_that_is_cut_anywhere_opens_up_to_its_last_whole_episode(caplog):
    whole = episodes(experts.write("demos", CueMatching(), experts.cue, range(3)))
    content, counts = only_file().read_bytes(), []
    for size in [*range(0, len(content), 37), len(content) - 1]:
        only_file().write_bytes(content[:size])
        np.testing.assert_equal(found := episodes(), whole[: len(found)])
        counts.append(len(found))
    assert counts == sorted(counts) and {*counts} == {0, 1, 2} and "was cut short" in caplog.text


def test_damage_and_newer_formats_are_refused_by_name():
    experts.write("demos", CueMatching(), experts.cue, range(9))
    content = only_file().read_bytes()
    second = content.index(b"\xff\xff\xff\xff", len(content) // 2)
    only_file().write_bytes(content[: second + 8] + b"\x07" * 64 + content[second + 72 :])
    with pytest.raises(ConfigError, match=r"runner000-00000\.arrows is missing or damaged, in episode"):
        episodes()
    header = Path("demos/recording.json")
    header.write_text(header.read_text().replace('"format": 1', '"format": 2'))
    with pytest.raises(ConfigError, match="format 2, from a newer marl"):
        episodes()


def test_a_recording_is_added_to_and_never_overwritten():
    for _ in range(2):
        experts.write("demos", CueMatching(), seeds=range(2))
    with pytest.raises(ConfigError, match=r"demos records another team.*agent_2"):
        experts.write("demos", TwoStep())
    with pytest.raises(ConfigError, match="neither empty nor a recording"):
        experts.write(".", TwoStep())
    assert len(episodes()) == 4


@pytest.mark.parametrize(
    ("step", "problem"),
    [
        (({"a": 2}, {"a": [0]}, 0), "The action 2 of 'a' does not fit"),
        (({}, {"a": [0]}, 0), "'a' had an observation, so it needs an action"),
        (({"a": 0}, {"a": [0, 1]}, 0), "observation of 'a' does not fit"),
        (({"a": 0}, {"a": [0]}, np.nan), "reward is not finite"),
    ],
)
def test_a_bad_step_is_refused_and_loses_nothing(step, problem):
    with marl.RecordingWriter("demos", *ONE) as writer:
        writer.reset({"a": [1]})
        with pytest.raises((ConfigError, EnvError), match=problem):
            writer.step(*step, False, False)
        writer.step({"a": 1}, {"a": [2]}, 1, False, False)
    (unfinished,) = episodes()
    assert unfinished["obs"].ravel().tolist() == [1, 2] and unfinished["action"][0] == 1
    assert not (unfinished["terminated"].any() or unfinished["truncated"].any())


def test_a_long_episode_is_stored_in_pieces(monkeypatch):
    monkeypatch.setattr(tap, "LONGEST_PIECE", 4)
    found = episodes(experts.write("demos", CueMatching(), seeds=[0]))
    assert [each["step"].tolist() for each in found] == [[0, 1, 2, 3, 4], [4, 5, 6, 7, 8], [8, 9, 10]]


def test_ten_times_the_recording_takes_no_more_memory(monkeypatch):
    monkeypatch.setattr("marl.training.recordings.CHUNK_BYTES", 100_000)
    experts.write("small", cameras.Spots(), seeds=range(40))
    peaks = []
    for copies in (1, 1, 10):  # the first pays for imports
        with trainer_for("bc", None, input=["small"] * copies) as trainer:
            tracemalloc.start()
            trainer._input.prepare()
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
            assert len(trainer.learners.local.recorded["default_policy"]) == 240 * copies
    assert peaks[2] < 1.2 * peaks[1]


@pytest.mark.parametrize("game", ["Masked", "Survival", "Turns"])
def test_the_writer_stores_what_a_runner_does(game):
    with trainer_for("ppo", f"small_games:{game}") as trainer:
        ((_, messages),) = trainer.runners.each(lambda runner: runner.record(range(4), "experts:cue"))
    experts.write("demos", getattr(small_games, game)(), experts.cue, range(4))
    assert len(messages) == 4 and only_file().read_bytes().endswith(b"".join(messages))


def test_the_writer_takes_a_global_state_from_the_observations():
    seen = spaces.Dict({"obs": spaces.Box(0, 9, (1,)), "state": spaces.Box(0, 9, (2,))})
    both = dict.fromkeys("ab", seen), dict.fromkeys("ab", spaces.Discrete(2))
    with pytest.raises(ConfigError, match="observed_state: global"):
        marl.RecordingWriter("demos", *both)
    with marl.RecordingWriter("demos", *both, observed_state="global") as writer:
        writer.reset(observations := {id: {"obs": [1], "state": [2, 3]} for id in "ab"})
        del observations["b"]  # as by an env that fills one dict, when that agent dies
        writer.step({"a": 0, "b": 1}, observations, 1, {"a": False, "b": True}, False)
    (episode,) = episodes()
    assert episode["obs"].shape == (2, 2, 1) and episode["state"].tolist() == [[2, 3]] * 2
    assert episode["action"][0].ravel().tolist() == [0, 1]


def test_the_writer_names_an_argument_of_the_wrong_kind():
    with pytest.raises(TypeError, match="dict from agent to space, not a Box"):
        marl.RecordingWriter("demos", ONE[0]["a"], ONE[1]["a"])
    with marl.RecordingWriter("demos", *ONE) as writer, pytest.raises(TypeError, match="not a tuple"):
        writer.reset(({"a": [1]}, {}))

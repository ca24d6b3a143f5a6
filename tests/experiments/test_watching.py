"""Progress lines, videos during a run, and commands on a run that is still training."""

import io
import shutil
import struct
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from harness import MARL, environment, lines, marl_says, until
from PIL import Image
from watched import Drawn, scored

import marl
from marl import activity
from marl.cli import main
from marl.envs import video
from marl.experiments import scoring, videos
from marl.runs.folder import RunFolder

SHORT = ["cue-matching", "algorithm=ppo", "train_batch_size_per_learner=80", "num_epochs=1"]
SHORT += ["min_sample_timesteps_per_iteration=0", "final_evaluation_episodes=0", "stop.env_steps=400"]
FILMED = [*SHORT, "env=watched:Drawn", "video_every_env_steps=160"]


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(activity, "FIRST_S", 0.01)
    monkeypatch.setattr(activity, "EVERY_S", 0.01)


def test_a_slow_first_iteration_and_a_slow_evaluation_say_what_they_do(impatient, capsys, monkeypatch):
    slow = ["env=paced:Paced", "env_config.seconds=[0.003]", "stop.env_steps=80"]
    marl.train(*SHORT, *slow, out="run")
    assert "Running the first iteration (" in capsys.readouterr().out
    monkeypatch.setattr(sys, "argv", ["marl", "eval", "run", "--episodes", "2"])
    for name in ("signal.signal", "faulthandler.enable", "marl.cli.end_despite_threads"):
        monkeypatch.setattr(name, lambda *_: None)
    with pytest.raises(SystemExit):
        main()
    result, progress = capsys.readouterr()
    assert "Playing 2 episodes with random (" in progress and result.startswith("Means over 2")


def test_an_activity_that_has_come_further_keeps_its_clock(impatient, capsys):
    with activity.announcing("stdout"):
        activity.begin("Reading")
        time.sleep(0.6)
        activity.reword("Read half")
        time.sleep(0.1)
    said = capsys.readouterr().out
    assert "Read half (" in said and "Read half (0 s)" not in said


def test_no_line_breaks_into_a_debugger_or_follows_the_command(impatient, capsys):
    with activity.announcing("stdout"):
        exec(
            "time.sleep(0.05); capsys.readouterr(); time.sleep(0.1)",
            {"__name__": "bdb", "time": time, **locals()},
        )
        assert not capsys.readouterr().out
        until(lambda: "Starting (" in capsys.readouterr().out)
    time.sleep(0.05)
    capsys.readouterr()
    time.sleep(0.1)
    assert not capsys.readouterr().out


def test_a_gif_is_shrunk_to_its_limit_and_keeps_every_frame(monkeypatch, caplog):
    monkeypatch.setattr(videos, "GIF_BYTES", 100_000)
    noise = np.random.default_rng(0).integers(256, size=(40, 90, 120, 3), dtype=np.uint8)
    videos.write(Path("film.gif"), list(map(video.packed, noise)))
    film = Image.open("film.gif")
    assert 30_000 < Path("film.gif").stat().st_size <= 100_000 and film.n_frames == 40
    assert film.width / film.height == pytest.approx(4 / 3, 0.05) and "shrunk" in caplog.text


def films_on_the_board():
    from tensorboardX.proto.event_pb2 import Event

    (file,) = Path("run").glob("events.out.tfevents*")
    records, films = io.BytesIO(file.read_bytes()), {}
    while header := records.read(12):
        event = Event.FromString(records.read(struct.unpack("Q", header[:8])[0] + 4)[:-4])
        for value in (each for each in event.summary.value if each.tag == "video"):
            films[event.step] = Image.open(io.BytesIO(value.image.encoded_image_string)).n_frames
    return films


def filmed_steps():
    return sorted(int(each.stem[5:]) for each in Path("run/videos").iterdir())


def test_a_run_films_itself_without_changing_what_it_learns(monkeypatch):
    monkeypatch.setattr(video, "LONGEST", 6)
    filmed, plain = marl.train(*FILMED, out="run"), marl.train(*SHORT, out="plain")
    assert [row["learners"] for row in filmed.metrics] == [row["learners"] for row in plain.metrics]
    assert filmed_steps() == [0, 160, 320, 400] and films_on_the_board() == dict.fromkeys(filmed_steps(), 6)
    marl_says("report", "run")
    assert Path("report.html").read_text().count("<video ") == 4


def test_an_env_that_cannot_draw_is_refused_at_once_and_one_that_stops_drawing_trains_on(monkeypatch):
    said = marl_says("train", *SHORT, FILMED[-1], "--out", "run", status=2)
    assert "draws nothing" in said and "video_every_env_steps" in said and not Path("run").exists()
    monkeypatch.setattr(Drawn, "drawn", 0)
    run = marl.train(*FILMED, "env_config.fails_after=12", out="run")
    assert run.metrics[-1]["env_steps"] == 400 and filmed_steps() == [0]
    assert [each["kind"] for each in lines("run/events.jsonl")] == ["video_failed"] * 3


def test_the_first_iterations_checkpoint_goes_once_there_is_another():
    marl.train(*SHORT, out="run")
    assert [each.name for each in Path("run/checkpoints").iterdir()] == ["step_000000000400"]


def test_eval_of_a_run_in_its_first_iteration_says_to_wait(monkeypatch):
    RunFolder.create({}, Path("run")).close()
    monkeypatch.setattr(scoring, "is_running", lambda path: path == Path("run"))
    assert "after its first iteration" in marl_says("eval", "run", status=2)


@pytest.mark.slow
def test_eval_and_report_work_on_a_live_run_even_if_it_deletes_the_checkpoint(monkeypatch):
    def plan_and_delete(experiment, plan=scoring.plan_experiment):
        shutil.rmtree("run/checkpoints/step_000000000080")
        return plan(experiment)

    words = [*MARL, "train", *SHORT[:-1], "stop={env_steps: 1e9, seconds: 200}", "--out", "run"]
    words += ["env=paced:Paced", "env_config.seconds=[0.01]"]
    with subprocess.Popen(words, env=environment(), stdout=subprocess.DEVNULL) as trainer:
        try:
            until(Path("run/best").exists)
            assert "covering 1 run" in marl_says("report", "run")
            monkeypatch.setattr(scoring, "plan_experiment", plan_and_delete)
            scores = scored("run", "--episodes", 2)
            assert trainer.poll() is None
        finally:
            trainer.terminate()
    assert scores["checkpoint"].endswith("run/checkpoints/step_000000000080") and scores["episode_return"] > 0


def test_check_finds_the_picture_of_an_env_that_must_be_told_to_draw(monkeypatch):
    monkeypatch.setattr("marl.envs.checker.STEPS", 20)
    assert "Saved the first frame" in marl_says("check", "cue-matching", "env=watched:Drawn", "--local")
    assert Image.open("runs/cue-matching-check.png").size == (16, 16)


def test_check_gives_one_advice_on_stepping(monkeypatch):
    class Probe:
        conflict, advice = "", lambda _: "`env_stepping: processes`, since a step computes."

    monkeypatch.setattr("marl.envs.checker.STEPS", 20)
    monkeypatch.setattr("marl.experiments.checking._probe", lambda _: Probe())
    said = marl_says("check", "cue-matching", "env=paced:Paced", "env_config.seconds=[0.005]")
    assert "env_stepping: processes" in said and "env_stepping: threads" not in said


def test_check_shows_the_digits_by_which_a_value_is_outside_its_space():
    from gymnasium import spaces

    from marl.envs.checker import _space_errors

    (error,) = _space_errors(spaces.Box(0, 1, (1,)), np.float32([1.0000001]))
    assert error == " holds 1.0000001, outside its space's bounds, 0 to 1"

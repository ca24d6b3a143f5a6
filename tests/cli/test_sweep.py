import json
import os
import pty
import signal
import subprocess
import uuid
from contextlib import suppress
from pathlib import Path

import pytest
from harness import MARL, command, environment, lines, marl_says, processes_marked, survivors, until

import marl
from marl.config.experiment import load_experiment
from marl.experiments.sweeps import search
from marl.experiments.sweeps.folder import SweepFolder
from marl.experiments.sweeps.trial import SweepTrial

BASE = "algorithm: ppo\nenv: cue-matching\nnum_envs_per_env_runner: 8\nstop: {env_steps: 6000}\n"


def trials(folder="out"):
    return json.loads(Path(folder, "sweep.json").read_text())["trials"]


@pytest.mark.slow
def test_a_sweep_packs_its_trials_outlives_a_failure_and_goes_on_after_an_interrupt():
    Path("mine.py").write_text(
        "import os, time\n"
        "from marl.envs.games import CueMatching\n"
        "class Game(CueMatching):\n"
        "    def __init__(self, agents):\n"
        "        assert agents, 'no agents'\n"
        "        super().__init__(agents)\n"
        "    def step(self, actions):\n"
        "        time.sleep(0.004 * os.path.exists('slow'))\n"
        "        return super().step(actions)\n"
    )
    shares = "simulated_gpus: 1\nnum_gpus_per_env_runner: 0.5\nnum_cpus_per_env_runner: 0.5\n"
    Path("mine.yaml").write_text(
        BASE.replace("cue-matching", "mine:Game") + shares + "loggers: {tensorboard: true}"
    )
    Path("slow").touch()
    mark, words = (
        str(uuid.uuid4()),
        [
            "sweep",
            "mine.yaml",
            "stop.env_steps=14000",
            "lr=0.003",
            "--grid",
            "env_config.agents=2,3,0",
            "--out",
            "out",
        ],
    )
    with subprocess.Popen(
        [*MARL, *words],
        env=environment(MARK=mark),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as first:
        until(lambda: sum(bool(each.stat().st_size) for each in Path().glob("out/00*/metrics.jsonl")) == 2)
        assert [each["status"] for each in trials()][:2] == [
            "running"
        ] * 2  # the card has no room for a third
        assert not Path("out", trials()[2]["name"]).exists()
        first.send_signal(signal.SIGTERM)
        shown = first.communicate(timeout=120)[0]
    assert first.returncode == 130 and "To continue: marl resume" in shown and "WARNING" not in shown, shown
    Path("slow").unlink()
    done = command("resume", "out", status=1, MARK=mark)
    assert "1 of 3 trials" in done.stderr and "no agents" in done.stderr and "Traceback" not in done.stderr
    assert [each["status"] for each in trials()] == [
        "done",
        "done",
        "failed",
    ] and "env_config.agents=3" in done.stdout
    for trial in trials()[:2]:
        run = Path("out", trial["name"])
        steps = [row["env_steps"] for row in lines(run / "metrics.jsonl")]
        assert steps == list(range(1024, 15000, 1024)) and trial["score"] > 8  # random play earns 2.5
        assert "Resumed at" in lines(run / "events.jsonl")[-1]["message"] and marl.load_policy(run)
        assert json.loads((run / "placement.json").read_text())["processes"][0]["gpu_share"] == 0.5
        assert list(run.glob("events.out.tfevents*"))
    assert not survivors(processes_marked(mark))
    assert "covering 3 runs" in marl_says("report", "out")


@pytest.mark.slow
def test_a_search_with_early_stopping_and_remote_runners():
    sweep = "sweep: {search: {lr: [0.003, 0, 1.0e-9]}, samples: 9, seeds: 2, "
    sweep += "early_stopping: true, grace_env_steps: 4000}"
    Path("mine.yaml").write_text(BASE + sweep)
    command("sweep", "mine.yaml", "num_env_runners=1", "stop.env_steps=10000", "--out", "out")
    assert len(trials()) == 6 and "stopped early" in [
        each["status"] for each in trials() if each["changes"]["lr"] < 1e-3
    ]
    assert max(trials(), key=lambda each: each["score"])["status"] == "done"
    assert all(marl.load_policy(Path("out", each["name"])) for each in trials())


def test_a_search_closes_in_on_what_scores_best():
    Path("mine.yaml").write_text(
        BASE + "sweep: {mode: min, search: {gamma: {low: 0.0, high: 1.0}, "
        "model_config.fcnet_hiddens: [[8], [8, 8]]}}"
    )
    folder = SweepFolder(Path("out"), load_experiment("mine.yaml"))
    for number in range(40):
        folder.add(search.next_point(folder, number))
        folder.trials[-1].status, folder.trials[-1].score = (
            "done",
            abs(folder.trials[-1].changes["gamma"] - 0.8),
        )
    assert sum(each.score for each in folder.trials[-10:]) < 1.5  # chance gives 3.4
    assert folder.experiment_of(folder.trials[-1].changes).settings.network.fcnet_hiddens in ([8], [8, 8])


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--grid", "lrr=1,2"], "Did you mean 'lr'"),
        (["--grid", "gamma=0.9,2"], "The trial with gamma=2, seed=0: gamma cannot be 2"),
        (["--grid", "num_env_runners=1,5000"], "Cannot place"),
        (["--grid", "lr=1", "--grid", "lr=2"], "give each key once"),
        (["--grid", "lr=0,001,0,003"], "0,001 has a comma"),
        (["lr=1", "--grid", "lr=2,3"], "lr is both set and swept"),
        (["stop.env_steps=null"], "need a `stop`"),
        (["lr=1", "lr=2"], "'lr' is given twice"),
        (["sweep.loggers.wandb=true"], "Put `loggers` at the top level"),
        (["sweep.search.gamma={low: 0.5, high: 1.5}"], "gamma cannot be 1.5"),
    ],
)
def test_a_bad_sweep_is_refused_before_anything_starts(words, cause):
    Path("mine.yaml").write_text(BASE)
    assert (
        cause in marl_says("sweep", "mine.yaml", *words, "--out", "out", status=2)
        and not Path("out").exists()
    )


def test_a_sweep_takes_more_seeds_but_no_other_experiment():
    Path("mine.yaml").write_text(
        BASE + "env_config: {names: {1: a}}\nsweep: {grid: {algorithm: [qmix, mappo]}}"
    )
    (folder := SweepFolder(Path("out"), load_experiment("mine.yaml"))).trials[0].status = "done"
    folder.claim()
    more = SweepFolder(Path("out"), load_experiment("mine.yaml", ["sweep.seeds=2"]))
    assert [each.status for each in more.trials] == ["done", *["waiting"] * 3]
    assert (
        more.experiment_of(more.trials[2].changes).settings
        == load_experiment("mine.yaml", ["algorithm=qmix", "seed=1"]).settings
    )
    assert SweepFolder.open(Path("out")).experiment.settings.env_config == {"names": {1: "a"}}
    assert "another sweep.metric" in marl_says(
        "sweep", "mine.yaml", "sweep.metric=x", "--out", "out", status=2
    )
    assert "holds a sweep with another lr" in marl_says(
        "sweep", "mine.yaml", "lr=0.5", "--out", "out", status=2
    )


def test_a_misspelt_grid_key_has_its_line():
    Path("mine.yaml").write_text(BASE + "sweep:\n  grid:\n    gama: [1]")
    assert "mine.yaml, line 7: The trial with gama=1" in marl_says("sweep", "mine.yaml", status=2)


def test_a_trials_last_row_is_out_of_the_race_and_its_score_outlives_it():
    Path("mine.yaml").write_text(BASE)
    folder = SweepFolder(Path("out"), load_experiment("mine.yaml", ["stop.env_steps=2000"]))

    def launch(steps):
        trial = SweepTrial.__new__(SweepTrial)
        trial.setup({"trial": "one"}, folder.path, folder.experiment_of, os.getcwd(), "episode_return")
        return [trial.step() for _ in range(steps)]

    first, last, end = launch(3)
    assert "race_score" in first and "race_score" not in last and end["outcome"] == "done"
    assert launch(1)[0]["score"] == end["score"] == last["episode_return"]


def test_a_terminal_gets_a_live_table():
    Path("mine.yaml").write_text(BASE)
    ours, theirs = pty.openpty()
    with subprocess.Popen(
        [*MARL, "train", "mine.yaml"], env=environment(TERM="xterm"), stdout=theirs, stderr=theirs
    ) as process:
        os.close(theirs)
        shown = b""
        with suppress(OSError), open(ours, "rb", buffering=0) as terminal:
            while part := terminal.read(4096):
                shown += part
    assert (
        process.returncode == 0 and shown.count(b"steps/s") > 2 and b"\x1b[2K" in shown
    )  # it redraws in place
    assert b"6,144" in shown and shown.rindex(b"\x1b[?25h") < shown.index(
        b"Done."
    )  # and gives the cursor back

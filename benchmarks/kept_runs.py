"""Runs that are kept between calls: finds the one with the wanted settings, and finishes it.

Beside a run's folder are its `.log`, its `.cost.json`, and perhaps the `.random.json` of random play.
"""

import hashlib
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import psutil
from filelock import FileLock, Timeout

import marl
from marl.config.experiment import Experiment, load_experiment
from marl.errors import ConfigError, MarlError
from marl.files import read_lines, replace_file, replacing
from marl.reports.reading import INCIDENTAL
from marl.runs.changes import Changes, changes_between, describe
from marl.runs.folder import is_running, read_config
from marl.schema.secret_store import revealed

MARL = [sys.executable, "-m", "marl"]
SAMPLING_S = 1.0
stopping = threading.Event()  # once it is set, runs save a checkpoint and end, and no others start


@contextmanager
def stop_on_signals() -> Iterator[None]:
    """In this block, Ctrl-C and the like set `stopping`, unless they are ignored, as under `nohup`."""
    with ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:
                stack.callback(signal.signal, number, signal.signal(number, lambda *_: stopping.set()))
        yield


@dataclass
class KeptRun:
    """One seed of an experiment. `folder` has the runs of all its seeds, also those of other settings."""

    source: str
    overrides: list[str]
    seed: int
    folder: Path

    def __post_init__(self) -> None:
        self.overrides = [*self.overrides, f"seed={self.seed}"]
        self.experiment: Experiment = load_experiment(self.source, self.overrides)
        self.path, self.differences = self._find()

    @property
    def is_finished(self) -> bool:
        """Whether it has had its final evaluation."""
        return (self.path / "evaluation.json").exists()

    @property
    def scores(self) -> dict[str, Any]:
        """Its final evaluation."""
        return json.loads((self.path / "evaluation.json").read_text())

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The rows of its metrics."""
        return list(read_lines(self.path / "metrics.jsonl"))

    @property
    def minutes(self) -> float:
        """How long it has trained, with any pre-training."""
        stages = [*self.path.glob("pretrain/metrics.jsonl"), self.path / "metrics.jsonl"]
        return sum(list(read_lines(each))[-1]["seconds"] for each in stages) / 60

    @property
    def steps_per_second(self) -> float:
        """Its env steps a second, without the first iteration, which includes warming up."""
        first, *_, last = self.metrics
        return (last["env_steps"] - first["env_steps"]) / (last["seconds"] - first["seconds"])

    @property
    def sittings(self) -> list[dict[str, Any]]:
        """For its start and each resumption: `cpu_s`, `commit`, and whether it was `watched` to its end."""
        return self._read(".cost.json") or []

    @property
    def random_play(self) -> dict[str, Any] | None:
        """Random play's score on this run's final episodes, if it has been measured."""
        return self._read(".random.json")["baselines"]["random"] if self._read(".random.json") else None

    def finish(self, with_random: bool, say: Callable[[str], object]) -> None:
        """Trains or resumes the run, unless it is finished. Raises MarlError if that fails."""
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            with FileLock(self.folder / f"seed-{self.seed}.lock", timeout=0):
                self.path, self.differences = self._find()  # another call may have got here first
                if not self.is_finished:
                    self._train(say)
                if with_random and not self.random_play and not stopping.is_set():
                    self._play_at_random()
        except Timeout:
            raise MarlError("Another process is running it.") from None

    def _find(self) -> tuple[Path, str]:
        """The run with these settings or else a free name, and then how the latest other run differs."""
        names = (f"seed-{self.seed}{f'_{count}' if count > 1 else ''}" for count in itertools.count(1))
        kept = [*self.folder.glob(f"seed-{self.seed}/"), *self.folder.glob(f"seed-{self.seed}_*/")]
        differences = ""
        for path in sorted(kept, key=os.path.getmtime):
            with suppress(ConfigError):  # it was killed before it had a config.yaml
                if not (changes := self._changes_since(path)):
                    return path, ""
                differences = f"{path} has other settings. {describe(changes)}"
        return next(self.folder / name for name in names if self.folder / name not in kept), differences

    def _changes_since(self, path: Path) -> Changes:
        sides = revealed(read_config(path).values, needed=False), self.experiment.to_json()
        ignored = set(INCIDENTAL) - {"seed"}
        # Through JSON, in which a tuple and a list are the same.
        old, new = (
            json.loads(json.dumps({key: each[key] for key in each if key not in ignored})) for each in sides
        )
        return changes_between(old, new)

    def _train(self, say: Callable[[str], object]) -> None:
        if is_running(self.path):
            raise MarlError("Another process is running it.")
        if self.path.exists():
            words = ["resume", str(self.path)]
            say("resuming")
        else:
            words = ["train", self.source, *self.overrides, "--out", str(self.path)]
            say(f"training. {self.differences}" if self.differences else "training")
            for suffix in (".log", ".cost.json", ".random.json"):  # left by a run that was deleted
                self.path.with_suffix(suffix).unlink(missing_ok=True)
        earlier, commit = self.sittings, _commit()

        def record(cpu_s: float, has_ended: bool) -> None:
            sitting = {"cpu_s": cpu_s, "commit": commit, "watched": has_ended}
            replace_file(self.path.with_suffix(".cost.json"), json.dumps([*earlier, sitting]))

        self._call(words, record=record)

    def _play_at_random(self) -> None:
        episodes = str(self.experiment.run.final_evaluation_episodes)
        with replacing(self.path.with_suffix(".random.json")) as file, file.open("w") as output:
            self._call(["eval", str(self.path), "--json", "--episodes", episodes], output)

    def _call(
        self,
        words: list[str],
        output: IO[str] | None = None,
        record: Callable[[float, bool], None] = lambda cpu_s, has_ended: None,
    ) -> None:
        with (file := self.path.with_suffix(".log")).open("a") as log:
            # In a session of its own, or a Ctrl-C would reach it twice, and cut its checkpoint short.
            process = psutil.Popen(
                [*MARL, *words],
                stdin=subprocess.DEVNULL,
                stdout=output or log,
                stderr=log,
                start_new_session=True,
            )
        if status := _watch(process, record):
            raise MarlError(f"`marl {words[0]}` ended with status {status}. See {file}")

    def _read(self, suffix: str) -> Any:
        with suppress(FileNotFoundError):
            return json.loads(self.path.with_suffix(suffix).read_text())
        return None


def trained(source: str | Path, overrides: list[str], seed: int, folder: Path) -> KeptRun:
    """A finished run, which needs `final_evaluation_episodes`. A failure or a signal ends the program."""
    run = KeptRun(str(source), overrides, seed, folder)
    try:
        with stop_on_signals():
            run.finish(False, lambda text: print(f"{folder.name}, seed {seed}: {text}", file=sys.stderr))
    except MarlError as error:
        if not stopping.is_set():
            sys.exit(str(error))
    if stopping.is_set():
        sys.exit(130)
    return run


def recorded(source: str | Path, overrides: list[str], script: str, episodes: int, folder: Path) -> Path:
    """A recording in `folder`. Its name stands for its settings, and it gets that only once it is whole."""
    options = [f"--script={script}", f"--episodes={episodes}"]
    settings = json.dumps([load_experiment(str(source), overrides).to_json(), options], sort_keys=True)
    if not (path := folder / hashlib.sha256(settings.encode()).hexdigest()[:12]).exists():
        shutil.rmtree(unfinished := path.with_suffix(".part"), ignore_errors=True)
        command = [*MARL, "record", str(source), *overrides, *options, "--out", str(unfinished)]
        subprocess.run(command, check=True, stdout=sys.stderr)
        unfinished.rename(path)
    return path


def _watch(process: psutil.Popen, record: Callable[[float, bool], None]) -> int:
    """Waits for a process, and returns its exit status. Meanwhile it records its family's CPU time."""
    seconds, is_told, due = dict[psutil.Process, float](), False, 0.0
    while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
        if stopping.is_set() and not is_told:
            os.kill(process.pid, signal.SIGTERM)
            is_told = True
        if time.monotonic() > due:
            with suppress(psutil.Error):
                for member in [process, *process.children(recursive=True)]:
                    with suppress(psutil.Error):
                        seconds[member] = sum(member.cpu_times()[:2])
            record(sum(seconds.values()), False)
            due = time.monotonic() + SAMPLING_S
        time.sleep(0.1)
    _, status, usage = ended
    process.poll()  # or `subprocess` warns that it is still running
    # The kernel's count lacks processes that no one waited for, such as Ray's. Samples miss brief ones.
    record(max(usage.ru_utime + usage.ru_stime, sum(seconds.values())), True)
    return os.waitstatus_to_exitcode(status)


def _commit() -> str:
    """The commit of the marl in use, since equal settings do not show that the code is the same."""
    command = ["git", "-C", Path(marl.__file__).parent, "describe", "--always", "--dirty", "--exclude=*"]
    with suppress(OSError):
        return subprocess.run(command, capture_output=True, text=True).stdout.strip()
    return ""

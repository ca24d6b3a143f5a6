"""A run, from launch to its last checkpoint."""

import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Literal

import marl.algorithms
from marl.config.experiment import Experiment
from marl.config.own_code import add_to_path, find_algorithm
from marl.devices.report import Placement
from marl.envs.registry import find_callable
from marl.errors import ConfigError, MarlError
from marl.experiments import bottleneck
from marl.experiments.pushing import serve_pushes
from marl.experiments.resuming import Resumption
from marl.processes.events import text_of
from marl.processes.signals import uninterrupted
from marl.runs.checkpoint import Checkpoint, keep_acting
from marl.runs.folder import RunFolder
from marl.runs.recorder import Recorder
from marl.runs.results import MetricsRow, Scores
from marl.runs.trackers import Trackers

if TYPE_CHECKING:
    from marl.rllib.algorithm import TeamAlgorithm
    from marl.rllib.config import TeamConfig

Rows = Generator[MetricsRow | None, None, None]  # those of metrics.jsonl; None for a first stage's


class Display:
    """What a run tells as it goes. This base shows none of it."""

    def started(self, placement: Placement, team: str) -> None:
        """A stage's processes are up."""

    def progressed(self, row: MetricsRow) -> None:
        """An iteration has ended."""

    def scored(self, scores: Scores) -> None:
        """The final evaluation has ended."""

    def say(self, text: str) -> None:
        """Shows a message."""


def train(
    experiment: Experiment, folder: RunFolder, display: Display, resumption: Resumption | None = None
) -> None:
    """Runs an experiment to its end. An interrupt or a failure still leaves a checkpoint."""
    with closing(iterations(experiment, folder, display, resumption)) as rows:
        for _ in rows:
            pass


def iterations(
    experiment: Experiment, folder: RunFolder, display: Display, resumption: Resumption | None
) -> Rows:
    """The run, an iteration at a time. Closing it early leaves a checkpoint too."""
    start = None
    if not (resumption and resumption.saved):
        if stage := experiment.pretraining:
            with closing(_pretrain(stage, folder, display, resumption)) as rows:
                yield from (None for _ in rows)
            start = Checkpoint(folder.path / "pretrain", "training")
        else:
            start = _chosen_start(experiment)
    yield from _train(experiment, folder, display, resumption, start, "own")


@contextmanager
def noting_failure(folder: RunFolder, resumed: bool) -> Iterator[None]:
    """Notes in the folder how a run was cut short. One that was refused leaves none."""
    try:
        yield
    except KeyboardInterrupt:
        folder.log_event("interrupted", "The run was interrupted.")
        raise
    except Exception as error:
        if isinstance(error, ConfigError) and resumed:
            raise
        if isinstance(error, ConfigError) and not folder.has_results:
            folder.discard()
        else:
            folder.log_event("failed", text_of(error))
            error.add_note(f"The traceback is in {folder.log_error(error)}.")
        raise


def _chosen_start(experiment: Experiment) -> Checkpoint | None:
    return Checkpoint(experiment.run.start_from, "training") if experiment.run.start_from else None


def _pretrain(stage: Experiment, parent: RunFolder, display: Display, whole: Resumption | None) -> Rows:
    """The first stage: an ordinary run, in a folder inside the parent's."""
    with closing(parent.pretraining(stage.to_json())) as folder:
        saved = Checkpoint(folder.path, "training") if folder.checkpoints else None
        resumption = Resumption(stage, stage, saved) if saved else None
        if not saved:  # it died before its first checkpoint, or that was deleted
            folder.metrics.rewind(0)
            folder.write_config(stage.to_json())
        if not (resumption and resumption.is_over(folder)):
            display.say(f"Pre-training, into {folder.path}")
            start = None if resumption else _chosen_start(stage)
            record = partial(whole.record, parent, "Resumed in its first stage.") if whole else None
            yield from _train(stage, folder, display, resumption, start, "none", record)
    display.say("Pre-training is done. Training goes on from its weights.")


def _train(
    experiment: Experiment,
    folder: RunFolder,
    display: Display,
    resumption: Resumption | None,
    start: Checkpoint | None,
    baselines: Literal["none", "own"],
    on_accepted: Callable[[], object] | None = None,
) -> Rows:
    from marl.sampling import evaluation  # loads torch, so only once the experiment has been accepted

    config = algorithm_config(experiment)
    config._log_dir = str(folder.path)
    with closing(folder.metrics), running(config) as algorithm:
        display.started(algorithm.placement(), algorithm.team.describe())
        if start:
            algorithm.start_from(start)
        if resumption:
            display.say(resumption.apply(algorithm, folder))
        if on_accepted:
            on_accepted()
        seconds = resumption.seconds if resumption else 0.0
        with Trackers(folder.path, algorithm.event_log) as trackers:
            trackers.open(experiment.run.loggers, experiment.to_json())
            spent = yield from _iterate(algorithm, experiment, folder, display, trackers, seconds)
        placement = algorithm.placement()  # envs may have loaded models since
        folder.write_json("placement.json", placement)
        if spent:
            display.say(bottleneck.explain(spent, experiment.settings, placement))
        algorithm.choose_acting(is_last=True)
        choice = algorithm.acting_choice
        keep_acting(folder.checkpoint_at(algorithm.env_steps), choice.saved)
        if not (episodes := experiment.run.final_evaluation_episodes):
            return
        others = " and with each baseline" if baselines == "own" else ""
        display.say(f"Playing {episodes} unseen episodes with the policy{others}.")
        seeds = evaluation.unseen_seeds(experiment.settings.seed, episodes)
        runners = algorithm.env_runner_group.pool
        scores = evaluation.compare(runners, seeds, baselines, choice.in_evaluation, choice.is_open)
        folder.write_json("evaluation.json", scores)
        display.scored(scores)


def algorithm_config(experiment: Experiment) -> "TeamConfig":
    """The experiment's settings as an RLlib config. This loads Ray and torch."""
    name, run = experiment.algorithm, experiment.run
    kind = find_algorithm(name, run.import_folders) if ":" in name else getattr(marl.algorithms, name.upper())
    config = kind.get_default_config()
    config._import_folders = run.import_folders
    if run.callbacks or run.learner_class:
        add_to_path(run.import_folders)
    if run.callbacks:
        config.callbacks([_subclass(each, "callbacks", config.callbacks_class) for each in run.callbacks])
    if run.learner_class:
        config.learners(learner_class=_subclass(run.learner_class, "learner_class", config.learner_class))
    return config.with_settings(experiment.settings)


def _subclass(source: str, key: str, base: type) -> type:
    found = find_callable(source, key)
    if not (isinstance(found, type) and issubclass(found, base)):
        raise ConfigError(f"{key}: {source} must be a subclass of {base.__name__}.")
    return found


@contextmanager
def running(config: "TeamConfig") -> Iterator["TeamAlgorithm"]:
    """The built algorithm, which is stopped on the way out."""
    algorithm = config.build_algo()
    try:
        yield algorithm
    finally:
        with uninterrupted():  # a second Ctrl-C must not cut short the closing of simulators
            algorithm.stop()


@contextmanager
def running_briefly(config: "TeamConfig") -> Iterator["TeamAlgorithm"]:
    """As `running`, with no run folder. Logs are kept only after a failure, whose message names them."""
    config._log_dir = tempfile.mkdtemp(prefix="marl-")
    with running(config) as algorithm:
        yield algorithm
    shutil.rmtree(config._log_dir)


def _iterate(
    algorithm: "TeamAlgorithm",
    experiment: Experiment,
    folder: RunFolder,
    display: Display,
    trackers: Trackers,
    seconds: float,
) -> Generator[MetricsRow, None, Counter[str]]:
    """Returns the time split of all its iterations, with the runners' `cpu` and `cpu_wait`."""
    spent, recorder = Counter[str](), Recorder(folder, algorithm, experiment.run, seconds)
    stage, last_stage = None, experiment.settings.last_stage
    try:
        while not experiment.run.stop.reached(algorithm.env_steps, recorder.seconds):
            result = algorithm.train()
            sampled = result["env_runners"]
            spent.update(
                result["time_split"], cpu=sampled["cpu_seconds"], cpu_wait=sampled["cpu_wait_seconds"]
            )
            row = recorder.record(result)
            trackers.log(row)
            display.progressed(row)
            stage = row.get("curriculum_stage")
            serve_pushes(folder.path, algorithm)
            yield row
    except BaseException:
        if algorithm.env_steps or not folder.checkpoints:
            recorder.save_or_warn()
        raise
    try:
        recorder.save()
    except OSError as error:
        raise MarlError(f"The final checkpoint could not be saved; earlier ones stand. {error}") from error
    if stage is not None and stage < last_stage:
        display.say(f"The curriculum has got only to stage {stage}. Evaluation uses its last, {last_stage}.")
    return spent

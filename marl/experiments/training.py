"""A run, from launch to its last checkpoint."""

from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from functools import partial
from operator import methodcaller
from typing import Literal

from marl.config.experiment import Experiment
from marl.devices.report import Placement
from marl.errors import ConfigError, MarlError
from marl.experiments import bottleneck
from marl.experiments.launching import running
from marl.experiments.resuming import Resumption
from marl.experiments.videos import Camera
from marl.processes.events import text_of
from marl.runs.checkpoint import Checkpoint, keep_acting
from marl.runs.folder import RunFolder
from marl.runs.results import MetricsRow, Scores
from marl.runs.trackers import Trackers

Rows = Generator[MetricsRow | None, None, None]  # lines of metrics.jsonl; None during `pretrain`


class Display:
    """Receives a run's progress. This base class shows nothing."""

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
    """Runs an experiment, and yields after each iteration. Closing it early leaves a checkpoint too."""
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
    """Logs an interrupt or a failure in the run folder. A refused run's empty folder is deleted."""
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
    """The `pretrain` stage: an ordinary run, in a folder inside the parent's."""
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
    # This loads torch, so only once the experiment is accepted.
    from marl.sampling.evaluation import unseen_seeds

    run, settings = experiment.run, experiment.settings
    with closing(folder.metrics), running(experiment, folder.path) as trainer:
        display.started(trainer.placement(), trainer.team.describe())
        if settings.is_offline:
            display.say(f"Learning from `input` alone, for {settings.updates_on_input:,} updates.")
            if run.final_evaluation_episodes:  # so that an env which does not fit is refused now
                trainer.runners.each(methodcaller("baselines"))
        if start:
            trainer.start_from(start)
        if resumption:
            display.say(resumption.apply(trainer, folder))
        if on_accepted:
            on_accepted()
        camera = Camera(trainer, folder, run.video_every_env_steps)
        spent, stage = Counter[str](), None  # the time split of all iterations, with the runners' CPU use
        with Trackers(folder.path, trainer.event_log) as trackers:
            trackers.open(experiment)
            recorder = trainer.start_recording(folder, run, resumption.seconds if resumption else 0.0)
            trainer.loop.last_steps = run.stop.env_steps
            while not (run.stop.reached(trainer.env_steps, recorder.seconds) or trainer.has_learned_offline):
                result = trainer.hooks.train()
                sampled, stage = result["env_runners"], result.get("curriculum_stage")
                if sampled["num_env_steps_sampled"]:  # learning from `input` alone is no bottleneck
                    cpu = {"cpu": sampled["cpu_seconds"], "cpu_wait": sampled["cpu_wait_seconds"]}
                    spent.update(result["time_split"], **cpu)
                trackers.log(recorder.row)
                display.progressed(recorder.row)
                camera.film_if_due()
                yield recorder.row
            trainer.loop.note_no_reward()
            try:
                recorder.finish()
            except OSError as error:
                raise MarlError(
                    f"The final checkpoint could not be saved; earlier ones stand. {error}"
                ) from error
        if stage is not None and stage < (last := settings.last_stage):
            display.say(f"The curriculum has got only to stage {stage}. Evaluation uses its last, {last}.")
        placement = trainer.placement()  # envs may have loaded models since the start
        folder.write_json("placement.json", placement)
        if spent:
            display.say(bottleneck.explain(spent, settings, placement))
        choice = trainer.evaluator.choice
        compared = choice.episodes_offline(run.final_evaluation_episodes) if settings.is_offline else 0
        trainer.choose_acting(is_last=True, episodes=compared)
        keep_acting(folder.checkpoint_at(trainer.loop.position), choice.saved)
        camera.film_if_due(is_last=True)
        if episodes := run.final_evaluation_episodes:
            others = " and with each baseline" if baselines == "own" else ""
            display.say(f"Playing {episodes} unseen episodes with the policy{others}.")
            scores = trainer.evaluator.score(unseen_seeds(settings.seed, episodes), baselines)
            folder.write_json("evaluation.json", scores)
            display.scored(scores)

"""Running a sweep's trials on Tune, as many at once as their shares allow."""

import logging
import os
import signal
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from unittest import mock

from ray import tune
from ray.tune.experiment import Trial as TuneTrial
from ray.tune.search import Searcher

from marl.cluster import ray_logging, startup
from marl.cluster.bundles import trial_bundles
from marl.errors import ConfigError
from marl.experiments.planning import folders_of, plan_experiment
from marl.experiments.sweeps import search
from marl.experiments.sweeps.early_stopping import scheduler_of
from marl.experiments.sweeps.folder import Status, SweepFolder, Trial
from marl.experiments.sweeps.trial import SweepTrial, changes_of
from marl.schema.secret_store import Secrets, hidden, secrets_for
from marl.schema.secrets import scrubbed
from marl.schema.section import Values

TUNE_VARIABLES = {
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",  # there is no score until an episode has ended
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",  # each trial's own folder has the same
}
Watcher = Callable[[list[Trial]], None]

# Tune pickles to disk whatever its functions refer to, and a sweep holds its secrets.
_sweeps: dict[Path, SweepFolder] = {}


def run_sweep(folder: SweepFolder, watch: Watcher) -> None:
    """Runs the waiting trials, once all have been checked. An interrupt leaves each a checkpoint."""
    experiment, sweep = folder.experiment, folder.sweep
    points = [trial.changes for trial in folder.trials]
    if sweep.search:
        points += search.corners(sweep.search)
    for point in points:
        _bundles(folder, point)
    scheduler = scheduler_of(folder)
    folder.claim()
    watch(folder.trials)
    if not (queue := _TrialQueue(folder, watch)).has_more():
        return
    settings, folders = experiment.settings, folders_of(experiment)
    startup.connect(settings.address, settings.simulated_gpus, folders)
    trial = tune.with_parameters(
        SweepTrial,
        folder=folder.path,
        experiment_of=folder.experiment_of,
        working_folder=os.getcwd(),
        metric=sweep.metric,
        secrets=_secrets(folder, points),
    )
    _sweeps[path := folder.path] = folder
    tuner = tune.Tuner(
        tune.with_resources(trial, lambda config: _bundles_of_trial(path, config)),
        tune_config=tune.TuneConfig(
            search_alg=_QueueSearcher(queue),
            scheduler=scheduler,
            num_samples=-1,
            max_concurrent_trials=sweep.max_concurrent,
            trial_name_creator=lambda trial: trial.config["trial"],
            trial_dirname_creator=lambda trial: f"{trial.config['trial']}_{trial.trial_id}",
        ),
        run_config=tune.RunConfig(
            name="tune",
            storage_path=str(folder.path),
            callbacks=[queue],
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            verbose=0,
        ),
    )
    if not ray_logging.is_wanted():  # marl reports a lost trial itself
        logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
    earlier = signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))  # as for Ctrl-C
    try:
        with mock.patch.dict(os.environ, TUNE_VARIABLES):
            tuner.fit()
    finally:
        signal.signal(signal.SIGTERM, earlier)
    if queue.has_more() or any(trial.status == "running" for trial in folder.trials):
        raise KeyboardInterrupt


class _TrialQueue(tune.Callback):
    """Hands waiting trials to Tune, and records what becomes of them."""

    def __init__(self, folder: SweepFolder, watch: Watcher) -> None:
        self._folder, self._watch, self._started = folder, watch, dict[str, Trial]()

    def __reduce__(self) -> tuple[object, ...]:
        """Tune pickles its callbacks to disk, but this one holds secrets, and `sweep.json` has its state."""
        return tune.Callback, ()

    def has_more(self) -> bool:
        """Whether any trial is waiting, or is still to be drawn."""
        return any(each.status == "waiting" for each in self._folder.trials) or self._is_searching()

    def _is_searching(self) -> bool:
        sweep = self._folder.sweep
        return bool(sweep.search) and len(self._folder.trials) < sweep.samples * sweep.seeds

    def next_config(self) -> Values | None:
        """Tune's config for the next trial, or None if there is none left."""
        folder, repeats = self._folder, 0
        while True:
            for trial in folder.trials:
                if trial.status == "waiting" and trial.name not in self._started:
                    self._started[trial.name] = trial
                    try:
                        _bundles(folder, trial.changes)
                        return {"trial": trial.name, **hidden(trial.changes)}
                    except ConfigError as error:  # a searched combination
                        self._set_status(trial, "failed", str(error))
            if not self._is_searching():
                return None
            repeats += 1
            if repeats > 100:  # the choices are used up
                folder.sweep = folder.sweep.model_copy(update={"search": {}})
            else:
                folder.add(search.next_point(folder, 101 * len(folder.trials) + repeats))

    def on_trial_start(self, trial: TuneTrial, **_: object) -> None:
        self._set_status(self._started[trial.config["trial"]], "running")

    def on_trial_result(self, trial: TuneTrial, result: Values, **_: object) -> None:
        self._update(trial, result)
        self._watch(self._folder.trials)

    def on_trial_complete(self, trial: TuneTrial, **_: object) -> None:
        result = trial.last_result
        outcome = result.get("outcome", "stopped early")
        self._set_status(self._update(trial, result), outcome, result.get("problem", ""))

    def on_trial_error(self, trial: TuneTrial, **_: object) -> None:
        cause = str(trial.get_error() or "").strip().split("\n")[0]
        self._set_status(self._started[trial.config["trial"]], "failed", f"Its process was lost. {cause}")

    def _update(self, trial: TuneTrial, result: Values) -> Trial:
        own = self._started[trial.config["trial"]]
        own.env_steps, own.score = result.get("env_steps", own.env_steps), result.get("score", own.score)
        return own

    def _set_status(self, trial: Trial, status: Status, problem: str = "") -> None:
        trial.status, trial.problem = status, scrubbed(problem)
        with suppress(OSError):  # a full disk must not end the other trials
            self._folder.save()
        self._watch(self._folder.trials)


class _QueueSearcher(Searcher):
    """A Tune searcher that suggests the queue's trials."""

    def __init__(self, queue: _TrialQueue) -> None:
        super().__init__()
        self._queue = queue

    def suggest(self, trial_id: str) -> Values | str:
        return self._queue.next_config() or Searcher.FINISHED

    def on_trial_complete(self, *_: object, **__: object) -> None:
        """Does nothing: the queue has recorded it."""

    def save(self, path: str) -> None:
        open(path, "wb").close()  # sweep.json is the state


def _secrets(folder: SweepFolder, points: list[Values]) -> Secrets:
    """The secrets of all trials, both as given and as their runs record them."""
    given = secrets_for(folder.experiment.given)
    return given and given | secrets_for([folder.experiment_of(each).to_json() for each in points])


def _bundles_of_trial(sweep: Path, config: Values) -> tune.PlacementGroupFactory:
    return _bundles(_sweeps[sweep], changes_of(config))


def _bundles(folder: SweepFolder, changes: Values) -> tune.PlacementGroupFactory:
    experiment = folder.experiment_of(changes)
    if experiment.run.stop.never and not experiment.settings.is_offline:
        raise ConfigError("A sweep's trials need a `stop`, such as stop.env_steps=100000.")
    own, shared = experiment.settings, folder.experiment.settings
    if (own.address, own.simulated_gpus) != (shared.address, shared.simulated_gpus):
        raise ConfigError("A sweep's trials share one Ray, so `address` and `simulated_gpus` cannot vary.")
    plan_experiment(experiment, under_tune=True)
    bundles, stage = trial_bundles(own, "PACK"), experiment.pretraining
    if stage and trial_bundles(stage.settings, "PACK") != bundles:
        raise ConfigError(
            "A trial keeps its runners and shares from start to end, but `pretrain` has others. Make them "
            "the same, or set pretrain=null and start_from."
        )
    return bundles

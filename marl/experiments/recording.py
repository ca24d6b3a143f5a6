"""`marl record`: plays a saved policy, a script or random actions, and writes a recording."""

import logging
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import numpy as np

from marl import activity
from marl.config.experiment import Experiment, check_experiment, load_experiment
from marl.config.own_code import add_to_path
from marl.devices.context import TRAINING_SEEDS
from marl.envs.registry import check_module
from marl.errors import ConfigError, MarlError
from marl.experiments.launching import running_briefly
from marl.experiments.planning import plan_experiment
from marl.experiments.scoring import NO_TRAINING, Trained, opened
from marl.files import local_path
from marl.runs.checkpoint import SHIPPED, Checkpoint
from marl.runs.folder import MARKER, enter_working_folder, read_config, read_marker

if TYPE_CHECKING:
    from marl.sampling.rollout import Episode

logger = logging.getLogger("marl")
RANDOM = "random"
NO_RECORDINGS: dict[str, object] = {"input": [], "output": None}


def record(
    source: str,
    overrides: Sequence[str],
    episodes: int,
    out: Path,
    script: str | None = None,
    progressed: Callable[[Sequence["Episode"]], None] = lambda played: None,
) -> list["Episode"]:
    """Records episodes of the training envs, and returns those that ended. `script` may be `random`."""
    out = local_path(out).absolute()
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise ConfigError(f"{out} is in use already. Choose another --out; `input` takes several recordings.")
    path = local_path(source)
    is_saved = path.is_dir() or (not script and not path.exists() and (SHIPPED / path).is_dir())
    with opened(path) if is_saved else nullcontext() as trained:
        experiment = _experiment(source, trained, overrides, script)
        plan_experiment(experiment)
        if (seed := experiment.settings.seed) is not None and not any(
            each.startswith("seed=") for each in overrides
        ):
            logger.warning(f"Recording with seed {seed}. For other episodes next time, give seed={seed + 1}.")
        return _play(
            experiment, trained.saved if trained and not script else None, script, episodes, out, progressed
        )


def _play(
    experiment: Experiment,
    saved: Checkpoint | None,
    script: str | None,
    episodes: int,
    out: Path,
    progressed: Callable[[Sequence["Episode"]], None],
) -> list["Episode"]:
    from marl.training.loop import STEPS  # these load torch, so only once the experiment has been accepted
    from marl.training.recordings import Output

    settings, played = experiment.settings, list["Episode"]()
    # Seeds as in training, so that no policy is scored on episodes that it has cloned.
    rng = np.random.default_rng(None if settings.seed is None else [settings.seed, 4])
    seeds = rng.choice(TRAINING_SEEDS, episodes, replace=False).tolist()
    # Envs that finish early idle until a batch ends, and a kill loses the batch under way.
    at_once = settings.total_envs * (4 if settings.num_envs_per_env_runner > 1 else 1)
    activity.begin("Starting the envs")
    with running_briefly(experiment) as trainer, TemporaryDirectory() as unlisted:
        if saved:
            trainer.loop.counts[STEPS] = saved.env_steps  # so that any exploration is as it was then
            trainer.restore_policy(saved)
        output = Output(trainer.deployment, out, Path(unlisted))
        for start in range(0, episodes, at_once):
            activity.begin(f"Recording episodes {start + 1:,} to {min(start + at_once, episodes):,}")
            shares = trainer.runners.map_seeds(
                lambda share, runner: runner.record(share, script), seeds[start : start + at_once]
            )
            for own, messages in shares:
                try:
                    output.write(0, messages)
                except OSError as error:
                    raise MarlError(
                        f"Cannot write to {out}, which keeps its episodes so far. {error}"
                    ) from None
                played += [each for each in own if not each.has_failed]
            progressed(played)
    return played


def _experiment(
    source: str, trained: Trained | None, overrides: Sequence[str], script: str | None
) -> Experiment:
    """The experiment that plays, with nothing that only training needs."""
    if trained:
        saved = trained.saved
        values = {"algorithm": saved.manifest["algorithm"], **saved.manifest["settings"]}
        if ((run := Path(trained.name).parent.parent) / MARKER).is_file():
            values = read_config(run).values
            add_to_path(here := [str(Path.cwd())])  # the script's folder may not be the run's
            values["import_folders"] = [*values.get("import_folders", []), *here]
            enter_working_folder(read_marker(run))
        values = saved.with_own_opponents(values) | {"loggers": {}, "sweep": None}
        experiment = check_experiment(Path(source).name, values | NO_TRAINING, overrides)
    else:
        experiment = load_experiment(source, overrides)
        if not script:
            raise ConfigError(
                f"{source} is an experiment, which has no trained policy. Give a run folder, or --script "
                f"module:callable, or --script {RANDOM}."
            )
    settings, run_settings = experiment.settings, experiment.run
    if not settings.env:
        raise ConfigError(f"{source} has no `env` to play. Name one, as in env=cue-matching.")
    if script and script != RANDOM:
        if ":" not in script:
            raise ConfigError(f"--script is module:callable or {RANDOM}, not {script!r}.")
        check_module(script, run_settings.import_folders, "--script")
    changes = NO_RECORDINGS | {key: each for key, each in NO_TRAINING.items() if key in settings.fields()}
    if script and not any("policy" in each for each in settings.fixed_groups.values()):
        changes |= {"perception": None, "resize_images": None}  # nobody looks through them
    return replace(experiment, settings=settings.model_copy(update=changes), pretraining=None)

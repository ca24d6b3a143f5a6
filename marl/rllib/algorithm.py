"""The Trainer as an RLlib Algorithm, which Tune can run. It forwards, and calls the user's callbacks."""

import json
import logging
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NoReturn, Self

from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.callbacks.utils import make_callback
from ray.rllib.core.rl_module.rl_module import RLModule
from ray.rllib.utils import force_list, merge_dicts
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger
from ray.rllib.utils.typing import ResultDict, StateDict
from ray.tune import Checkpoint as TuneCheckpoint
from ray.tune import PlacementGroupFactory

from marl.cluster.bundles import trial_bundles
from marl.cluster.compat import AlgorithmInternals, TuneDict
from marl.cluster.process_setup import folders_of
from marl.config.own_code import importable_name, named_code
from marl.devices.report import Placement
from marl.errors import ConfigError
from marl.files import local_path
from marl.rllib import old_results
from marl.rllib.config import TeamConfig
from marl.rllib.custom_results import logged_by_callbacks
from marl.rllib.groups import Learners, RunnerGroup
from marl.rllib.learner import as_rllib_learner
from marl.rllib.module_spec import module_spec, padded_spaces
from marl.rllib.script_parts import callback_classes, callback_functions, part_names, script_parts
from marl.rllib.trial import TrialFolder
from marl.runs import checkpoint
from marl.runs.checkpoint import Checkpoint
from marl.runs.metrics_log import numbers
from marl.sampling.opponents import Weights, learning_groups
from marl.schema.secret_store import hidden
from marl.training.checkpointer import Saved
from marl.training.deployment import Recipe
from marl.training.trainer import Trainer

logger = logging.getLogger("marl")
NO_POLICY = (
    "marl's algorithms have no {}, since a team acts as one. Call policy = marl.load_policy(algorithm), and "
    "then policy.reset() at each episode's start and policy.act(observations, infos) at each step."
)


class TeamAlgorithm(AlgorithmInternals, Algorithm):
    """An RLlib Algorithm that forwards to its `trainer`. A subclass gives its `name` and `config`."""

    name: ClassVar[str]  # in experiment files and checkpoints
    source: ClassVar[str | None] = None  # the `algorithm` key that finds it, unless only a script holds it
    config_class: ClassVar[type[TeamConfig]]

    def __init_subclass__(cls, name: str = "", config: type[TeamConfig] | None = None) -> None:
        super().__init_subclass__()
        if config is not None:
            cls.name, cls.config_class, config.algorithms = name, config, [cls]
        # Decided here, since the subclasses that Ray makes later take the names of their bases.
        if cls.__module__.startswith("ray."):
            cls.source = cls.source
        else:
            cls.source = cls.name if cls.__module__.startswith("marl.") else importable_name(cls, name)

    @classmethod
    def get_default_config(cls) -> TeamConfig:
        """A config with every default."""
        return cls.config_class(cls)

    @classmethod
    def default_resource_request(cls, config: TeamConfig | TuneDict) -> PlacementGroupFactory:
        """What Tune must reserve for a trial."""
        if isinstance(config, dict):
            config = cls.get_default_config().update_from_dict(config)
        config.validate()
        return trial_bundles(config.settings(), config.placement_strategy)

    @classmethod
    def prepare_tune(cls, space: TuneDict, stop: object) -> None:
        """In Tune's driver, before any trial: refuses a `stop` that is never met, and starts Ray."""
        config = cls.get_default_config().update_from_dict(space)
        adds_results = config.callbacks_on_train_result or any(
            getattr(kind, "on_train_result", None) is not RLlibCallback.on_train_result
            for kind in force_list(config.callbacks_class)
        )
        if isinstance(stop, Mapping) and not adds_results:
            old_results.check_stop(stop)
        config.connect()

    def setup(self, config: TeamConfig) -> None:
        """Starts the trainer. RLlib's own set-up would build envs in this process, and need a cluster."""
        self.callbacks = [kind() for kind in force_list(config.callbacks_class)]
        self.evaluation_config = None if config.in_evaluation else config.get_evaluation_config_object()
        runner = partial(config.env_runner_cls, config=config)
        learner = partial(as_rllib_learner(config.learner_class), config=config)
        recipe, settings = (
            Recipe(self.name, config.parts, runner, learner, part_names(config)),
            config.settings(),
        )
        self._trial: TrialFolder | None = None
        self.trainer = trainer = Trainer(
            recipe, settings, self._results_folder(), folders_of(config), config.in_evaluation
        )
        with ExitStack() as undo:
            undo.callback(self.cleanup)
            trainer.hooks, self.team, self.event_log = self, trainer.team, trainer.event_log
            self.env_runner_group, *evaluating = map(RunnerGroup, trainer.deployment.pools)
            self.eval_env_runner_group = evaluating[0] if evaluating else None
            self.learner_group = Learners(trainer.learners)
            self.spaces = {each.name: padded_spaces(each) for each in learning_groups(self.team, settings)}
            self._start_timers()
            if folder := self._trial_folder():
                values = script_parts(config, self.source) | named_code(settings.to_json())
                values = checkpoint.plain(values | {"import_folders": config._import_folders})
                self._trial = TrialFolder(folder, self.trial_id, trainer, values, config._working_dir)
            elif self._has_remote_storage():
                logger.warning(
                    "Tune's storage is not a local folder, so this trial has no run folder, and only the "
                    "checkpoints that Tune saves. Set checkpoint_frequency in tune.CheckpointConfig."
                )
            self._call_back("on_algorithm_init", metrics_logger=self.metrics)
            undo.pop_all()

    @property
    def env_steps(self) -> int:
        """The env steps sampled so far."""
        return self.trainer.env_steps

    def placement(self) -> Placement:
        """Each process's role, node, GPU share and devices, as it reports them itself."""
        return self.trainer.placement()

    def push_perception_weights(
        self, path: str | Path, model: str | None = None, keep_replay: bool = False
    ) -> str:
        """Gives the envs' vision model new weights, in every process and from now on. Returns its name.

        `model` is part of its class's or its first weights file's name, and is needed only if several fit.
        Any replay holds the old weights' features, and is emptied unless `keep_replay`.
        """
        return self.trainer.vision.push(path, model, keep_replay)

    def training_step(self) -> None:
        """Runs one round of sampling and learning."""
        self.trainer.training_step()
        self.metrics.aggregate(self.trainer.loop.logged, key="env_runners")

    def step(self) -> ResultDict:
        """Runs one iteration, and returns its results. docs/python.md lists them."""
        if self._trial and not self.trainer.recorder:
            self._trial.begin()
        result, logged = self.trainer.step(), self.metrics.compile()
        if custom := logged_by_callbacks(logged | {"evaluation": result.get("evaluation")}):
            result["custom"] = custom
        sampled = result["env_runners"]
        result |= (old := old_results.episode_results(sampled, sampled["num_episodes"]))
        result["env_runners"] = sampled | old  # where Ray 2.x had them
        result["timesteps_total"] = result["num_env_steps_sampled"] = self.env_steps
        result["episodes_total"] = sampled["num_episodes_lifetime"]
        return merge_dicts(logged, result)

    def log_result(self, result: ResultDict) -> None:
        """Calls `on_train_result`, copies the numbers that it adds or changes to `custom`, and records."""
        listens = callback_classes(self.config) or callback_functions(self.config)
        before = dict(numbers(result)) if listens else {}
        super().log_result(result)
        if listens and isinstance(custom := result.get("custom", {}), dict):
            added = {key.removeprefix("custom/"): n for key, n in numbers(result) if before.get(key) != n}
            if added:
                result["custom"] = custom | added
        self.trainer.record(result)

    def get_auto_filled_metrics(self, *arguments: Any, **options: Any) -> ResultDict:
        """What Tune adds to each result, with the secrets in `config` hidden, since it is logged."""
        filled = super().get_auto_filled_metrics(*arguments, **options)
        return filled | {"config": hidden(filled["config"])}

    def evaluate(self, parallel_train_future: None = None) -> ResultDict:
        """Runs one evaluation on the runners, and returns its results."""
        self.trainer.choose_acting()
        self._call_back("on_evaluate_start", metrics_logger=self.metrics)
        if custom_function := self.config.custom_evaluation_function:
            results, _, _ = custom_function(self, RunnerGroup(self.trainer.evaluator.runners))
        else:
            summary, logged = self.trainer.evaluator.evaluate()
            custom = MetricsLogger(root=True)
            custom.aggregate(logged)
            old = old_results.episode_results(summary, summary["num_episodes"])
            results = {"env_runners": custom.compile() | summary | old} | old
        self._call_back("on_evaluate_end", metrics_logger=self.metrics, evaluation_metrics=results)
        return results

    def get_module(self, module_id: str | None = None) -> RLModule:
        """A copy of a group's acting RLModule. With one group, the name may be left out."""
        module = module_spec(self.config, self.team, self.trainer.settings, inference_only=True).build()
        module.set_state(self.trainer.learners.acting_weights())
        return module.get(next(iter(module.keys())) if module_id is None else module_id)

    def get_policy(self, *_: object, **__: object) -> NoReturn:
        """Raises an error that names `marl.load_policy`."""
        raise NotImplementedError(NO_POLICY.format("get_policy"))

    def compute_single_action(self, *_: object, **__: object) -> NoReturn:
        """Raises an error that names `marl.load_policy`."""
        raise NotImplementedError(NO_POLICY.format("compute_single_action"))

    def set_weights(self, weights: Weights) -> None:
        """Gives the learners and the runners these weights, by group."""
        self.trainer.set_weights(weights)

    def get_state(self, *_: object, **__: object) -> StateDict:
        """All that training needs in order to continue."""
        return self.trainer.get_state()

    def set_state(self, state: StateDict) -> None:
        """Continues from what `get_state` returned."""
        self.trainer.set_state(state)
        self._set_progress(**self.trainer.checkpointer.progress)

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        """`save_to_path`, as Tune calls it."""
        self.save_to_path(checkpoint_dir)

    def load_checkpoint(self, checkpoint_dir: str | Checkpoint) -> None:
        """`restore_from_path`, as Tune calls it. It also calls `on_checkpoint_loaded`."""
        self.restore_from_path(checkpoint_dir)
        if self._trial:
            self._trial.note_restored(checkpoint_dir)
        self._call_back("on_checkpoint_loaded")

    def save_to_path(self, path: str | Path | None = None) -> str:
        """Writes a checkpoint, and returns its folder."""
        return self.trainer.save_to_path(path and local_path(path))

    def restore_from_path(self, path: Saved) -> None:
        """Continues training from a checkpoint."""
        self.trainer.restore_from_path(path)
        self._set_progress(**self.trainer.checkpointer.progress)

    def restore_policy(self, path: Saved) -> None:
        """Loads only a checkpoint's acting weights."""
        self.trainer.restore_policy(path)

    def start_from(self, path: Saved) -> None:
        """Loads a checkpoint's acting weights, and its critic or mixer if algorithm and team match."""
        self.trainer.start_from(path)

    @classmethod
    def from_checkpoint(cls, path: str | Path | TuneCheckpoint, **settings: object) -> Self:
        """Rebuilds a saved algorithm, with any `settings` changed. It warns if callbacks are left out."""
        saved = Checkpoint(path, "training")
        if saved.manifest["algorithm"] != cls.name:
            raise ConfigError(f"{saved.folder} holds {saved.manifest['algorithm']}, not {cls.name}.")
        values = saved.with_own_opponents(saved.manifest["settings"]) | settings
        for key, value in values.items():
            if checkpoint.UNSAVED in json.dumps(checkpoint.plain(value)) and key not in settings:
                raise ConfigError(
                    f"The checkpoint could not hold {key}; pass it: from_checkpoint(path, {key}=...)."
                )
        config = cls.get_default_config().update_from_dict(values)
        if lost := [key for key in saved.manifest.get("script_parts", []) if key not in part_names(config)]:
            logger.warning(
                f"The saved run had {', '.join(lost)}, which a checkpoint does not hold, and this one goes "
                "on without. To keep them, build your config and call restore_from_path."
            )
        algorithm = config.build_algo()
        try:
            algorithm.load_checkpoint(saved)
        except BaseException:
            algorithm.stop()
            raise
        return algorithm

    def cleanup(self) -> None:
        """Stops the trainer, and releases a trial's folder."""
        try:
            self.trainer.stop()
        finally:
            if self._trial:
                self._trial.close()

    def _call_back(self, event: str, **keywords: object) -> None:
        functions = getattr(self.config, f"callbacks_{event}")
        make_callback(event, self.callbacks, functions, kwargs={"algorithm": self, **keywords})

"""The base algorithm: place the processes, then sample and learn in rounds."""

import json
import logging
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.callbacks.utils import make_callback
from ray.rllib.utils import force_list
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger
from ray.tune import PlacementGroupFactory

from marl.cluster import startup
from marl.cluster.process_setup import folders_of, results_folder, trial_folder
from marl.envs.specs.groups import Team
from marl.envs.specs.spaces import NOTHING
from marl.errors import ConfigError, WeightsError
from marl.perception import loading
from marl.rllib import old_results
from marl.rllib.config import TeamConfig
from marl.rllib.deployment import Deployment, trial_bundles
from marl.runs import checkpoint
from marl.runs.event_log import EventLog
from marl.runs.trial import TrialRecord
from marl.sampling import evaluation
from marl.training.sync_loop import EPISODES, STEPS, VERSION, SyncLoop

logger = logging.getLogger("marl")


class TeamAlgorithm(Algorithm):
    name: ClassVar[str]  # in experiment files and checkpoints
    config_class: ClassVar[type[TeamConfig]]

    def __init_subclass__(cls, name: str = "", config: type[TeamConfig] | None = None) -> None:
        super().__init_subclass__()
        if config is not None:
            cls.name, cls.config_class, config.algorithms = name, config, [cls]

    @classmethod
    def get_default_config(cls) -> TeamConfig:
        return cls.config_class(cls)

    @classmethod
    def default_resource_request(cls, config: Any) -> PlacementGroupFactory:
        if isinstance(config, dict):
            config = cls.get_default_config().update_from_dict(config)
        config.validate()
        return trial_bundles(config.settings(), config.placement_strategy)

    @classmethod
    def prepare_tune(cls, space: Mapping[str, Any], stop: object) -> None:
        """In Tune's driver, before any trial: refuses a `stop` that cannot come, and starts our Ray."""
        config = cls.get_default_config().update_from_dict(space)
        adds_results = config.callbacks_on_train_result or any(
            getattr(kind, "on_train_result", None) is not RLlibCallback.on_train_result
            for kind in force_list(config.callbacks_class)
        )
        if isinstance(stop, Mapping) and not adds_results:
            old_results.check_stop(stop)
        startup.connect(*config.wanted_cluster(), folders_of(config))

    def setup(self, config: TeamConfig) -> None:
        """In place of RLlib's, which builds envs in this process and needs a cluster."""
        self._settings = config.settings()
        self._pushed: dict[str, bytes] = {}
        self.callbacks = [kind() for kind in force_list(config.callbacks_class)]
        self.evaluation_config = None if config.in_evaluation else config.get_evaluation_config_object()
        self._undo = ExitStack()
        self._trial: TrialRecord | None = None
        self._deployment = deployment = self._undo.enter_context(
            Deployment.start(config, results_folder(self))
        )
        try:
            self.env_runner_group, self.eval_env_runner_group = deployment.runners, deployment.evaluators
            self.spaces = self.env_runner_group.foreach_env_runner("get_spaces")[0]
            if self.uses_state and self.team.state == NOTHING:
                logger.warning(
                    "The env has no state(), so %s uses the joined observations.", self.name.upper()
                )
            self._set_up_metrics()
            self._loop = SyncLoop(self._settings, deployment, self.metrics, self._fragments_per_round)
            self._share_weights()
            if folder := trial_folder(self):
                values = {
                    "algorithm": self.name,
                    **self._settings.to_json(),
                    "import_folders": config._import_folders,
                }
                self._trial = TrialRecord(folder, self, checkpoint.plain(values), config._working_dir)
                self._undo.callback(self._trial.close)
            self._call_back("on_algorithm_init", metrics_logger=self.metrics)
        except BaseException:
            self._undo.close()
            raise

    @property
    def team(self) -> Team:
        return self._deployment.team

    @property
    def uses_state(self) -> bool:
        """Whether the env's global state is learned from."""
        return False

    @property
    def _fragments_per_round(self) -> int:
        return 1

    @property
    def learner_group(self) -> Any:
        return self._deployment.learners.group if hasattr(self, "_deployment") else None

    @learner_group.setter
    def learner_group(self, _: None) -> None:
        """RLlib's constructor clears it."""

    @property
    def event_log(self) -> EventLog:
        return self._deployment.event_log

    @property
    def env_steps(self) -> int:
        return self._loop.counts[STEPS]

    def placement(self) -> dict[str, Any]:
        """Each process's role, node, GPU share and devices, as it reports them itself."""
        return self._deployment.report()

    def push_perception_weights(self, path: str | Path, model: str | None = None) -> str:
        """Gives the envs' vision model new weights, in every process and from now on. Returns its name.

        `model` is part of its class's or its first weights file's name, and is needed only if several fit.
        """
        try:
            weights = Path(path).expanduser().read_bytes()
        except OSError as error:
            raise WeightsError(f"Cannot read {path}: {error.strerror}.") from None
        name = self.env_runner_group.foreach_env_runner(lambda _: loading.model_for(weights, model))[0]
        self._share_perception({name: weights})
        self.event_log.note("perception_pushed", f"{name} has new weights, from {Path(path).name}.")
        return name

    def training_step(self) -> None:
        self._loop.play()
        self._share_weights()
        self._deployment.write_report()

    def step(self) -> dict[str, Any]:
        if self._trial:
            self._trial.begin(self._time_total)
        self._loop.begin_iteration()
        episodes_before = self._loop.counts[EPISODES]
        results = super().step()
        results["env_runners"] |= self._loop.summary()
        results[STEPS], results["events"] = self.env_steps, dict(self.event_log.counts)
        results["time_split"] = self._loop.split.seconds()
        if self._settings.simulated_gpus:
            results["simulated_gpus"] = self._settings.simulated_gpus
        return results | {
            **old_results.episode_results(
                results["env_runners"], self._loop.counts[EPISODES] - episodes_before
            ),
            "timesteps_total": self.env_steps,
            "num_env_steps_sampled": self.env_steps,
            "episodes_total": self._loop.counts[EPISODES],
        }

    def log_result(self, result: dict[str, Any]) -> None:
        super().log_result(result)
        if self._trial:
            self._trial.record(result)

    def evaluate(self, parallel_train_future: None = None) -> dict[str, Any]:
        """In place of RLlib's, which without evaluation runners would use an env in this process."""
        settings, runners = self._settings, self.eval_env_runner_group
        if runners is None or runners.is_stranded():
            runners = self.env_runner_group
        self._call_back("on_evaluate_start", metrics_logger=self.metrics)
        if self.config.custom_evaluation_function:
            results, _, _ = self.config.custom_evaluation_function(self, runners)
        else:
            episodes = settings.evaluation_duration * (settings.evaluation_duration_unit == "episodes")
            seeds = evaluation.unseen_seeds(settings.seed, episodes)
            summary, logged = evaluation.evaluate(runners, seeds, settings.evaluation_duration - episodes)
            custom = MetricsLogger(root=True)
            custom.aggregate(logged)
            results = {"env_runners": custom.compile() | summary}
            results |= old_results.episode_results(summary, summary["num_episodes"])
        self._call_back("on_evaluate_end", metrics_logger=self.metrics, evaluation_metrics=results)
        return results

    def get_module(self, module_id: str | None = None) -> Any:
        """A copy of a group's acting RLModule. With one group, the name may be left out."""
        module = self.config.module_spec(self.team, inference_only=True).build()
        module.set_state(self._acting_weights())
        return module.get(next(iter(module.keys())) if module_id is None else module_id)

    def set_weights(self, weights: dict[str, Any]) -> None:
        self._deployment.learners.set_state({"rl_module": weights})
        self._share_weights()

    def get_state(self, *_: Any, **__: Any) -> dict[str, Any]:
        state = self._loop.get_state()
        state["progress"] |= {"training_iteration": self._iteration, "time_total_s": self._time_total}
        return state | {"learner_group": {"learner": self._deployment.learners.get_state()}}

    def set_state(self, state: dict[str, Any]) -> None:
        self._deployment.learners.set_state(state["learner_group"]["learner"])
        self._loop.set_state(state)
        if progress := state.get("progress"):
            self._iteration, self._time_total = progress["training_iteration"], progress["time_total_s"]
        self._share_weights()

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        self.save_to_path(checkpoint_dir)

    def load_checkpoint(self, checkpoint_dir: str | checkpoint.Checkpoint) -> None:
        self.restore_from_path(checkpoint_dir)
        self._call_back("on_checkpoint_loaded")

    def save_to_path(self, path: str | Path | None = None, _run: dict[str, Any] | None = None) -> str:
        folder = Path(path or tempfile.mkdtemp(prefix="marl-checkpoint-")).resolve()
        fixed = self._deployment.policies
        manifest = {
            "algorithm": self.name,
            "team": self.team.to_json(),
            "network": checkpoint.plain(self._settings.architecture()),
            "fixed": {
                name: {"algorithm": each.algorithm, "network": each.network} for name, each in fixed.items()
            },
            "settings": checkpoint.plain(self._settings.to_json()),
            "run": _run or {},
        }
        policy = self._acting_weights() | {name: each.weights for name, each in fixed.items()}
        pushed = {name: np.frombuffer(weights, np.uint8) for name, weights in self._pushed.items()}
        parts = {"policy": policy, "training": self.get_state()} | ({"perception": pushed} if pushed else {})
        checkpoint.write(folder, manifest, **parts)
        return str(folder)

    def restore_from_path(self, path: str | Path | checkpoint.Checkpoint) -> None:
        saved = self._open(path, "training")
        self.set_state(saved.read("training"))
        self._share_perception(saved.pushed())

    def restore_policy(self, path: str | Path | checkpoint.Checkpoint) -> None:
        """Takes a checkpoint's acting weights alone."""
        saved = self._open(path)
        weights = saved.read("policy")
        self.set_weights({name: weights[name] for name in self.spaces})
        self._share_perception(saved.pushed())

    def start_from(self, path: str | Path | checkpoint.Checkpoint) -> None:
        """Takes its acting weights, and for the same team its critic or mixer. Counters stay as they are."""
        self.restore_policy(saved := self._open(path))
        if saved.team == self.team and "training" in saved.manifest["parts"]:
            self.set_weights(saved.read("training")["learner_group"]["learner"]["rl_module"])

    @classmethod
    def from_checkpoint(cls, path: Any, **settings: Any) -> Self:
        """Builds the saved algorithm again, with any `settings` changed. Callbacks are not saved."""
        saved = checkpoint.Checkpoint(path, "training")
        if saved.manifest["algorithm"] != cls.name:
            raise ConfigError(f"{saved.folder} holds {saved.manifest['algorithm']}, not {cls.name}.")
        values = saved.with_own_opponents(saved.manifest["settings"]) | settings
        for key, value in values.items():
            if checkpoint.UNSAVED in json.dumps(checkpoint.plain(value)) and key not in settings:
                raise ConfigError(
                    f"The checkpoint could not hold {key}; pass it: from_checkpoint(path, {key}=...)."
                )
        algorithm = cls.get_default_config().update_from_dict(values).build_algo()
        try:
            algorithm.load_checkpoint(saved)
        except BaseException:
            algorithm.stop()
            raise
        return algorithm

    def cleanup(self) -> None:
        self._undo.close()

    def _setup_logdir(self) -> None:
        if self.config._log_dir:
            self._logdir = self.config._log_dir
        else:
            super()._setup_logdir()

    def _open(self, path: str | Path | checkpoint.Checkpoint, *needed: str) -> checkpoint.Checkpoint:
        saved = path if isinstance(path, checkpoint.Checkpoint) else checkpoint.Checkpoint(path, *needed)
        saved.check_fits(
            self.name, self.team, self._settings.architecture(), list(self.spaces), whole=bool(needed)
        )
        return saved

    def _acting_weights(self) -> dict[str, Any]:
        return self._deployment.learners.get_state(components="rl_module", inference_only=True)["rl_module"]

    def _share_weights(self) -> None:
        with self._loop.split.timing("transfer"):
            version = self._loop.counts[VERSION]
            state = {"rl_module": self._acting_weights(), "version": version, STEPS: self.env_steps}
            for runners in self._deployment.groups:
                runners.share(weights=state)

    def _share_perception(self, weights: dict[str, bytes]) -> None:
        self._pushed |= weights
        for runners in self._deployment.groups if weights else []:
            runners.share(perception=dict(self._pushed))

    def _call_back(self, event: str, **keywords: Any) -> None:
        functions = getattr(self.config, f"callbacks_{event}")
        make_callback(event, self.callbacks, functions, kwargs={"algorithm": self, **keywords})

"""The base algorithm: place the processes, then sample and learn in rounds."""

import json
import logging
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from operator import methodcaller
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.callbacks.utils import make_callback
from ray.rllib.core.learner.learner_group import LearnerGroup
from ray.rllib.core.rl_module.rl_module import RLModule
from ray.rllib.utils import force_list
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger
from ray.rllib.utils.typing import ResultDict, StateDict
from ray.tune import Checkpoint as TuneCheckpoint
from ray.tune import PlacementGroupFactory

from marl.cluster.bundles import trial_bundles
from marl.cluster.compat import AlgorithmInternals, TuneDict
from marl.config.own_code import importable_name
from marl.devices.report import Placement
from marl.envs.specs.groups import Team
from marl.envs.specs.spaces import NOTHING
from marl.errors import ConfigError, WeightsError
from marl.perception import loading
from marl.processes.events import cause_of
from marl.rllib import old_results
from marl.rllib.config import TeamConfig
from marl.rllib.custom_results import logged_by_callbacks
from marl.rllib.deployment import deploy
from marl.rllib.module_spec import module_spec
from marl.rllib.more_rows import with_more_rows
from marl.rllib.runner_group import RunnerGroup
from marl.rllib.script_parts import callback_classes, callback_functions, named_code, part_names, script_parts
from marl.runs import checkpoint
from marl.runs.checkpoint import Checkpoint, PolicyKind
from marl.runs.event_log import EventLog
from marl.runs.metrics_log import numbers
from marl.runs.results import IterationResult
from marl.runs.trial import TrialRecord
from marl.sampling import evaluation
from marl.sampling.opponents import Weights, their_checkpoints
from marl.sampling.runner import PolicyState
from marl.schema.secret_store import hidden
from marl.training.async_loop import AsyncLoop
from marl.training.loop import EPISODES, STEPS, VERSION, Loop
from marl.training.opponent_pool import OpponentPool
from marl.training.sync_loop import SyncLoop
from marl.training.vision_pins import Purpose

logger = logging.getLogger("marl")


class TeamAlgorithm(AlgorithmInternals, Algorithm):
    """An RLlib Algorithm over a Deployment and a Loop. A subclass gives its `name` and `config`."""

    name: ClassVar[str]  # in experiment files and checkpoints
    source: ClassVar[str | None] = None  # the `algorithm` key that finds it, unless only a script holds it
    config_class: ClassVar[type[TeamConfig]]

    def __init_subclass__(cls, name: str = "", config: type[TeamConfig] | None = None) -> None:
        super().__init_subclass__()
        if config is not None:
            cls.name, cls.config_class, config.algorithms = name, config, [cls]
        # Settled here, since Ray later gives its own subclasses the names of their bases.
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
        """In Tune's driver, before any trial: refuses a `stop` that cannot come, and starts our Ray."""
        config = cls.get_default_config().update_from_dict(space)
        adds_results = config.callbacks_on_train_result or any(
            getattr(kind, "on_train_result", None) is not RLlibCallback.on_train_result
            for kind in force_list(config.callbacks_class)
        )
        if isinstance(stop, Mapping) and not adds_results:
            old_results.check_stop(stop)
        config.connect()

    def setup(self, config: TeamConfig) -> None:
        """Starts the processes. RLlib's own would build envs in this one, and need a cluster."""
        self._settings = settings = config.settings()
        self._pushed: dict[str, bytes] = {}
        self._trial: TrialRecord | None = None
        explore, is_stochastic = settings.evaluation_config.explore, config.parts.policy.is_stochastic
        self.acting_choice = evaluation.ActingChoice(explore, is_stochastic, settings.seed)
        self.callbacks = [kind() for kind in force_list(config.callbacks_class)]
        self.evaluation_config = None if config.in_evaluation else config.get_evaluation_config_object()
        with ExitStack() as undo:
            deployment = undo.enter_context(deploy(config, settings, self._results_folder()))
            self._deployment = deployment
            deployment.vision.drop_replay = self._drop_replay
            self._unchecked_opponents = their_checkpoints(settings)
            self.env_runner_group, self.eval_env_runner_group, *_ = *deployment.groups, None
            self.spaces = self.env_runner_group.foreach_env_runner("get_spaces")[0]
            if self.team.state == NOTHING and not config.in_evaluation and self.uses_state:
                logger.warning(
                    "The env has no state(), so %s uses the joined observations.", self.name.upper()
                )
            for warning in settings.warnings():
                logger.warning(warning)
            self._start_timers()
            runners, learn = deployment.groups[0].pool, deployment.learners.update
            kind = AsyncLoop if settings.sampling == "async" else SyncLoop
            self._loop: Loop = kind(settings, runners, learn, self.metrics, self.event_log)
            if settings.self_play and not config.in_evaluation:
                self._loop.opponents = OpponentPool(settings.self_play, list(self.spaces), settings.seed)
            self._share_weights()
            if folder := self._trial_folder():
                values = script_parts(config, self.source) | named_code(settings.to_json())
                values["import_folders"] = config._import_folders
                self._trial = TrialRecord(folder, self, checkpoint.plain(values), config._working_dir)
                undo.callback(self._trial.close)
            self._call_back("on_algorithm_init", metrics_logger=self.metrics)
            self._undo = undo.pop_all()

    @property
    def team(self) -> Team:
        """The env's agents and groups."""
        return self._deployment.team

    @property
    def uses_state(self) -> bool:
        """Whether the env's global state is learned from."""
        return self._deployment.learners.each(methodcaller("uses_state"), first_only=True)[0]

    @property
    def learner_group(self) -> LearnerGroup | None:
        """RLlib's group of the present learners."""
        return self._deployment.learners.group if hasattr(self, "_deployment") else None

    @learner_group.setter
    def learner_group(self, _: None) -> None:
        """Does nothing. RLlib's constructor clears the attribute."""

    @property
    def event_log(self) -> EventLog:
        """Where the run's events are counted and written."""
        return self._deployment.event_log

    journal = event_log  # its name in released programs

    @property
    def env_steps(self) -> int:
        """The env steps sampled so far."""
        return self._loop.counts[STEPS]

    def placement(self) -> Placement:
        """Each process's role, node, GPU share and devices, as it reports them itself."""
        return self._deployment.report()

    def push_perception_weights(
        self, path: str | Path, model: str | None = None, keep_replay: bool = False
    ) -> str:
        """Gives the envs' vision model new weights, in every process and from now on. Returns its name.

        `model` is part of its class's or its first weights file's name, and is needed only if several fit.
        Any replay holds the old weights' features, and is emptied unless `keep_replay`.
        """
        try:
            weights = Path(path).expanduser().read_bytes()
        except OSError as error:
            raise WeightsError(f"Cannot read {path}: {error.strerror}.") from None
        run, vision = self._deployment.spec.log_dir, self._deployment.vision
        name = self.env_runner_group.foreach_env_runner(lambda _: loading.model_for(run, weights, model))[0]
        before = vision.digests(name)
        self._share_perception({name: weights})
        message, after = f"{name} has new weights, from {Path(path).name}.", vision.digests(name)
        if keep_replay:
            message += " Any replay keeps what the old ones saw."
        elif after != before and self._drop_replay():
            self._loop.set_state(self._loop.get_state() | {"unlearned": None})  # with new episodes
            message += " The replay now fills again."
        self.event_log.note("perception_pushed", message, old=before, new=after)
        return name

    def training_step(self) -> None:
        """One round of sampling and learning."""
        self._check_opponents_vision()
        if self._loop.advance_stage():
            self._share_weights()
        self._loop.run_round()
        self._share_weights()
        self._deployment.write_report()

    def step(self) -> IterationResult:
        """One iteration's results. docs/python.md lists them."""
        loop = self._loop
        if self._trial:
            self._trial.begin()
        loop.begin_iteration()
        episodes_before = loop.counts[EPISODES]
        results = super().step()
        if custom := logged_by_callbacks(results):
            results["custom"] = custom
        if self._settings.curriculum:
            results["curriculum_stage"] = loop.stage
        if loop.opponents:
            results |= loop.opponents.summary()
        results["env_runners"] |= loop.summary()
        results[STEPS], results["events"] = self.env_steps, dict(self.event_log.counts)
        results["time_split"] = loop.split.seconds()
        if self._settings.simulated_gpus:
            results["simulated_gpus"] = self._settings.simulated_gpus
        episodes = loop.counts[EPISODES] - episodes_before
        results |= old_results.episode_results(results["env_runners"], episodes)
        results["timesteps_total"] = results["num_env_steps_sampled"] = self.env_steps
        results["episodes_total"] = loop.counts[EPISODES]
        return results

    def log_result(self, result: IterationResult) -> None:
        """Also notes the numbers that callbacks add or change, and writes a Tune trial's run folder."""
        listens = callback_classes(self.config) or callback_functions(self.config)
        before = dict(numbers(result)) if listens else {}
        super().log_result(result)
        if listens and isinstance(custom := result.get("custom", {}), dict):
            added = {key.removeprefix("custom/"): n for key, n in numbers(result) if before.get(key) != n}
            if added:
                result["custom"] = custom | added
        if self._trial:
            self._trial.record(result)

    def get_auto_filled_metrics(self, *arguments: Any, **options: Any) -> ResultDict:
        """What Tune adds to each result. Its `config` goes to `result.json` and to loggers."""
        filled = super().get_auto_filled_metrics(*arguments, **options)
        return filled | {"config": hidden(filled["config"])}

    def evaluate(self, parallel_train_future: None = None) -> ResultDict:
        """The results of one evaluation, on runners. RLlib's own may use an env in this process."""
        settings, runners = self._settings, self._evaluating_runners()
        self.choose_acting()
        self._call_back("on_evaluate_start", metrics_logger=self.metrics)
        if self.config.custom_evaluation_function:
            results, _, _ = self.config.custom_evaluation_function(self, runners)
        else:
            episodes = settings.evaluation_duration if settings.evaluation_duration_unit == "episodes" else 0
            seeds = evaluation.unseen_seeds(settings.seed, episodes, evaluation.SELECTION)
            steps = settings.evaluation_duration - episodes
            summary, counts, logged = evaluation.evaluate(runners.pool, seeds, steps)
            custom = MetricsLogger(root=True)
            custom.aggregate(logged)
            results = {"env_runners": custom.compile() | summary | counts}
            results |= old_results.episode_results(summary, counts["num_episodes"])
        self._call_back("on_evaluate_end", metrics_logger=self.metrics, evaluation_metrics=results)
        return results

    def choose_acting(self, is_last: bool = False, episodes: int = 0) -> None:
        """Chooses between greedy play and sampling on `episodes`, or if that is due. Training may be over."""
        choice, steps = self.acting_choice, self.env_steps
        if episodes := episodes or choice.episodes_due(steps, self._loop.counts[EPISODES], is_last):
            runners = self.env_runner_group if is_last else self._evaluating_runners()
            choice.choose(runners.pool, episodes, steps, is_last)
            self._share_weights()

    def get_module(self, module_id: str | None = None) -> RLModule:
        """A copy of a group's acting RLModule. With one group, the name may be left out."""
        module = module_spec(self.config, self.team, self._settings, inference_only=True).build()
        module.set_state(self._acting_weights())
        return module.get(next(iter(module.keys())) if module_id is None else module_id)

    def set_weights(self, weights: Weights) -> None:
        """Gives the learners and the runners these weights, by group."""
        self._deployment.learners.set_state({"rl_module": weights})
        self._share_weights()

    def get_state(self, *_: object, **__: object) -> StateDict:
        """All that training needs to go on."""
        return self._state_with(self._deployment.learners.get_state())

    def set_state(self, state: StateDict) -> None:
        """Goes on from what `get_state` returned."""
        self._deployment.learners.set_state(state["learner_group"]["learner"])
        self._loop.set_state(state)
        if progress := state.get("progress"):
            self._set_progress(progress["training_iteration"], progress["time_total_s"])
        self._share_weights()

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        """`save_to_path`, as Tune calls it."""
        self.save_to_path(checkpoint_dir)

    def load_checkpoint(self, checkpoint_dir: str | Checkpoint) -> None:
        """`restore_from_path`, as Tune calls it. The callbacks hear of it."""
        self.restore_from_path(checkpoint_dir)
        if self._trial:
            self._trial.note_restored(checkpoint_dir)
        self._call_back("on_checkpoint_loaded")

    def save_to_path(self, path: str | Path | None = None) -> str:
        """Writes a checkpoint, and returns its folder."""
        folder = Path(path or tempfile.mkdtemp(prefix="marl-checkpoint-")).resolve()
        with self._snapshot({}) as snapshot:
            snapshot.write(folder)
        try:
            self.choose_acting()
        except Exception as error:  # the checkpoint is whole, and `marl eval` can choose for it
            logger.warning(f"Greedy play and sampling could not be compared. {cause_of(error)}")
        checkpoint.keep_acting(folder, self.acting_choice.saved)
        return str(folder)

    @contextmanager
    def _snapshot(self, progress: checkpoint.RunProgress) -> Iterator[checkpoint.Snapshot]:
        """A checkpoint of this moment. Training may go on while it is written."""
        fixed = self._deployment.spec.policies
        kinds = {
            name: {"actor": each.kind, "network": each.network, "acting": each.acting}
            for name, each in fixed.items()
        }
        manifest = {
            "algorithm": self.name,
            "actor": self.config.parts.actor,
            "acting": self.acting_choice.saved,
            "script_parts": part_names(self.config),
            "team": self.team.to_json(),
            "network": checkpoint.plain(self._settings.architecture()),
            "fixed": kinds,
            "settings": checkpoint.plain(named_code(self._settings.to_json())),
            "run": progress,
            "vision_models": self._deployment.vision.to_json(),
        }
        policy = self._acting_weights() | self._fixed_weights()
        with self._deployment.learners.snapshot() as learner:
            parts = {"policy": policy, "training": self._state_with(learner)}
            if self._pushed:
                parts["perception"] = {
                    name: np.frombuffer(each, np.uint8) for name, each in self._pushed.items()
                }
            yield checkpoint.Snapshot(manifest, parts)

    def restore_from_path(self, path: str | Path | Checkpoint) -> None:
        """Goes on from a checkpoint."""
        saved = self._open(path, "training")
        state = saved.read("training")
        if self._take_vision(saved, "training"):
            state.pop("unlearned", None)
            state["learner_group"]["learner"].pop("replay", None)
        self.acting_choice.take(saved.manifest.get("acting"), saved.env_steps)
        self.set_state(state)

    def restore_policy(self, path: str | Path | Checkpoint) -> None:
        """Takes a checkpoint's acting weights alone."""
        saved = self._open(path)
        weights = saved.read("policy")
        self.acting_choice.take(saved.manifest.get("acting"), 1)  # any training makes it stale
        if self.config.in_evaluation:  # exploration is then as it was at that point
            self._loop.counts[STEPS] = saved.env_steps
        self._take_vision(saved, "policy")
        self.set_weights({name: weights[name] for name in self.spaces})

    def start_from(self, path: str | Path | Checkpoint) -> None:
        """Takes its acting weights, and of the same algorithm and team its critic or mixer too."""
        self.restore_policy(saved := self._open(path))
        manifest, mixer = saved.manifest, checkpoint.plain(named_code(self._settings.to_json()).get("mixer"))
        is_alike = saved.team == self.team and not saved.network_differences(self._settings.architecture())
        learns_alike = manifest["algorithm"] == self.name and manifest["settings"].get("mixer") == mixer
        if is_alike and learns_alike and "training" in manifest["parts"]:
            self.set_weights(saved.read("training")["learner_group"]["learner"]["rl_module"])

    @classmethod
    def from_checkpoint(cls, path: str | Path | TuneCheckpoint, **settings: object) -> Self:
        """Builds the saved algorithm again, with any `settings` changed. It warns of code that is lost."""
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
        """Ends every process."""
        self._undo.close()

    def _evaluating_runners(self) -> RunnerGroup:
        own = self.eval_env_runner_group
        return self.env_runner_group if own is None or own.pool.is_stranded() else own

    def _state_with(self, learner: StateDict) -> StateDict:
        state, (iteration, seconds) = self._loop.get_state(), self._get_progress()
        state["progress"] |= {"training_iteration": iteration, "time_total_s": seconds}
        return state | {"learner_group": {"learner": learner}}

    def _open(self, path: str | Path | Checkpoint, *needed: str) -> Checkpoint:
        saved = path if isinstance(path, Checkpoint) else Checkpoint(path, *needed)
        saved = with_more_rows(saved, self.config, self._settings, self.team)
        kind = PolicyKind(actor=self.config.parts.actor, network=self._settings.architecture())
        saved.check_fits(self.name, kind, self.team, list(self.spaces), whole=bool(needed))
        return saved

    def _fixed_weights(self) -> Weights:
        return {name: each.weights for name, each in self._deployment.spec.policies.items()}

    def _acting_weights(self) -> Weights:
        return self._deployment.learners.get_state(components="rl_module", inference_only=True)["rl_module"]

    def _share_weights(self) -> None:
        with self._loop.split.timing("transfer"):
            weights, version = self._acting_weights(), self._loop.counts[VERSION]
            state: PolicyState = {"rl_module": weights, "version": version, STEPS: self.env_steps}
            state["stage"], state["acting"] = self._loop.stage, self.acting_choice.in_evaluation
            if self._loop.opponents:
                state["opponents"] = self._loop.opponents.offer(weights, self.env_steps)
            for group in self._deployment.groups:
                group.pool.share({"weights": state})

    def _share_perception(self, weights: dict[str, bytes]) -> None:
        self._pushed |= weights
        self._deployment.vision.push(weights)
        for group in self._deployment.groups:
            if weights:
                group.pool.share({"perception": dict(self._pushed)})
            if not group.pool.is_stranded():
                group.pool.each(methodcaller("models"))  # so that the pins are of this moment

    def _take_vision(self, saved: Checkpoint, purpose: Purpose) -> bool:
        """Holds the envs to a checkpoint's vision weights. Returns whether its samples are of no use now."""
        self._deployment.vision.forget_checkpoint()
        self._share_perception(saved.pushed())
        self._check_opponents_vision()
        return self._hold_vision_to(saved, purpose)

    def _check_opponents_vision(self) -> None:
        """Not at set-up, since a checkpoint may yet bring pushed weights."""
        while self._unchecked_opponents:
            self._hold_vision_to(self._unchecked_opponents[-1], "opponent")
            self._unchecked_opponents.pop()

    def _hold_vision_to(self, saved: Checkpoint, purpose: Purpose) -> bool:
        settings = checkpoint.plain(named_code(self._settings.to_json()))
        return self._deployment.vision.hold_to(saved, settings, purpose)

    def _drop_replay(self) -> bool:
        return any(self._deployment.learners.each(methodcaller("drop_replay")))

    def _call_back(self, event: str, **keywords: object) -> None:
        functions = getattr(self.config, f"callbacks_{event}")
        make_callback(event, self.callbacks, functions, kwargs={"algorithm": self, **keywords})

"""Every use of Ray's internals, each with its reason. Ray is held to one minor version because of these.

The classes are mixed into subclasses of RLlib's, so that this module loads neither RLlib nor torch. Tune is
imported late, since importing it calls `hook_into_tune`.
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest import mock

import ray
from ray._common.utils import get_system_memory
from ray._private import ray_constants, worker
from ray._private.utils import get_used_memory
from ray.job_config import JobConfig
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

if TYPE_CHECKING:
    from ray.tune import Trainable as Mixin  # so that mypy allows the attributes of RLlib's classes
else:
    Mixin = object

TuneDict = dict[str, Any]  # a config or an experiment, as Tune holds it
_print_worker_lines, _ensure_token = worker.print_to_stdstream, worker.ensure_token_if_auth_enabled


def in_worker() -> bool:
    """Whether this process is one of Ray's workers, and not a driver."""
    return ray.is_initialized() and ray.get_runtime_context().worker.mode == ray.WORKER_MODE


def gpus_of_workers_node() -> list[str]:
    """In a worker, the CUDA_VISIBLE_DEVICES with which its node was started, if any."""
    known = worker.global_worker.original_visible_accelerator_ids if in_worker() else {}
    return list(known.get("GPU") or [])


def memory_share_used() -> float:
    """The share of this node's memory that is in use, as Ray's memory monitor reads it."""
    return get_used_memory() / get_system_memory()


def job_importing_from(folders: list[str]) -> JobConfig:
    """A job whose workers import from `folders` at once: callbacks are unpickled before our set-up runs."""
    return JobConfig(_py_driver_sys_path=folders)


@contextmanager
def loopback_only() -> Iterator[None]:
    """Makes `ray.init` keep every socket on loopback, and its workers at the usual priority.

    Ray's processes read the variables; this one read the first when it imported Ray. The API server starts
    even with no dashboard, and asks the clouds' metadata addresses where it runs.
    """
    variables = {ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0", "RAY_USAGE_STATS_ENABLED": "0"}
    variables["RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO"] = (
        "1"  # or a worker with no share starts out with every card
    )
    # At Ray's own 15, runners and their simulators would starve beside any other work.
    variables["RAY_worker_niceness"] = os.environ.get("RAY_worker_niceness", "0")  # noqa: SIM112 (Ray's name)
    with (
        mock.patch.dict(os.environ, variables),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        mock.patch("ray._private.node.Node.start_api_server"),
        mock.patch.object(worker, "ensure_token_if_auth_enabled", _ensure_token_quietly),
    ):
        yield


def _ensure_token_quietly(*arguments: Any, **options: Any) -> None:
    """Ray's C++ announces a user's first token, before its logging is set up."""
    with open(os.devnull, "w") as nowhere, ExitStack() as undo:
        for stream in (1, 2):
            undo.callback(os.close, kept := os.dup(stream))
            undo.callback(os.dup2, kept, stream)
            os.dup2(nowhere.fileno(), stream)
        _ensure_token(*arguments, **options)


def few_connection_tries() -> AbstractContextManager[object]:
    """Makes `ray.init` give up on a silent address after about a minute, and not after ten."""
    tries = int(os.environ.get("RAY_NUM_REDIS_GET_RETRIES", 2))
    return mock.patch.object(ray_constants, "NUM_REDIS_GET_RETRIES", tries)


def seeding_only() -> AbstractContextManager[object]:
    """Keeps RLlib's seeding, on CPU builds of torch, from a switch that takes a quarter of a runner's start.

    The switch imports torch's compiler. On CUDA builds RLlib leaves it alone.
    """
    return mock.patch("torch.use_deterministic_algorithms")


def filter_worker_output(keeps: Callable[[str], bool]) -> None:
    """Makes the driver print only these of its workers' lines, and none from Ray's own daemons."""

    def show(data: TuneDict, ignore_prefix: bool) -> None:
        if data.get("pid") not in ("raylet", "autoscaler", "gcs_server"):
            _print_worker_lines(data | {"lines": list(filter(keeps, data["lines"]))}, ignore_prefix)

    worker.print_to_stdstream = show


def shut_down_keeping_registry() -> None:
    """Ends Ray. What was registered with Tune lives in it, so that is carried over to the next."""
    from ray.tune.registry import _global_registry as known

    entries = [(*name, known.get(*name)) for name in known._registered if known.contains(*name)]
    ray.shutdown()
    for entry in entries:
        known.register(*entry)


def env_registered_with_tune(name: str) -> Any:
    """The creator that `tune.register_env` was given, or None."""
    from ray.tune.registry import ENV_CREATOR, _global_registry

    return _global_registry.get(ENV_CREATOR, name) if _global_registry.contains(ENV_CREATOR, name) else None


def is_registered_trainable(name: str) -> bool:
    """Whether `tune.register_trainable` has had this name."""
    from ray.tune.registry import _has_trainable

    return _has_trainable(name)


def is_search_space(value: object) -> bool:
    """Whether Tune has yet to choose this value, or a part of it."""
    from ray.tune.search.variant_generator import _has_unresolved_values

    return _has_unresolved_values({"value": value})


def trial_configs(space: TuneDict) -> Iterator[TuneDict]:
    """A config for each point of the grid. None with `sample_from`, whose functions may count their calls."""
    from ray.tune.search import sample, variant_generator

    _, drawn, _ = variant_generator.parse_spec_vars(space)
    if not any(isinstance(domain, sample.Function) for _, domain in drawn):
        # With a generator of its own, so that the user's seeded draws stay the same.
        yield from (config for _, config in variant_generator.generate_variants(space, random_state=0))


def is_called_by_tune() -> bool:
    """Whether the calling function was itself called by `tune.run` or a `Tuner`."""
    return sys._getframe(2).f_globals.get("__name__") in ("ray.tune.impl.tuner_internal", "ray.tune.tune")


def hook_into_tune(register: Callable[[str], bool], prepare: Callable[[TuneDict, bool], None]) -> None:
    """Has Tune offer `register` each unknown trainable's name, and call `prepare` before it starts Ray.

    `prepare` gets each experiment, and whether there is a searcher. Tune passes neither on, so they are read
    from its frame. Wrapping `tune.run` would miss those who have imported it.
    """
    from ray.tune import registry, tune

    is_rllibs, start_ray = registry._has_rllib_trainable, tune._ray_auto_init

    def prepare_and_start_ray(entrypoint: str) -> None:
        arguments = sys._getframe(1).f_locals
        given = arguments.get("experiments", arguments.get("run_or_experiment")) or []
        if isinstance(given, dict):  # run_experiments takes them by name
            given = list(given.values())
        for each in given if isinstance(given, list) else [given]:
            if isinstance(each, tune.Experiment):
                each = each.spec
            elif "experiments" not in arguments:
                each = {"run": each, "config": arguments["config"], "stop": arguments["stop"]}
            prepare(each, arguments.get("search_alg") is not None)
        start_ray(entrypoint)

    registry._has_rllib_trainable = lambda name: register(name) or is_rllibs(name)
    tune._ray_auto_init = prepare_and_start_ray


def preferring(node: str) -> NodeAffinitySchedulingStrategy:
    """Puts an actor on this node, or on another while this one is lost or full."""
    return NodeAffinitySchedulingStrategy(node, soft=True, _spill_on_unavailable=True)


class ConfigInternals(Mixin):
    """For an AlgorithmConfig."""

    BATCH_SIZE_KEY = "_train_batch_size_per_learner"
    PRIVATE_KEYS = ("_learner_class", "_model_config", BATCH_SIZE_KEY)  # behind properties

    def _has_key(self, key: str) -> bool:
        return self._translate_special_keys(key, warn_deprecated=False) in vars(self)

    def _set_key(self, key: str, value: object) -> None:
        setattr(self, "_model_config" if key == "model_config" else key, value)

    def _turn_off_weight_syncing(self) -> None:
        self._dont_auto_sync_env_runner_states = True


def _node_address(ask: Callable[[], str] = ray.util.get_node_ip_address) -> str:
    return ask() if ray.is_initialized() else "127.0.0.1"


class TrialInternals(Mixin):
    """For any Algorithm, ours or RLlib's."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        # With no cluster, Tune would find this machine's address by the route to a public one.
        with mock.patch("ray.util.get_node_ip_address", _node_address):
            super().__init__(*arguments, **options)

    def _trial_folder(self) -> Path | None:
        """A Tune trial's own folder, if this process can see it. `logdir` is then a scratch folder."""
        storage = self._storage
        is_local = storage and storage.storage_filesystem.type_name == "local"
        return Path(storage.trial_fs_path) if is_local and os.path.isdir(storage.trial_fs_path) else None

    def _results_folder(self) -> Path:
        return self._trial_folder() or Path(self.logdir)


class AlgorithmInternals(TrialInternals):
    """For an Algorithm that replaces `setup`, and keeps its own checkpoints."""

    def _set_progress(self, training_iteration: float, time_total_s: float) -> None:
        self._iteration, self._time_total = int(training_iteration), time_total_s

    def _start_timers(self) -> None:
        self._set_up_metrics()

    def _setup_logdir(self) -> None:
        if self.config._log_dir:
            self._logdir = self.config._log_dir
        else:
            super()._setup_logdir()


class StockAlgorithmInternals(TrialInternals):
    """For one of RLlib's own Algorithms, which would import the env's module in the trainer."""

    @staticmethod
    def _get_env_id_and_creator(env: object, config: object) -> tuple[object, None]:
        return env, None


class StockRunnerInternals(Mixin):
    """For a MultiAgentEnvRunner that builds its envs itself."""

    def _note_new_envs(self, policy_device: str) -> list[object]:
        """Returns the callbacks that must hear of them."""
        self._device, self._needs_initial_reset = policy_device, True
        return self._callbacks

"""Every use of Ray's private APIs, each with its reason. These are why Ray is pinned to one minor version.

The classes are mixins for subclasses of RLlib's, so that this module loads neither RLlib nor torch. Tune is
imported inside functions, since importing it calls `hook_into_tune`.
"""

import math
import os
import secrets
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest import mock

import ray
from ray._private import ray_constants, worker
from ray.job_config import JobConfig
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

if TYPE_CHECKING:
    from ray.tune import Trainable as Mixin  # so that mypy allows the attributes of RLlib's classes
else:
    Mixin = object

TuneDict = dict[str, Any]  # a config or an experiment, as Tune holds it
NO_OWN_NODE = "No node info found"  # Ray has no error type for a driver on a machine outside the cluster
_print_worker_lines = worker.print_to_stdstream


def in_worker() -> bool:
    """Whether this process is one of Ray's workers, and not a driver."""
    return ray.is_initialized() and ray.get_runtime_context().worker.mode == ray.WORKER_MODE


def gpus_of_workers_node() -> list[str]:
    """In a worker, the CUDA_VISIBLE_DEVICES with which its node was started, if any."""
    known = worker.global_worker.original_visible_accelerator_ids if in_worker() else {}
    return list(known.get("GPU") or [])


def job_importing_from(folders: list[str]) -> JobConfig:
    """A job config that puts `folders` on workers' import path before any user callback is unpickled."""
    return JobConfig(_py_driver_sys_path=folders)


@contextmanager
def loopback_only() -> Iterator[None]:
    """Makes `ray.init` bind only to loopback, and run its workers at normal priority.

    Ray's child processes read the environment variables. This process read the cluster flag at import, so it
    is patched too. The API server is disabled because it starts even without a dashboard, and queries cloud
    metadata addresses.
    """
    _ensure_token()
    variables = {ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0", "RAY_USAGE_STATS_ENABLED": "0"}
    # Otherwise a worker with no GPU share can see every GPU.
    variables["RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO"] = "1"
    # At Ray's default niceness of 15, any other work would starve runners and their simulators.
    variables["RAY_worker_niceness"] = os.environ.get("RAY_worker_niceness", "0")  # noqa: SIM112 (Ray's name)
    with (
        mock.patch.dict(os.environ, variables),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        mock.patch("ray._private.node.Node.start_api_server"),
    ):
        yield


def _ensure_token() -> None:
    """Gives this process an auth token, without the message that Ray's C++ code prints as it creates one."""
    with open(os.devnull, "w") as nowhere, ExitStack() as undo:
        for stream in (1, 2):
            undo.callback(os.close, kept := os.dup(stream))
            undo.callback(os.dup2, kept, stream)
            os.dup2(nowhere.fileno(), stream)
        try:
            worker.ensure_token_if_auth_enabled()
        except RuntimeError:  # Ray cannot save one in the home folder. Its processes inherit this one.
            os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)


def few_connection_tries() -> AbstractContextManager[object]:
    """Makes `ray.init` give up on an unresponsive address after about a minute instead of ten."""
    tries = int(os.environ.get("RAY_NUM_REDIS_GET_RETRIES", 2))
    return mock.patch.object(ray_constants, "NUM_REDIS_GET_RETRIES", tries)


def seeding_only() -> AbstractContextManager[object]:
    """Stops RLlib's seeding from turning on deterministic algorithms, which it does on CPU builds of torch.

    That call imports torch's compiler, which takes a quarter of a runner's start-up time.
    """
    return mock.patch("torch.use_deterministic_algorithms")


def filter_worker_output(keeps: Callable[[str], bool]) -> None:
    """Makes the driver print only the worker lines that `keeps` accepts, and none from Ray's daemons."""

    def show(data: TuneDict, ignore_prefix: bool) -> None:
        if data.get("pid") not in ("raylet", "autoscaler", "gcs_server"):
            _print_worker_lines(data | {"lines": list(filter(keeps, data["lines"]))}, ignore_prefix)

    worker.print_to_stdstream = show


def shut_down_keeping_registry() -> None:
    """Shuts Ray down, and keeps Tune's registrations, which are stored in Ray, for the next `ray.init`."""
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
    """Whether `name` has been registered with `tune.register_trainable`."""
    from ray.tune.registry import _has_trainable

    return _has_trainable(name)


def is_search_space(value: object) -> bool:
    """Whether the value is, or contains, a Tune search space such as `tune.grid_search`."""
    from ray.tune.search.variant_generator import _has_unresolved_values

    return _has_unresolved_values({"value": value})


def trial_configs(space: TuneDict) -> Iterator[TuneDict]:
    """Yields a config per grid point. Yields none if `sample_from` is used, as it may have side effects."""
    from ray.tune.search import sample, variant_generator

    _, drawn, _ = variant_generator.parse_spec_vars(space)
    if not any(isinstance(domain, sample.Function) for _, domain in drawn):
        # Use a private generator, so that the user's seeded samples do not change.
        yield from (config for _, config in variant_generator.generate_variants(space, random_state=0))


def is_called_by_tune() -> bool:
    """Whether the calling function was itself called by `tune.run` or a `Tuner`."""
    return sys._getframe(2).f_globals.get("__name__") in ("ray.tune.impl.tuner_internal", "ray.tune.tune")


def hook_into_tune(register: Callable[[str], bool], prepare: Callable[[TuneDict, bool], None]) -> None:
    """Makes Tune call `register` for each unknown trainable name, and `prepare` before it starts Ray.

    `prepare` gets each experiment, and whether there is a searcher. Tune passes neither to the hook, so they
    are read from its stack frame. Wrapping `tune.run` would miss code that has already imported it.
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
    """Schedules an actor on `node`, or on another one if that node is down or full."""
    return NodeAffinitySchedulingStrategy(node, soft=True, _spill_on_unavailable=True)


class ConfigInternals(Mixin):
    """A mixin for AlgorithmConfig subclasses that wraps their private attributes."""

    BATCH_SIZE_KEY = "_train_batch_size_per_learner"
    PRIVATE_KEYS = ("_learner_class", "_model_config", BATCH_SIZE_KEY)  # each backs a public property

    def _has_key(self, key: str) -> bool:
        return self._translate_special_keys(key, warn_deprecated=False) in vars(self)

    def _set_key(self, key: str, value: object) -> None:
        setattr(self, "_model_config" if key == "model_config" else key, value)


def _node_address(ask: Callable[[], str] = ray.util.get_node_ip_address) -> str:
    return ask() if ray.is_initialized() else "127.0.0.1"


class TrialInternals(Mixin):
    """A mixin for any Algorithm, marl's or RLlib's, that wraps Tune's private trial state."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        # Without a cluster, Tune would look up a route to a public address to find this machine's IP.
        with (
            mock.patch("ray.util.get_node_ip_address", _node_address),
            # After a slow start Tune would advise `reuse_actors`, which these classes do not support.
            mock.patch("ray.tune.trainable.trainable.SETUP_TIME_THRESHOLD", math.inf),
        ):
            super().__init__(*arguments, **options)

    def _trial_folder(self) -> Path | None:
        """The Tune trial's folder, if it is on a local file system. In a trial, `logdir` is only scratch."""
        storage = self._storage
        is_local = storage and storage.storage_filesystem.type_name == "local"
        return Path(storage.trial_fs_path) if is_local and os.path.isdir(storage.trial_fs_path) else None

    def _has_remote_storage(self) -> bool:
        return bool(self._storage) and self._storage.storage_filesystem.type_name != "local"

    def _results_folder(self) -> Path:
        return self._trial_folder() or Path(self.logdir)


class AlgorithmInternals(TrialInternals):
    """A mixin for an Algorithm that overrides `setup` and writes its own checkpoints."""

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
    """A mixin that stops RLlib's own Algorithms from importing the env's module in the trainer."""

    @staticmethod
    def _get_env_id_and_creator(env: object, config: object) -> tuple[object, None]:
        return env, None


class StockRunnerInternals(Mixin):
    """A mixin for a MultiAgentEnvRunner that builds its envs itself."""

    def _note_new_envs(self, policy_device: str) -> list[object]:
        """Marks the new envs for a reset, sets the policy's device, and returns the callbacks to notify."""
        self._device, self._needs_initial_reset = policy_device, True
        return self._callbacks

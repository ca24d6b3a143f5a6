"""A RunnerPool as RLlib's EnvRunnerGroup."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import methodcaller
from typing import Any

from ray.actor import ActorHandle
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core.learner.learner_group import LearnerGroup
from ray.rllib.env.env_runner_group import EnvRunnerGroup

from marl.cluster.compat import RunnerGroupInternals
from marl.cluster.model_server import ModelServers
from marl.cluster.remote_runners import RemoteRunnerPool
from marl.cluster.scheduling import runner_options
from marl.runs.event_log import EventLog
from marl.sampling.runner import Runner
from marl.sampling.runner_pool import LocalRunnerPool, RunnerPool
from marl.sampling.spec import RunnerSpec


class RunnerGroup(RunnerGroupInternals, EnvRunnerGroup):
    """The runners of one role. With a `spec.assignment` they are in this process, and need no cluster."""

    def __init__(
        self,
        config: AlgorithmConfig,
        spec: RunnerSpec,
        count: int,
        bundle: int,
        servers: ModelServers,
        log: EventLog,
    ) -> None:
        """Under Tune, `bundle` is the first runner's."""
        config, is_local = config.copy(copy_frozen=False), spec.assignment is not None
        config.in_evaluation = spec.in_evaluation
        if not is_local:
            demand = spec.plan.find(spec.role, 1).demand
            config.num_cpus_per_env_runner, config.num_gpus_per_env_runner = demand.cpus, demand.gpus
        super().__init__(is_local, env_creator=spec, config=config, pg_offset=bundle - 1)
        self.pool: RunnerPool
        if is_local:
            create = partial(self.env_runner_cls, config=config, env_creator=spec)
            self.pool = LocalRunnerPool(count, lambda index: create(worker_index=index), log)
        else:

            def launch(index: int) -> ActorHandle:
                options = runner_options(spec.plan, spec.role, index, spec.settings.env_vars)
                return self._launch_actor(index, count, options)

            self.pool = RemoteRunnerPool(count, launch, spec, servers, log)

    @property
    def local_env_runner(self) -> Runner | None:
        """The first runner in this process, if there is one."""
        runners = self.pool.runners if isinstance(self.pool, LocalRunnerPool) else {}
        return next(iter(runners.values()), None)

    def foreach_env_runner(
        self,
        func: Callable[..., object] | str,
        *,
        kwargs: Mapping[str, object] | None = None,
        remote_worker_ids: Sequence[int] | None = None,
        timeout_seconds: float | None = None,
        **_: object,
    ) -> list[Any]:
        """The result of a function, or of a method by name, on each runner."""
        kwargs = kwargs or {}
        function = methodcaller(func, **kwargs) if isinstance(func, str) else partial(func, **kwargs)
        return self.pool.each(function, remote_worker_ids, timeout_seconds)

    def sync_weights(self, *, from_worker_or_learner_group: LearnerGroup, **_: object) -> None:
        """Gives the runners the learners' weights. RLlib's own drops an update while another is in flight."""
        state = from_worker_or_learner_group.get_state(components="learner/rl_module", inference_only=True)
        self.pool.share({"weights": state["learner"]})

    def stop(self) -> None:
        """Closes the envs, and ends the runners."""
        self.pool.stop()
        self._forget_actors()

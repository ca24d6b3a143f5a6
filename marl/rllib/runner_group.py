"""RLlib's EnvRunnerGroup, for remote runners and for runners in this process alike."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from operator import methodcaller
from typing import TYPE_CHECKING, Any
from unittest import mock

import ray
from ray.rllib.env.env_runner_group import EnvRunnerGroup

from marl.cluster.model_server import ModelServers
from marl.cluster.runner_pool import RunnerPool
from marl.envs.specs.groups import Team
from marl.processes import events
from marl.processes.env_vars import actor_options
from marl.rllib.runner import ArrayEnvRunner
from marl.runs.event_log import EventLog
from marl.sampling.spec import RunnerSpec

if TYPE_CHECKING:
    from marl.rllib.config import TeamConfig


class RunnerGroup(EnvRunnerGroup):
    """With a `briefing.holding` the runners live in this process, and nothing touches a Ray cluster."""

    def __init__(
        self,
        config: "TeamConfig",
        spec: RunnerSpec,
        count: int,
        first_bundle: int,
        servers: ModelServers,
        event_log: EventLog,
    ) -> None:
        self._here: dict[int, ArrayEnvRunner] = {}
        self._pool: RunnerPool | None = None
        self._event_log, self.size = event_log, max(count, 1)
        config = config.copy(copy_frozen=False)
        if spec.assignment is None:
            demand = spec.plan.find(spec.role, 1).demand
            config.num_cpus_per_env_runner, config.num_gpus_per_env_runner = demand.cpus, demand.gpus
        # The constructor's one use of Ray is a `put`, which would start a cluster.
        with mock.patch.object(ray, "put") if spec.assignment else nullcontext():
            super().__init__(env_creator=spec, config=config, pg_offset=first_bundle - 1, _setup=False)
        self._ds_shards = None
        self._remote_args |= actor_options(config.settings().env_vars)
        if spec.assignment is None:
            self._pool = RunnerPool(count, self._launch, spec, servers, event_log, config.max_restarts)
        else:  # numbered as they would be remotely, so that a seed gives the same run
            for index in range(min(count, 1), count + 1):
                self._here[index] = self.env_runner_cls(config=config, env_creator=spec, worker_index=index)

    @property
    def local_env_runner(self) -> ArrayEnvRunner | None:
        return next(iter(self._here.values()), None)

    @property
    def is_remote(self) -> bool:
        return self._pool is not None

    @property
    def arrivals(self) -> int:
        """Grows whenever a runner joins."""
        return self._pool.arrivals if self._pool else 0

    def wait_until_scheduled(self) -> None:
        if self._pool:
            self._pool.wait_until("building", "up")

    def build_envs(self) -> list[Team]:
        if not self._pool:
            return [team for teams in self.foreach_env_runner("make_env") for team in teams]
        self._pool.wait_until("up")
        return [team for handle in self._pool.handles for team in handle.teams]

    def share(self, **state: Any) -> None:
        """`weights`, or pushed `perception` weights. Every runner has them before it next does anything."""
        if self._pool:
            self._pool.share(state)
        for runner in self._here.values():
            runner.take_shared(state)

    @property
    def up(self) -> list[int]:
        return [handle.index for handle in self._pool.up] if self._pool else list(self._here)

    def is_stranded(self) -> bool:
        return self._pool is not None and self._pool.is_stranded()

    def ready(self, patient: bool = True) -> list[int]:
        """The indices of the runners that can be called. `patient` waits for replacements."""
        return self._pool.ready(patient) if self._pool else list(self._here)

    def call(
        self,
        calls: Mapping[int, Callable[[Any], Any]],
        timeout_s: float | None = None,
        meanwhile: Callable[[], object] = bool,
    ) -> dict[int, Any]:
        """By runner. An exception is raised here as itself; a runner that is lost is left out."""
        if self._pool:
            return self._pool.call(calls, timeout_s, meanwhile)
        try:
            meanwhile()
            return {index: function(self._here[index]) for index, function in calls.items()}
        finally:
            self._event_log.record(events.drain())

    def deal(self, work: Callable[[Any, list[int]], Any], seeds: Sequence[int]) -> list[Any]:
        """Shares the seeds out, and again those of a runner that is lost."""
        results: list[Any] = []
        while seeds:
            ready = self.ready()
            shares = {index: list(seeds[place :: len(ready)]) for place, index in enumerate(ready)}
            answers = self.call({index: partial(_work_on, work, share) for index, share in shares.items()})
            results += answers.values()
            seeds = [seed for index, share in shares.items() if index not in answers for seed in share]
        return results

    def foreach_env_runner(
        self,
        func: Callable[..., Any] | str,
        *,
        kwargs: Mapping[str, Any] | None = None,
        remote_worker_ids: Sequence[int] | None = None,
        timeout_seconds: float | None = None,
        **_: Any,
    ) -> list[Any]:
        kwargs = kwargs or {}
        function = methodcaller(func, **kwargs) if isinstance(func, str) else partial(func, **kwargs)
        while True:
            chosen = [
                index for index in self.ready() if remote_worker_ids is None or index in remote_worker_ids
            ]
            answers = self.call(dict.fromkeys(chosen, function), timeout_seconds)
            if answers or timeout_seconds or not chosen:
                return list(answers.values())

    def sync_weights(self, *, from_worker_or_learner_group: Any, **_: Any) -> None:
        """RLlib's own drops an update while another is in flight."""
        state = from_worker_or_learner_group.get_state(components="learner/rl_module", inference_only=True)
        self.share(weights=state["learner"])

    def stop(self) -> None:
        if self._pool:
            self._pool.stop()
            self._worker_manager.actors().clear()
        while self._here:
            self._here.popitem()[1].stop()

    def _launch(self, index: int) -> Any:
        actor = self._make_worker(
            env_creator=self._env_creator,
            validate_env=None,
            worker_index=index,
            num_workers=self.size,
            config=self._remote_config_obj_ref,
        )
        if index in (actors := self._worker_manager.actors()):  # RLlib's own books, for its other methods
            actors[index] = actor
        else:
            self._worker_manager.add_actors([actor])
        return actor


def _work_on(work: Callable[[Any, list[int]], Any], seeds: list[int], runner: ArrayEnvRunner) -> Any:
    return work(runner, seeds)

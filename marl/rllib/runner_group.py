"""RLlib's EnvRunnerGroup, for remote runners and for runners in this process alike."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any
from unittest import mock

import ray
from ray.rllib.env.env_runner_group import EnvRunnerGroup

from marl.errors import EnvError, PlacementError
from marl.rllib.failure import unwrap
from marl.rllib.runner import ArrayEnvRunner
from marl.rllib.runner_envs import Briefing
from marl.rllib.site import SCHEDULING_TIMEOUT_S

if TYPE_CHECKING:
    from marl.rllib.config import TeamConfig

logger = logging.getLogger("marl")
STOP_TIMEOUT_S = 30


class RunnerGroup(EnvRunnerGroup):
    """With a `briefing.holding` the runners live in this process, and nothing touches a Ray cluster."""

    def __init__(self, config: "TeamConfig", briefing: Briefing, count: int, first_bundle: int) -> None:
        self._here: list[ArrayEnvRunner] = []
        config = config.copy(copy_frozen=False)
        if briefing.holding is None:
            demand = briefing.plan.find(briefing.role, 1).demand
            config.num_cpus_per_env_runner, config.num_gpus_per_env_runner = demand.cpus, demand.gpus
        # The constructor's one use of Ray is a `put`, which would start a cluster.
        with mock.patch.object(ray, "put") if briefing.holding else nullcontext():
            super().__init__(env_creator=briefing, config=config, pg_offset=first_bundle - 1, _setup=False)
        self._ds_shards = None
        if briefing.holding is None:
            self.add_workers(count)
        else:  # numbered as they would be remotely, so that a seed gives the same run
            self._here = [
                self.env_runner_cls(config=config, env_creator=briefing, worker_index=index)
                for index in range(min(count, 1), count + 1)
            ]

    @property
    def local_env_runner(self) -> ArrayEnvRunner | None:
        return self._here[0] if self._here else None

    @property
    def indices(self) -> list[int]:
        return [runner.worker_index for runner in self._here] or list(
            range(1, self.num_remote_env_runners() + 1)
        )

    def wait_until_scheduled(self) -> None:
        answers = self.foreach_env_runner(lambda runner: None, timeout_seconds=SCHEDULING_TIMEOUT_S)
        if missing := len(self.indices) - len(answers):
            raise PlacementError(
                f"Ray did not start {missing} of the runners in {SCHEDULING_TIMEOUT_S} s. "
                "Others in the cluster "
                f"may hold parts of the cards. Free: {ray.available_resources()}."
            )

    def foreach_env_runner(
        self, func: Callable[..., Any] | str, *, kwargs: Any = None, **options: Any
    ) -> list[Any]:
        """A runner's exception is raised here as itself, and a dead runner is an error, never skipped."""
        if isinstance(func, str):
            name = func

            def func(runner: ArrayEnvRunner, **keywords: Any) -> Any:
                return getattr(runner, name)(**keywords)

        if self._here:
            return [func(runner, **(kwargs or {})) for runner in self._here]
        options |= {"healthy_only": False, "local_env_runner": False}
        try:
            return unwrap(super().foreach_env_runner(func, kwargs=kwargs, **options))
        except ray.exceptions.RayActorError as error:
            raise EnvError(
                "A runner's process died. Native code in an env or a model may have crashed, or the machine "
                f"ran out of memory. Ray says: {str(error).strip().splitlines()[-1][:400]}"
            ) from error

    def sync_weights(self, *, from_worker_or_learner_group: Any, **_: Any) -> None:
        """Waits for the runners: RLlib's own drops an update while another is in flight."""
        state = from_worker_or_learner_group.get_state(components="learner/rl_module", inference_only=True)
        self.foreach_env_runner("set_state", kwargs={"state": state["learner"]})

    def stop(self) -> None:
        try:
            if self._here or ray.is_initialized():
                self.foreach_env_runner("stop", timeout_seconds=STOP_TIMEOUT_S)
        except EnvError:  # a dead runner's simulators are the reaper's
            logger.debug("A runner was dead already.", exc_info=True)
        finally:
            self._here = []
            if ray.is_initialized():
                self._worker_manager.clear()

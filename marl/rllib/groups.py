"""The trainer's pools as RLlib's EnvRunnerGroup and LearnerGroup.

Neither calls RLlib's constructor, which would start actors of its own.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from operator import methodcaller
from typing import Any

from ray.rllib.core.learner.learner_group import LearnerGroup
from ray.rllib.env.env_runner_group import EnvRunnerGroup
from ray.rllib.utils.actor_manager import RemoteCallResults, ResultOrError

from marl.learning.learner import State
from marl.learning.learner_pool import LearnerPool
from marl.sampling.opponents import Weights
from marl.sampling.runner import Runner
from marl.sampling.runner_pool import LocalRunnerPool, RunnerPool


class RunnerGroup(EnvRunnerGroup):
    """The runners of one role: training or evaluation."""

    def __init__(self, pool: RunnerPool) -> None:
        self.pool = pool

    @property
    def local_env_runner(self) -> Runner | None:
        """The first runner in this process, if there is one."""
        runners = self.pool.runners if isinstance(self.pool, LocalRunnerPool) else {}
        return next(iter(runners.values()), None)

    def healthy_env_runner_ids(self) -> list[int]:
        return self.pool.up if self.pool.is_remote else []

    def num_remote_env_runners(self) -> int:
        return self.pool.size if self.pool.is_remote else 0

    def num_healthy_remote_env_runners(self) -> int:
        return len(self.healthy_env_runner_ids())

    def num_healthy_env_runners(self) -> int:
        return len(self.pool.up)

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

    def sync_weights(self, *, from_worker_or_learner_group: "Learners", **_: object) -> None:
        """Gives the runners the learners' weights."""
        self.pool.share({"weights": {"rl_module": from_worker_or_learner_group.pool.acting_weights()}})

    def stop(self) -> None:
        """Closes the envs, and ends the runners."""
        self.pool.stop()


class Learners(LearnerGroup):
    """The learners of a run."""

    def __init__(self, pool: LearnerPool) -> None:
        self.pool = pool

    def __len__(self) -> int:
        return len(self.pool.each(id)) if self.is_remote else 0

    def __del__(self) -> None:
        """Does nothing, since the trainer ends the learners."""

    @property
    def is_remote(self) -> bool:
        """Whether the learners are Ray actors."""
        return self.pool.local is None

    def foreach_learner(self, func: Callable[..., object], **kwargs: object) -> RemoteCallResults:
        """The function's result on each learner."""
        results = RemoteCallResults()
        for rank, result in enumerate(self.pool.each(partial(func, **kwargs))):
            results.add_result(rank, ResultOrError(result=result), None)
        return results

    def get_state(self, *_: object, inference_only: bool = False, **__: object) -> State:
        return {"learner": self.pool.first(methodcaller("get_state", inference_only=inference_only))}

    def set_state(self, state: State) -> None:
        self.pool.set_state(state["learner"])

    def get_weights(self, module_ids: Collection[str] | None = None) -> Weights:
        weights = self.pool.first(lambda learner: learner.module.get_state())
        return {name: weights[name] for name in module_ids or weights}

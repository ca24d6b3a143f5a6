"""Starting the learners, and starting them again when one is lost."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from operator import methodcaller
from typing import TYPE_CHECKING, Any, TypeVar
from unittest import mock

import numpy as np
import ray
from ray.rllib.core.learner import learner_group
from ray.train.backend import BackendConfig

from marl.cluster.failure import attempt, unwrap
from marl.cluster.startup import in_worker
from marl.devices.plan import Plan
from marl.envs.specs.groups import Team
from marl.errors import EnvError
from marl.rllib.learner import TeamLearner
from marl.runs.event_log import EventLog
from marl.sampling.rollout import Rollout

if TYPE_CHECKING:
    from marl.rllib.config import TeamConfig

T = TypeVar("T")
COPY_EVERY_S = 10


class Learners:
    """Every learner holds the whole state, so any survivor can seed the next group."""

    def __init__(self, config: "TeamConfig", plan: Plan, team: Team, event_log: EventLog) -> None:
        self._settings = settings = config.settings()
        self._config = config = config.copy(copy_frozen=False)
        config.learner_config_dict = {"plan": plan, "seed": np.random.SeedSequence(settings.seed).entropy}
        config.num_cpus_per_learner = settings.num_cpus_per_learner
        self._team, self._event_log, self._failures = team, event_log, 0
        self._copy: dict[str, Any] = {}  # without replay, for when no learner survives
        self._start(0 if settings.local else settings.num_learners)
        self._take_copy()

    def update(self, rollout: Rollout, timesteps: dict[str, int]) -> dict[str, Any]:
        """The first learner's statistics."""
        if self.group.is_local:
            return self.group.update(batches=[rollout], timesteps=timesteps)[0]
        shared = ray.put(rollout)
        results = self.each(lambda learner: learner.learn_from(ray.get(shared), timesteps), again=False)
        self._failures *= not results
        if time.monotonic() - self._copied_at > COPY_EVERY_S:
            self._take_copy()
        return results[0] if results else {}

    def get_state(self, **options: Any) -> dict[str, Any]:
        return self.each(lambda learner: learner.get_state(**options), first_only=True)[0]

    def set_state(self, state: dict[str, Any]) -> None:
        self.each(lambda learner: learner.set_state(state))
        self._take_copy()

    def each(self, function: Callable[[Any], T], first_only: bool = False, again: bool = True) -> list[T]:
        """If a learner is lost, they are all replaced; with `again`, the new ones then get the call."""
        if self.group.is_local:
            return [function(self.group._learner)]
        while True:
            answers = _ask(self.group._workers[: 1 if first_only else None], function)
            if not any(isinstance(answer, ray.exceptions.RayError) for answer in answers):
                return unwrap(answers)
            self._replace()
            if not again:
                return []

    def stop(self) -> None:
        if self.group.is_local:
            self.group.shutdown()
        elif ray.is_initialized():
            for actor in self.group._workers:  # a graceful end would wait for one that is stuck
                ray.kill(actor)
            with suppress(Exception):
                self.group._backend_executor.shutdown(graceful_termination=False)
        self.group._is_shut_down = True

    def _take_copy(self) -> None:
        if not self.group.is_local:
            self._copy = self.get_state(not_components="replay")
        self._copied_at = time.monotonic()

    def _start(self, count: int) -> None:
        self._config.num_learners = count
        spec = self._config.module_spec(self._team, inference_only=False)
        # Ray Train's process group listens on every interface, and needs real GPUs where there is a share.
        with mock.patch.object(learner_group, "_get_backend_config", lambda _: BackendConfig()):
            self.group = self._config.build_learner_group(rl_module_spec=spec)
        if count > 1:
            (meeting,) = self.each(TeamLearner.open_meeting, first_only=True)
            self.each(lambda learner: learner.join_meeting(*meeting))

    def _replace(self) -> None:
        self._failures += 1
        if self._failures > self._settings.max_restarts:
            raise EnvError(
                f"A learner's process died, {self._failures} times in a row with no update between. Its node "
                "may be short of memory: see replay_memory_mb."
            )
        states = (_ask([actor], lambda learner: learner.get_state())[0] for actor in self.group._workers)
        state = next((each for each in states if isinstance(each, dict)), None)
        if state:
            self._copy = {key: part for key, part in state.items() if key != "replay"}
        self.stop()
        self._start(count := self._room())
        self.each(methodcaller("set_state", state or self._copy), again=False)
        source = "a survivor's state" if state else "a recent copy of their weights, with no replay"
        who = f"{count} of {self._settings.num_learners} go" if count else "None fits, so the trainer goes"
        message = f"A learner was lost. {who} on from {source}."
        self._event_log.note("learner_restart", message)

    def _room(self) -> int:
        """How many fit now; a node may be gone, or waiting runners may have taken the room."""
        settings, deadline = self._settings, time.monotonic() + 5
        shares = {"CPU": settings.num_cpus_per_learner, "GPU": settings.num_gpus_per_learner}
        while not in_worker():  # a Tune trial's are reserved
            free = ray.available_resources()
            fitting = [int(free.get(kind, 0) / share + 1e-6) for kind, share in shares.items() if share]
            count = min([settings.num_learners, *fitting])
            if count == settings.num_learners or time.monotonic() > deadline:
                return count
            time.sleep(0.2)
        return settings.num_learners


def _ask(actors: list[Any], function: Callable[[Any], Any]) -> list[Any]:
    """Each one's result, its Failure, or Ray's error if it is lost."""
    answers = []
    calls = [actor.apply.options(enable_task_events=False) for actor in actors]  # Ray's record would grow
    for pending in [call.remote(partial(attempt, function)) for call in calls]:
        try:
            answers.append(ray.get(pending))
        except ray.exceptions.RayError as error:
            answers.append(error)
    return answers

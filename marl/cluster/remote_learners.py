"""Starting the learners, and starting them again when one is lost."""

import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from operator import methodcaller
from typing import TypeVar

import numpy as np
import ray
from ray.actor import ActorHandle
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.utils.typing import StateDict
from ray.util.placement_group import PlacementGroup

from marl.cluster import compat, scheduling
from marl.cluster.failure import Failure, attempt, unwrap
from marl.config.settings import Settings
from marl.devices.plan import Plan
from marl.envs.specs.groups import Team
from marl.errors import EnvError, PlacementError
from marl.learning.learner import TeamLearner
from marl.rllib.module_spec import module_spec
from marl.runs.event_log import EventLog
from marl.runs.tensor_file import Streamed
from marl.sampling.rollout import Rollout
from marl.training.loop import Statistics

T = TypeVar("T")
COPY_EVERY_S = 10
FREEING_S = 5  # for Ray to take back what lost learners held


class Learners:
    """RLlib's LearnerGroup, kept alive. Every learner holds the whole state, so a survivor can seed more."""

    def __init__(
        self, config: AlgorithmConfig, settings: Settings, plan: Plan, team: Team, log: EventLog
    ) -> None:
        self._settings, self._plan, self._log, self._failures = settings, plan, log, 0
        self._config = config = config.copy(copy_frozen=False)
        seed = np.random.SeedSequence(settings.seed).entropy
        config.learner_config_dict = {"settings": settings, "plan": plan, "seed": seed}
        config.num_cpus_per_learner = settings.num_cpus_per_learner
        self._spec = module_spec(config, team, settings, inference_only=False)
        self._copy: StateDict = {}  # without replay, for when no learner survives
        self._room: PlacementGroup | None = None
        count = 0 if settings.local else settings.num_learners
        if not self._reserve(count, scheduling.SCHEDULING_TIMEOUT_S):
            raise PlacementError(
                f"Ray found no room for {count} learners in {scheduling.SCHEDULING_TIMEOUT_S} s. A node "
                f"may be lost, or others may hold parts of the cards. Free: {ray.available_resources()}."
            )
        try:
            self._start(count)
        except BaseException:
            scheduling.release(self._room)
            raise
        self._take_copy()

    def update(self, rollout: Rollout, timesteps: dict[str, int]) -> Statistics:
        """Learns from the rollout. Returns the first learner's statistics, or none if one was lost."""
        if self.group.is_local:
            return self.group.update(batches=[rollout], timesteps=timesteps)[0]
        shared = ray.put(rollout)
        results = self.each(lambda learner: learner.learn_from(ray.get(shared), timesteps), again=False)
        if results:
            self._failures = 0
        if time.monotonic() - self._copied_at > COPY_EVERY_S:
            self._take_copy()
        return results[0] if results else {}

    def get_state(self, **options: object) -> StateDict:
        """The first learner's state."""
        return self.each(methodcaller("get_state", **options), first_only=True)[0]

    @contextmanager
    def snapshot(self) -> Iterator[StateDict]:
        """The first learner's state, whose replay another thread may read in pieces during learning."""
        key = uuid.uuid4().hex
        ((state, layouts),) = self.each(methodcaller("snapshot", key), first_only=True)
        learner, is_local = compat.learners_of(self.group)[0], self.group.is_local

        def ask(function: Callable[[TeamLearner], T]) -> T:
            results = [function(learner)] if is_local else _call([learner], function)
            if results is None:
                raise OSError("The learner was lost while its replay was being saved.")
            return unwrap(results[0])

        def pieces(group: str, column: str) -> Iterator[np.ndarray]:
            while (piece := ask(methodcaller("read_snapshot", key, group, column))) is not None:
                yield piece

        if layouts:
            state["replay"] = {
                group: {
                    name: Streamed(shape, dtype, pieces(group, name)) for name, (shape, dtype) in each.items()
                }
                for group, each in layouts.items()
            }
        try:
            yield state
        finally:
            with suppress(OSError):
                ask(methodcaller("drop_snapshot", key))

    def set_state(self, state: StateDict) -> None:
        """Gives every learner whichever parts `state` has."""
        self.each(methodcaller("set_state", state))
        self._take_copy()

    def each(
        self, function: Callable[[TeamLearner], T], first_only: bool = False, again: bool = True
    ) -> list[T]:
        """The function's results. If a learner is lost all are replaced, and with `again` get the call."""
        if self.group.is_local:
            return list(map(function, compat.learners_of(self.group)))
        while True:
            results = _call(compat.learners_of(self.group)[: 1 if first_only else None], function)
            if results is not None:
                return [unwrap(result) for result in results]
            self._replace()
            if not again:
                return []

    def stop(self) -> None:
        """Ends them all."""
        compat.kill_learners(self.group)
        scheduling.release(self._room)
        self._room = None

    def _take_copy(self) -> None:
        if not self.group.is_local:
            self._copy = self.get_state(not_components="replay")
        self._copied_at = time.monotonic()

    def _start(self, count: int) -> None:
        self._config.num_learners = count
        options = scheduling.learner_options(self._plan)
        self.group = compat.build_learner_group(self._config, self._spec, self._room, options)
        if count > 1:
            (address,) = self.each(methodcaller("open_rendezvous"), first_only=True)
            self.each(methodcaller("join_rendezvous", *address))

    def _replace(self) -> None:
        self._failures += 1
        if self._failures > self._settings.max_restarts:
            raise EnvError(
                f"A learner's process died, {self._failures} times in a row with no update between. Its node "
                "may be short of memory: see replay_memory_mb."
            )
        states = (_call([actor], methodcaller("get_state")) for actor in compat.learners_of(self.group))
        state = next((each[0] for each in states if each and isinstance(each[0], dict)), None)
        if state:
            self._copy = {key: part for key, part in state.items() if key != "replay"}
        self.stop()
        # A node may be gone, or waiting runners may have taken the room.
        count = next(n for n in range(self._settings.num_learners, -1, -1) if self._reserve(n, FREEING_S))
        self._start(count)
        self.each(methodcaller("set_state", state or self._copy), again=False)
        source = "a survivor's state" if state else "a recent copy of their weights, with no replay"
        who = f"{count} of {self._settings.num_learners} go" if count else "None fits, so the trainer goes"
        self._log.note("learner_restart", f"A learner was lost. {who} on from {source}.")

    def _reserve(self, count: int, patience_s: float) -> bool:
        """Whether there is room for so many. Ray Train would wait for it for ever."""
        bundle = {"CPU": self._settings.num_cpus_per_learner, "GPU": self._settings.num_gpus_per_learner}
        if not count or not any(bundle.values()):
            return True
        if trials := ray.util.get_current_placement_group():  # Tune has reserved it, but a node may be gone
            return trials.wait(patience_s)
        self._room = scheduling.reserve([bundle] * count, patience_s)
        return self._room is not None


def _call(actors: list[ActorHandle], function: Callable[[TeamLearner], T]) -> list[T | Failure] | None:
    """Each one's result, once all have ended the call. None if any is lost."""
    results, lost = [], False
    calls = [actor.apply.options(enable_task_events=False) for actor in actors]  # Ray's record would grow
    for pending in [call.remote(partial(attempt, function)) for call in calls]:
        try:
            results.append(ray.get(pending))
        except ray.exceptions.RayError:
            lost = True
    return None if lost else results

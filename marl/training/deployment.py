"""A run's processes, started in the plan's order and stopped together.

Ray is imported only if the settings ask for remote processes, or this process is one of its workers.
"""

import json
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from operator import methodcaller
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from marl.cluster import creators
from marl.cluster.process_setup import in_worker, set_up_process
from marl.cluster.shipping import Folders
from marl.config.settings import Settings
from marl.devices.assignment import visible_at_launch
from marl.devices.inventory import take_stock
from marl.devices.plan import Plan, make_plan
from marl.devices.report import Placement, ProcessReport
from marl.envs.specs.groups import Team
from marl.errors import ConfigError
from marl.files import replace_file
from marl.learning.learner import LearnerSpec, TeamLearner
from marl.learning.learner_pool import LearnerPool
from marl.learning.more_rows import actor_with_more_rows
from marl.learning.parts import Parts
from marl.processes.events import Event
from marl.recordings.sources import header_of, open_sources
from marl.runs.event_log import EventLog
from marl.sampling import opponents
from marl.sampling.runner_pool import LocalRunnerPool, RunnerPool
from marl.sampling.spec import RunnerSpec
from marl.training.runner import PolicyRunner
from marl.training.vision_pins import VisionPins

if TYPE_CHECKING:
    from marl.cluster.model_server import ModelServers

NEW_PROCESSES = ("_restart", "_recycled")  # the endings of the event kinds that mean a new process


@dataclass(frozen=True)
class Recipe:
    """The algorithm that a trainer runs. RLlib's adapter substitutes its own runners and learners."""

    name: str  # in experiment files and checkpoints
    parts: Parts
    runner: Callable[..., PolicyRunner] = PolicyRunner
    learner: Callable[..., TeamLearner] | None = None  # in place of `parts.learner`
    script_parts: Sequence[str] = ()  # the user's code that no checkpoint can hold, such as `callbacks`


class Deployment:
    """The runners, learners and model servers of one run."""

    def __init__(
        self, recipe: Recipe, settings: Settings, folder: Path, folders: Folders, in_evaluation: bool
    ) -> None:
        self.recipe, self.settings, self.event_log = recipe, settings, EventLog(folder)
        self.pins = VisionPins(settings.accept_vision, self.event_log, settings.is_offline)
        self._folder, self._reported = folder, -1
        self.folders = folders.naming(settings.ship_files, *settings.possible_paths())
        self._servers: ModelServers | None = None
        self.sources = [] if in_evaluation else open_sources(settings.input)  # before any simulator starts
        with ExitStack() as self._undo:  # which ends what has started, if a later step fails
            self._start(in_evaluation)
            self.write_report()
            self._undo = self._undo.pop_all()

    @property
    def runners(self) -> RunnerPool:
        """The runners that sample for training."""
        return self.pools[0]

    def report(self, wait: bool = True) -> Placement:
        """What each process reports of itself. Unless `wait`, those that are being replaced are left out."""
        reports = [self._assignment.report()]
        for pool in self.pools:
            ready = pool.ready() if wait and not pool.is_stranded() else pool.up
            reports += pool.call(dict.fromkeys(ready, methodcaller("report"))).values()
        reports += self.learners.each(lambda learner: learner.assignment.report())
        reports += self._servers.reports(60 if wait else 1) if self._servers else []
        return placement_report(self.spec.plan, reports)

    def write_report(self) -> None:
        """Writes `placement.json`, if processes have changed since the last time."""
        changes = sum(count for kind, count in self.event_log.counts.items() if kind.endswith(NEW_PROCESSES))
        changes += sum(pool.arrivals for pool in self.pools)
        if changes != self._reported:
            text = json.dumps(self.report(wait=self._reported < 0), indent=1)
            self._reported = changes
            with suppress(OSError):
                replace_file(self._folder / "placement.json", text)

    def stop(self) -> None:
        """Ends every process, and leaves this one as it was found."""
        self._undo.close()

    def _start(self, in_evaluation: bool) -> None:
        settings, folders = self.settings, self.folders
        # Packed before Ray starts or restarts, since Tune's registry of envs lives in it.
        is_sent = settings.needs_cluster and settings.env is not None and not settings.env_python
        creator = creators.pack(settings.env, folders.all) if is_sent else None
        plan = self._plan()
        self._assignment = self._undo.enter_context(set_up_process(settings, folders, plan, "trainer", 0))
        policies = {
            name: actor_with_more_rows(each, self.recipe.parts, settings)
            for name, each in opponents.read_policies(settings).items()
        }
        spec = RunnerSpec(settings, plan, self._folder / "logs", "runner", in_evaluation, creator, policies)
        if self.sources and settings.is_offline:
            spec = replace(spec, recorded=header_of(self.sources[0]).grouped(settings.groups))
        self.spec, self.pools = spec, [self._start_runners(spec, settings.num_env_runners, 0)]
        if count := settings.evaluation_num_env_runners:
            evaluating = replace(spec, role="evaluation runner", in_evaluation=True)
            self.pools.append(self._start_runners(evaluating, count, settings.num_env_runners))
        self.team = _common_team([team for pool in self.pools for team in pool.build_envs()])
        self.learners = self._start_learners()
        self._undo.callback(self.learners.stop)

    def _plan(self) -> Plan:
        settings = self.settings
        if not (settings.needs_cluster or in_worker()):
            return make_plan(settings.request(), take_stock(visible_at_launch(), settings.simulated_gpus))
        from marl.cluster import startup

        plan = self._undo.enter_context(startup.planned(settings, self.folders))
        if sent := startup.sent():  # it was shown on the screen already
            message = f"Sent to the cluster: {sent['summary']}"
            self.event_log.write(Event("files_sent", message, {"files": sent["files"]}))
        return plan

    def _start_runners(self, spec: RunnerSpec, count: int, earlier: int) -> RunnerPool:
        """`count` runners of one role. `earlier` remote runners come before them in the plan."""
        create = partial(self.recipe.runner, parts=self.recipe.parts, folders=self.folders)
        if self.settings.local or not count:
            own = partial(create, spec=replace(spec, creator=None, assignment=self._assignment))
            return self._adopt(
                LocalRunnerPool(count, lambda i: own(index=i, assignment=self._assignment), self.event_log),
                spec.role,
            )
        from marl.cluster.model_server import ModelServers
        from marl.cluster.remote_runners import RemoteRunnerPool
        from marl.cluster.runner_process import launch_runner

        if self._servers is None:
            self._servers = ModelServers(self.settings, spec.plan, self.folders, spec.log_dir)
            self._undo.callback(self._servers.stop)
        launch = partial(launch_runner, create, spec, self.folders, earlier)
        pool = RemoteRunnerPool(count, launch, spec, self._servers, self.event_log)
        self._adopt(pool, spec.role)
        pool.wait_until("building", "up")  # so that Ray places the roles in the plan's order
        return pool

    def _adopt(self, pool: RunnerPool, role: str) -> RunnerPool:
        self._undo.callback(pool.stop)
        pool.check_models = partial(self.pins.check, role)
        return pool

    def _start_learners(self) -> LearnerPool:
        settings, parts = self.settings, self.recipe.parts
        seed = np.random.SeedSequence(settings.seed).entropy
        assert isinstance(seed, int)
        spec = LearnerSpec(settings, parts, self.spec.plan, self.team, seed)
        create = self.recipe.learner or parts.learner
        if settings.local or not settings.num_learners:
            return LearnerPool(create(spec=spec, assignment=self._assignment))
        from marl.cluster.remote_learners import RemoteLearnerPool

        return RemoteLearnerPool(create, spec, self.folders, self._assignment, self.event_log)


def placement_report(plan: Plan, reports: Sequence[ProcessReport]) -> Placement:
    """The plan with each process's own report. The trainer's gathers those of its runners and its learner."""
    processes: dict[tuple[str, int], ProcessReport] = {}
    for report in reports:
        blank = report | {"envs": 0, "simulators": [], "models": []}
        known = processes.setdefault((report["role"], report["index"]), blank)
        envs = known["envs"] + report.get("envs", 0)
        simulators = known["simulators"] + report.get("simulators", [])
        known.update(report | {"envs": envs, "simulators": simulators})
    return plan.to_json() | {"processes": list(processes.values())}


def _common_team(teams: list[Team]) -> Team:
    for team in teams:
        if team != teams[0]:
            raise ConfigError(
                f"The envs disagree about their agents or spaces.\n  One: {teams[0].describe()}\n"
                f"  Another: {team.describe()}"
            )
    return teams[0]

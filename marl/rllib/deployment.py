"""The processes of one algorithm, started in the plan's order and stopped together."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from operator import methodcaller
from pathlib import Path
from typing import Any

import ray
from ray.tune import PlacementGroupFactory

from marl.cluster import creators, startup
from marl.cluster.model_server import ModelServers
from marl.cluster.process_setup import folders_of, set_up_process
from marl.config.settings import Settings
from marl.devices.assignment import DeviceAssignment
from marl.devices.plan import Plan, make_plan
from marl.envs.specs.groups import Team
from marl.errors import ConfigError, PlacementError
from marl.files import replace_file
from marl.rllib.config import TeamConfig
from marl.rllib.learner_group import Learners
from marl.rllib.runner_group import RunnerGroup
from marl.runs.checkpoint import SavedActor
from marl.runs.event_log import EventLog
from marl.sampling import opponents
from marl.sampling.spec import RunnerSpec, placement_report

NEW_PROCESSES = ("_restart", "_recycled")  # how the kinds of such events end


def plan_bundles(plan: Plan) -> list[dict[str, float]]:
    """For Tune. The trainer's comes first, and may be empty."""
    bundles = [{"CPU": process.demand.cpus, "GPU": process.demand.gpus} for process in plan.processes]
    if plan.request.local:
        bundles[0]["CPU"] = 1  # Tune refuses a trial that asks for nothing
    return bundles[:1] + [bundle for bundle in bundles[1:] if any(bundle.values())]


def trial_bundles(settings: Settings, strategy: str) -> PlacementGroupFactory:
    """One bundle for each process of the plan. Tune asks for them in the driver, before a trial starts."""
    if settings.devices.runners is not None:
        raise PlacementError(startup.PINS_UNDER_TUNE)
    if ray.is_initialized():
        creators.publish(settings.env)
    plan = make_plan(settings.request(), startup.take_cluster_stock(settings.simulated_gpus))
    return PlacementGroupFactory(plan_bundles(plan), strategy=strategy)


@dataclass
class Deployment:
    plan: Plan
    assignment: DeviceAssignment
    team: Team
    runners: RunnerGroup
    evaluators: RunnerGroup | None
    learners: Learners
    servers: ModelServers
    event_log: EventLog
    folder: Path
    policies: dict[str, SavedActor]  # of fixed groups
    _changes: int = -1

    @classmethod
    @contextmanager
    def start(cls, config: TeamConfig, folder: Path) -> Iterator["Deployment"]:
        """Simulators' logs, events and `placement.json` go into `folder`."""
        settings, folders, event_log = config.settings(), folders_of(config), EventLog(folder)
        # Before Ray starts or restarts: Tune's registry lives in it.
        packed = creators.pack(settings.env, folders.all) if settings.needs_cluster else None
        with ExitStack() as undo:
            plan = undo.enter_context(startup.planned(settings, folders))
            assignment = undo.enter_context(set_up_process(config, plan, "trainer", 0))
            policies = opponents.read_policies(settings)
            remote = RunnerSpec(plan, "runner", packed, folder / "logs", policies)
            servers = ModelServers(settings, plan, folders, folder / "logs")
            undo.callback(servers.stop)
            first_bundle = int(any(plan_bundles(plan)[0].values()))

            def launch(config: TeamConfig, role: str, count: int, first_bundle: int) -> RunnerGroup:
                here = settings.local or not count
                spec = (
                    replace(remote, creator=None, assignment=assignment)
                    if here
                    else replace(remote, role=role)
                )
                group = RunnerGroup(config, spec, count, first_bundle, servers, event_log)
                undo.callback(group.stop)
                group.wait_until_scheduled()
                return group

            runners, evaluators = launch(config, "runner", settings.num_env_runners, first_bundle), None
            if count := settings.evaluation_num_env_runners:
                judging = config.copy(copy_frozen=False)
                judging.in_evaluation = True
                evaluators = launch(
                    judging, "evaluation runner", count, first_bundle + settings.num_env_runners
                )
            team = _build_envs([runners, evaluators] if evaluators else [runners])
            learners = Learners(config, plan, team, event_log)
            undo.callback(learners.stop)
            deployment = cls(
                plan, assignment, team, runners, evaluators, learners, servers, event_log, folder, policies
            )
            deployment.write_report()
            yield deployment

    @property
    def groups(self) -> list[RunnerGroup]:
        return [self.runners, self.evaluators] if self.evaluators else [self.runners]

    def report(self, patient: bool = True) -> dict[str, Any]:
        """Unless `patient`, without the processes that are being replaced."""
        reports = [self.assignment.report()]
        for runners in self.groups:
            ready = runners.ready() if patient and not runners.is_stranded() else runners.up
            reports += runners.call(dict.fromkeys(ready, methodcaller("report"))).values()
        reports += self.learners.each(lambda learner: learner.assignment.report())
        return placement_report(self.plan, reports + self.servers.reports(60 if patient else 1))

    def write_report(self) -> None:
        """Only when processes have changed since the last time."""
        changes = sum(count for kind, count in self.event_log.counts.items() if kind.endswith(NEW_PROCESSES))
        changes += sum(runners.arrivals for runners in self.groups)
        if changes != self._changes:
            text = json.dumps(self.report(patient=self._changes < 0), indent=1)
            self._changes = changes
            with suppress(OSError):
                replace_file(self.folder / "placement.json", text)


def _build_envs(groups: list[RunnerGroup]) -> Team:
    teams = [team for runners in groups for team in runners.build_envs()]
    for team in teams:
        if team != teams[0]:
            raise ConfigError(
                f"The envs disagree about their agents or spaces.\n  One: {teams[0].describe()}\n"
                f"  Another: {team.describe()}"
            )
    return teams[0]

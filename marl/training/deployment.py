"""The processes of one algorithm, started in the plan's order and stopped together."""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from operator import methodcaller
from pathlib import Path

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

from marl.cluster import creators, startup
from marl.cluster.bundles import plan_bundles
from marl.cluster.model_server import ModelServers
from marl.cluster.process_setup import folders_of, set_up_process
from marl.cluster.remote_runners import RemoteRunnerPool
from marl.config.settings import Settings
from marl.devices.assignment import DeviceAssignment
from marl.devices.plan import Plan
from marl.devices.report import Placement, ProcessReport
from marl.envs.specs.groups import Team
from marl.errors import ConfigError
from marl.files import replace_file
from marl.processes.events import Event
from marl.rllib.learner_group import Learners
from marl.rllib.more_rows import actor_with_more_rows
from marl.rllib.runner_group import RunnerGroup
from marl.runs.event_log import EventLog
from marl.sampling import opponents
from marl.sampling.spec import RunnerSpec
from marl.training.vision_pins import VisionPins

NEW_PROCESSES = ("_restart", "_recycled")  # how the kinds of such events end


@dataclass
class Deployment:
    """The trainer's devices, and its runners, learners and model servers."""

    spec: RunnerSpec
    assignment: DeviceAssignment
    team: Team
    groups: list[RunnerGroup]  # for training, and then any for evaluation
    learners: Learners
    servers: ModelServers
    vision: VisionPins
    event_log: EventLog
    folder: Path  # for simulators' logs, events and `placement.json`
    _changes: int = -1

    def report(self, patient: bool = True) -> Placement:
        """What each process has. Unless `patient`, without those that are being replaced."""
        reports = [self.assignment.report()]
        for pool in (group.pool for group in self.groups):
            ready = pool.ready() if patient and not pool.is_stranded() else pool.up
            reports += pool.call(dict.fromkeys(ready, methodcaller("report"))).values()
        reports += self.learners.each(lambda learner: learner.assignment.report())
        return placement_report(self.spec.plan, reports + self.servers.reports(60 if patient else 1))

    def write_report(self) -> None:
        """Writes `placement.json`, if processes have changed since the last time."""
        changes = sum(count for kind, count in self.event_log.counts.items() if kind.endswith(NEW_PROCESSES))
        changes += sum(group.pool.arrivals for group in self.groups)
        if changes != self._changes:
            text = json.dumps(self.report(patient=self._changes < 0), indent=1)
            self._changes = changes
            with suppress(OSError):
                replace_file(self.folder / "placement.json", text)


@contextmanager
def deploy(config: AlgorithmConfig, settings: Settings, folder: Path) -> Iterator[Deployment]:
    """A running deployment, with its envs built."""
    folders, log = folders_of(config), EventLog(folder)
    # Before Ray starts or restarts: Tune's registry lives in it.
    is_sent = settings.needs_cluster and not settings.env_python
    creator = creators.pack(settings.env, folders.all) if is_sent else None
    with ExitStack() as undo:
        plan = undo.enter_context(startup.planned(settings, folders))
        if sent := startup.sent():  # the screen has had it already
            log.write(
                Event("files_sent", f"Sent to the cluster: {sent['summary']}", {"files": sent["files"]})
            )
        assignment = undo.enter_context(set_up_process(settings, folders, plan, "trainer", 0))
        policies = opponents.read_policies(settings)
        policies = {name: actor_with_more_rows(each, config, settings) for name, each in policies.items()}
        spec = RunnerSpec(settings, plan, folder / "logs", "runner", config.in_evaluation, creator, policies)
        servers = ModelServers(settings, plan, folders, spec.log_dir)
        undo.callback(servers.stop)
        vision = VisionPins(settings.accept_vision, log)

        def launch(spec: RunnerSpec, count: int, bundle: int) -> RunnerGroup:
            if settings.local or not count:
                spec = replace(spec, creator=None, assignment=assignment)
            group = RunnerGroup(config, spec, count, bundle, servers, log)
            undo.callback(group.stop)
            group.pool.check_models = partial(vision.check, spec.role)
            if isinstance(group.pool, RemoteRunnerPool):  # so that Ray places them in the plan's order
                group.pool.wait_until("building", "up")
            return group

        bundle = 1 if any(plan_bundles(plan)[0].values()) else 0  # Tune drops the trainer's if it is empty
        groups = [launch(spec, settings.num_env_runners, bundle)]
        if count := settings.evaluation_num_env_runners:
            evaluating = replace(spec, role="evaluation runner", in_evaluation=True)
            groups.append(launch(evaluating, count, bundle + settings.num_env_runners))
        team = _common_team([team for group in groups for team in group.pool.build_envs()])
        learners = Learners(config, settings, plan, team, log)
        undo.callback(learners.stop)
        deployment = Deployment(spec, assignment, team, groups, learners, servers, vision, log, folder)
        deployment.write_report()
        yield deployment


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

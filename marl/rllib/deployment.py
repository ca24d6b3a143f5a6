"""The processes of one algorithm, started in the plan's order and stopped together."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ray
from ray.tune import PlacementGroupFactory

from marl.devices.holding import Holding
from marl.devices.plan import Plan, make_plan
from marl.envs.groups import Team
from marl.errors import ConfigError, PlacementError
from marl.rllib import cluster, creators, opponents
from marl.rllib.checkpoint import SavedActor
from marl.rllib.config import TeamConfig
from marl.rllib.learner import on_learners, start_learners
from marl.rllib.runner_envs import Briefing, placement_report
from marl.rllib.runner_group import RunnerGroup
from marl.rllib.settings import Settings
from marl.rllib.site import import_folders, take_place


def plan_bundles(plan: Plan) -> list[dict[str, float]]:
    """For Tune. The trainer's comes first, and may be empty."""
    bundles = [{"CPU": process.demand.cpus, "GPU": process.demand.gpus} for process in plan.processes]
    if plan.request.local:
        bundles[0]["CPU"] = 1  # Tune refuses a trial that asks for nothing
    return bundles[:1] + [bundle for bundle in bundles[1:] if any(bundle.values())]


def trial_bundles(settings: Settings, strategy: str) -> PlacementGroupFactory:
    """One bundle for each process of the plan. Tune asks for them in the driver, before a trial starts."""
    if settings.devices.runners is not None:
        raise PlacementError(cluster.PINS_UNDER_TUNE)
    if ray.is_initialized():
        creators.publish(settings.env)
    plan = make_plan(settings.request(), cluster.take_cluster_stock(settings.simulated_gpus))
    return PlacementGroupFactory(plan_bundles(plan), strategy=strategy)


@dataclass
class Deployment:
    plan: Plan
    holding: Holding
    team: Team
    runners: RunnerGroup
    evaluators: RunnerGroup | None
    learners: Any
    policies: dict[str, SavedActor]  # of fixed groups

    @classmethod
    @contextmanager
    def start(cls, config: TeamConfig, folder: Path) -> Iterator["Deployment"]:
        """Simulators' logs and `placement.json` go into `folder`."""
        settings = config.settings()
        # Before Ray starts or restarts: Tune's registry lives in it.
        packed = creators.pack(settings.env, import_folders(config)) if settings.needs_cluster else None
        with ExitStack() as undo:
            plan = undo.enter_context(cluster.planned(settings))
            holding = undo.enter_context(take_place(config, plan, "trainer", 0))
            policies = opponents.read_policies(settings)
            remote = Briefing(plan, "runner", packed, folder / "logs", policies)
            first_bundle = int(any(plan_bundles(plan)[0].values()))

            def launch(config: TeamConfig, role: str, count: int, first_bundle: int) -> RunnerGroup:
                here = settings.local or not count
                briefing = (
                    replace(remote, creator=None, holding=holding) if here else replace(remote, role=role)
                )
                group = RunnerGroup(config, briefing, count, first_bundle)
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
            learners = start_learners(config, plan, team)
            undo.callback(lambda: (learners.is_local or ray.is_initialized()) and learners.shutdown())
            deployment = cls(plan, holding, team, runners, evaluators, learners, policies)
            (folder / "placement.json").write_text(json.dumps(deployment.report(), indent=1))
            yield deployment

    def report(self) -> dict[str, Any]:
        reports = [self.holding.report()]
        for runners in filter(None, [self.runners, self.evaluators]):
            reports += runners.foreach_env_runner("report")
        reports += on_learners(self.learners, lambda learner: learner.holding.report())
        return placement_report(self.plan, reports)


def _build_envs(groups: list[RunnerGroup]) -> Team:
    teams = []
    for runners in groups:
        teams += [team for each in runners.foreach_env_runner("make_env") for team in each]
    for team in teams:
        if team != teams[0]:
            raise ConfigError(
                f"The envs disagree about their agents or spaces.\n  One: {teams[0].describe()}\n"
                f"  Another: {team.describe()}"
            )
    return teams[0]

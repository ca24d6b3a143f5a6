"""The placement group bundles that Tune reserves for a trial."""

import ray
from ray.tune import PlacementGroupFactory

from marl.cluster import creators, startup
from marl.config.settings import Settings
from marl.devices.plan import Plan, make_plan
from marl.errors import PlacementError


def plan_bundles(plan: Plan) -> list[dict[str, float]]:
    """One bundle per process that needs resources. The trainer's comes first, and may be empty."""
    bundles = [{"CPU": process.demand.cpus, "GPU": process.demand.gpus} for process in plan.processes]
    if plan.request.local:
        bundles[0]["CPU"] = 1  # Tune refuses a trial that asks for nothing
    return bundles[:1] + [bundle for bundle in bundles[1:] if any(bundle.values())]


def trial_bundles(settings: Settings, strategy: str) -> PlacementGroupFactory:
    """The placement group for a trial. Tune calls this in the driver, before the trial starts."""
    if settings.devices.runners is not None:
        raise PlacementError(startup.PINS_UNDER_TUNE)
    if ray.is_initialized():
        creators.publish(settings.env)
    plan = make_plan(settings.request(), startup.take_cluster_stock(settings.simulated_gpus))
    return PlacementGroupFactory(plan_bundles(plan), strategy=strategy)

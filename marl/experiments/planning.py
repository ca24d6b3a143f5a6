"""An experiment's plan, without launching it."""

import os

from marl.algorithms.replay import check_memory
from marl.cluster.shipping import Folders, Shipment
from marl.config.algorithm_settings import ReplaySettings
from marl.config.experiment import Experiment
from marl.devices.assignment import visible_at_launch
from marl.devices.inventory import take_stock
from marl.devices.plan import Plan, make_plan
from marl.errors import ConfigError

SMALLEST_ROW_BYTES = 32  # of any env's replay; only a running env tells the true size


def plan_experiment(experiment: Experiment) -> Plan:
    """Where each process would run. Refuses an experiment or a `pretrain` stage that does not fit."""
    return _plan(experiment, folders_of(experiment))


def preview(experiment: Experiment) -> tuple[Plan, Shipment | None]:
    """The plan, and what a launch would send to its cluster, if it has one. Nothing is sent."""
    stages = [stage.settings for stage in (experiment, experiment.pretraining) if stage]
    joins = any(each.address and each.needs_cluster for each in stages)
    shipment = folders_of(experiment).shipment() if joins else None
    return _plan(experiment, None), shipment


def folders_of(experiment: Experiment) -> Folders:
    """The experiment's folders, with the files that it or its `pretrain` stage names."""
    folders = Folders(os.getcwd(), experiment.run.import_folders)
    for each in (stage.settings for stage in (experiment, experiment.pretraining) if stage):
        folders = folders.naming(each.ship_files, *each.possible_paths())
    return folders


def _plan(experiment: Experiment, folders: Folders | None) -> Plan:
    """Makes the plan. With `folders` it joins any cluster and sends them; without, it only looks."""
    if experiment.pretraining:
        _plan(experiment.pretraining, folders)
    settings = experiment.settings
    if isinstance(settings, ReplaySettings) and not settings.address:
        check_memory(settings, [SMALLEST_ROW_BYTES])
    if settings.address and settings.needs_cluster:
        from marl.cluster import startup  # Ray is slow to load, and only a cluster needs it

        if folders:
            startup.connect(settings.address, settings.simulated_gpus, folders)
        with startup.visiting(settings.address):
            return make_plan(settings.request(), startup.take_cluster_stock(settings.simulated_gpus))
    return make_plan(settings.request(), take_stock(visible_at_launch(), settings.simulated_gpus))


def replay_caution(experiment: Experiment) -> str:
    """A warning if the replay's memory limit is too high to protect this machine, or else empty."""
    settings = experiment.settings
    if isinstance(settings, ReplaySettings) and not settings.address:
        try:
            check_memory(settings, [2**40])
        except ConfigError as error:
            return f"If the env's steps are large: {error}. `marl check` tells."
    return ""

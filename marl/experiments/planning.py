"""An experiment's plan, without launching it."""

import os

from marl.algorithms.replay import check_memory
from marl.cluster.shipping import Folders
from marl.config.algorithm_settings import ReplaySettings
from marl.config.experiment import Experiment
from marl.devices.assignment import visible_at_launch
from marl.devices.inventory import take_stock
from marl.devices.plan import Plan, make_plan
from marl.errors import ConfigError

SMALLEST_ROW_BYTES = 32  # of any env's replay; only a running env tells the true size


def plan_experiment(experiment: Experiment) -> Plan:
    """Where each process would run. Refuses an experiment, or a first stage, that does not fit."""
    if experiment.pretraining:
        plan_experiment(experiment.pretraining)
    settings = experiment.settings
    if isinstance(settings, ReplaySettings) and not settings.address:
        check_memory(settings, [SMALLEST_ROW_BYTES])
    if settings.address and settings.needs_cluster:
        from marl.cluster import startup  # Ray is slow to load, and only a cluster needs it

        folders = Folders(os.getcwd(), experiment.run.import_folders)
        startup.connect(settings.address, settings.simulated_gpus, folders)
        return make_plan(settings.request(), startup.take_cluster_stock(settings.simulated_gpus))
    return make_plan(settings.request(), take_stock(visible_at_launch(), settings.simulated_gpus))


def replay_caution(experiment: Experiment) -> str:
    """A sentence on a limit of replay that is too high to protect this machine, or nothing."""
    settings = experiment.settings
    if isinstance(settings, ReplaySettings) and not settings.address:
        try:
            check_memory(settings, [2**40])
        except ConfigError as error:
            return f"If the env's steps are large: {error}. `marl check` tells."
    return ""

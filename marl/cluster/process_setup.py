"""Sets a process up for its role: its GPUs, thread limits, working directory and import path.

Ray is imported inside functions, since a run in one process does without it.
"""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from marl.cluster.shipping import Folders, explain_missing_files
from marl.config.settings import Settings
from marl.devices.assignment import DeviceAssignment
from marl.devices.cuda import counted_first, prepare_determinism
from marl.devices.plan import Plan
from marl.errors import PlacementError
from marl.perception.threads import threads_held_to

if TYPE_CHECKING:
    from ray.rllib.algorithms.algorithm_config import AlgorithmConfig


@contextmanager
def set_up_process(
    settings: Settings, folders: Folders, plan: Plan, role: str, index: int
) -> Iterator[DeviceAssignment]:
    """Sets this process up as the plan's process `role`, `index` for a block, and yields its devices."""
    process = plan.find(role, index)
    demand, ids = process.demand, [gpu.id for gpu in process.gpus]
    with ExitStack() as undo:
        if in_worker():
            import ray

            from marl.cluster.scheduling import in_plan_order

            del sys.argv[1:]  # Ray's arguments would break an env that parses the command line
            if not plan.pinned:
                ids = in_plan_order(ray.get_gpu_ids(), plan) if demand.gpus else []
            if demand.gpus and not ids:
                raise PlacementError(
                    f"This Ray worker was given no GPU, but needs a share of {demand.gpus:g}. Pass the "
                    "algorithm's class to tune.Tuner, which then reserves what the plan needs."
                )
        elif demand.gpus and len(plan.processes) > 1:
            from marl.cluster.scheduling import in_plan_order, reserved_here

            reserved = undo.enter_context(reserved_here(demand.gpus))
            ids = ids if plan.pinned else in_plan_order(reserved, plan)
        # This process may train again on other GPUs, so let CUDA count them all now, unless it runs envs on a
        # GPU: those must not see the others.
        if not in_worker() and not (ids and demand.envs):
            undo.enter_context(counted_first(hidden=not ids))
        if settings.devices.deterministic:
            prepare_determinism()
        assignment = DeviceAssignment(
            role, index, demand.gpus, ids, plan.request.simulated, settings.limit_gpu_memory
        )
        undo.callback(assignment.release)
        # More threads than its share would fight the simulators and the other runners for cores.
        undo.enter_context(threads_held_to(max(1, int(demand.cpus)), in_worker()))
        # Otherwise each full collection spends a quarter of a second on torch's and Ray's objects.
        gc.freeze()
        undo.callback(gc.unfreeze)
        folders.enter(move=in_worker())
        if plan.request.local and os.environ.get("PYTHONBREAKPOINT", "").startswith("ray."):
            del os.environ["PYTHONBREAKPOINT"]  # left by an earlier ray.init(); it would hide the prompt
        try:
            yield assignment
        except Exception as error:
            explain_missing_files(error)
            raise


def in_worker() -> bool:
    """Whether this process is one of Ray's workers. It does not import Ray to find out."""
    if not sys.modules.get("ray"):
        return False
    from marl.cluster import compat

    return compat.in_worker()


def launch_folders() -> tuple[str, list[str]]:
    """The working directory from before Tune changed it, and the user's own entries in `sys.path`."""
    own = [
        os.path.abspath(folder) for folder in sys.path if not folder.startswith((sys.prefix, sys.base_prefix))
    ]
    return os.environ.get("TUNE_ORIG_WORKING_DIR") or os.getcwd(), own


def folders_of(config: "AlgorithmConfig") -> Folders:
    """The folders that were recorded when the config was created, and the files that its settings name."""
    folders = Folders(config._working_dir, config._import_folders)
    return folders.naming(config.ship_files, config.env_config, config.evaluation_config, config.perception)

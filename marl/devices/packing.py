"""Packs fractional GPU requests onto GPUs the way Ray's scheduler does."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from marl.devices.inventory import GPU, Inventory

WHOLE = 10_000  # Ray counts in ten-thousandths


@dataclass(frozen=True)
class Demand:
    """The resources that one process needs."""

    role: str  # trainer, runner, evaluation runner or learner
    index: int
    cpus: float
    gpus: float
    envs: int = 0
    learns: bool = False
    pin: int | None = None  # index of its first GPU among the visible ones
    stays: bool = False  # it runs on the first node already, whatever CPUs Ray offers there


Spot = tuple[int, tuple[GPU, ...]]  # a node's index, and the GPUs assigned on it


def pack(demands: Sequence[Demand], inventory: Inventory) -> list[Spot] | None:
    """Places each demand, or returns None if they do not fit.

    As in Ray, a fractional share never spans two GPUs, and one GPU fills up before the next is used.
    """
    free_cpus = [round(node.cpus * WHOLE) for node in inventory.nodes]
    free_gpus = [[WHOLE] * len(node.gpus) for node in inventory.nodes]
    spots: dict[int, Spot] = {}
    for number, demand in sorted(enumerate(demands), key=lambda item: item[1].pin is None):
        cpus, per_gpu = round(demand.cpus * WHOLE), min(round(demand.gpus * WHOLE), WHOLE)
        count = math.ceil(demand.gpus)
        nodes = inventory.nodes[:1] if demand.stays else inventory.nodes
        cpus = min(cpus, free_cpus[0]) if demand.stays else cpus
        for at, (node, free) in enumerate(zip(nodes, free_gpus, strict=False)):
            fitting = sorted((i for i in range(len(free)) if free[i] >= per_gpu), key=free.__getitem__)
            if demand.pin is not None:
                fitting = [i for i in range(demand.pin, demand.pin + count) if i in fitting]
            if cpus <= free_cpus[at] and len(fitting) >= count:
                free_cpus[at] -= cpus
                for gpu in fitting[:count]:
                    free[gpu] -= per_gpu
                spots[number] = at, tuple(node.gpus[gpu] for gpu in fitting[:count])
                break
        else:
            return None
    return [spots[number] for number in range(len(demands))]

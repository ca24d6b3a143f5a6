"""Makes Ray schedule processes where the plan put them. Every wait for resources has a timeout."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from marl.cluster import compat
from marl.devices.inventory import VISIBLE
from marl.devices.plan import Plan
from marl.errors import PlacementError
from marl.processes.env_vars import actor_options

SCHEDULING_TIMEOUT_S = 180  # a cold worker can take a minute to import RLlib
# Ray knows nothing of pins, and would set an actor's CUDA_VISIBLE_DEVICES to a GPU of its own choice. We
# cannot correct that later: a user's module may start CUDA while it is being unpickled.
NOT_RAYS_CHOICE = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}


def showing_only(visible: str) -> dict[str, str]:
    """The environment variables that make an actor see only these GPUs from the start."""
    return NOT_RAYS_CHOICE | {VISIBLE: visible}


def runner_options(plan: Plan, role: str, index: int, env_vars: Mapping[str, str]) -> dict[str, object]:
    """Ray's options for a runner's actor."""
    process, nodes = plan.find(role, index), plan.inventory.nodes
    pinned = showing_only(",".join(gpu.id for gpu in process.gpus)) if plan.pinned else {}
    options = actor_options({**env_vars, **pinned})
    # Ray would spread the runners out, leaving no whole GPU for a learner. In Tune, bundles place them.
    if len(nodes) > 1 and not compat.in_worker():
        options["scheduling_strategy"] = compat.preferring(nodes[process.node].id)
    return options


def learner_options(plan: Plan) -> dict[str, object]:
    """Ray's options for learner actors. With pins, each starts with all GPUs visible and picks its own."""
    return actor_options(NOT_RAYS_CHOICE if plan.pinned else {})


def in_plan_order(ids: Sequence[object], plan: Plan) -> list[str]:
    """Sorts Ray's GPU ids, whose order is arbitrary, into the order of CUDA_VISIBLE_DEVICES."""
    visible = compat.gpus_of_workers_node() or [gpu.id for gpu in plan.inventory.nodes[0].gpus]
    order = {id: position for position, id in enumerate(visible)}
    return sorted(map(str, ids), key=lambda id: (order.get(id, len(order)), len(id), id))


def reserve(bundles: list[dict[str, float]], timeout_s: float) -> PlacementGroup | None:
    """Reserves a placement group for `bundles`, or returns None if Ray cannot do so in time."""
    room = ray.util.placement_group(bundles, "PACK")
    if room.wait(timeout_s):
        return room
    release(room)
    return None


def release(room: PlacementGroup | None) -> None:
    """Removes a placement group that `reserve` returned."""
    if room is not None and ray.is_initialized():
        ray.util.remove_placement_group(room)


class _Placeholder:
    """An actor that only holds a GPU share."""

    def gpus(self) -> list[str]:
        """The ids of the GPUs that Ray assigned to this actor."""
        return ray.get_gpu_ids()


@contextmanager
def reserved_here(share: float) -> Iterator[list[str]]:
    """Reserves a GPU share for the driver by starting an idle actor, since Ray does not track drivers."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    actor = ray.remote(num_cpus=0, num_gpus=share, scheduling_strategy=here)(_Placeholder).remote()
    try:
        try:
            ids = ray.get(actor.gpus.remote(), timeout=SCHEDULING_TIMEOUT_S)
        except ray.exceptions.RayError as error:
            raise PlacementError(f"The trainer's own node has no GPU share of {share:g} free.") from error
        yield ids
    finally:
        if ray.is_initialized():
            ray.kill(actor)

"""Making Ray put processes where the plan has them. Every wait for room has an end."""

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
# Ray knows nothing of pins. It would show an actor its own choice of card, and a user's module may start
# CUDA as it is unpickled, before any code of ours runs.
NOT_RAYS_CHOICE = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}


def showing_only(visible: str) -> dict[str, str]:
    """The variables with which an actor sees these cards from its start."""
    return NOT_RAYS_CHOICE | {VISIBLE: visible}


def runner_options(plan: Plan, role: str, index: int, env_vars: Mapping[str, str]) -> dict[str, object]:
    """Ray's options for a runner's actor."""
    process, nodes = plan.find(role, index), plan.inventory.nodes
    pinned = showing_only(",".join(gpu.id for gpu in process.gpus)) if plan.pinned else {}
    options = actor_options({**env_vars, **pinned})
    # Ray would spread the runners, and leave no card whole for a learner. A Tune trial has its bundles.
    if len(nodes) > 1 and not compat.in_worker():
        options["scheduling_strategy"] = compat.preferring(nodes[process.node].id)
    return options


def learner_options(plan: Plan) -> dict[str, object]:
    """Ray's options for every learner's actor. Under pins each starts with all cards, and finds its own."""
    return actor_options(NOT_RAYS_CHOICE if plan.pinned else {})


def in_plan_order(ids: Sequence[object], plan: Plan) -> list[str]:
    """Ray's ids of cards, which come from a set, in the order of the visible cards."""
    visible = compat.gpus_of_workers_node() or [gpu.id for gpu in plan.inventory.nodes[0].gpus]
    order = {id: position for position, id in enumerate(visible)}
    return sorted(map(str, ids), key=lambda id: (order.get(id, len(order)), len(id), id))


def reserve(bundles: list[dict[str, float]], patience_s: float) -> PlacementGroup | None:
    """Room for these, unless Ray finds none in time."""
    room = ray.util.placement_group(bundles, "PACK")
    if room.wait(patience_s):
        return room
    release(room)
    return None


def release(room: PlacementGroup | None) -> None:
    """Gives back what `reserve` returned."""
    if room is not None and ray.is_initialized():
        ray.util.remove_placement_group(room)


class _Placeholder:
    """An actor that only holds a GPU share."""

    def gpus(self) -> list[str]:
        """The cards that Ray gave it."""
        return ray.get_gpu_ids()


@contextmanager
def reserved_here(share: float) -> Iterator[list[str]]:
    """Ray keeps no books for a driver, and would give its card away. An idle actor holds the share for it."""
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

"""The placement plan: worked out before launch, the same for every algorithm."""

import bisect
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from marl.devices.inventory import GPU, Inventory
from marl.devices.packing import WHOLE, Demand, pack
from marl.devices.report import Placement, ProcessReport
from marl.devices.request import LEARNER_GPUS, RUNNER_GPUS, Request
from marl.errors import PlacementError


@dataclass(frozen=True)
class Process:
    """A demand, and where it was placed."""

    demand: Demand
    node: int
    gpus: tuple[GPU, ...]


@dataclass(frozen=True)
class Plan:
    """Where each process of a run goes."""

    request: Request  # with "auto" resolved
    inventory: Inventory
    processes: list[Process]  # the trainer first

    @property
    def pinned(self) -> bool:
        """Whether any process is pinned to a GPU."""
        return any(process.demand.pin is not None for process in self.processes)

    def find(self, role: str, index: int) -> Process:
        """The process with this role and index."""
        return next(each for each in self.processes if (each.demand.role, each.demand.index) == (role, index))

    def to_json(self) -> Placement:
        """The plan in the form of `placement.json`."""
        processes = [self._report(process) for process in self.processes]
        if self.request.served:
            processes += _model_servers(processes)
        return {
            "simulated_gpus": len(self.inventory.gpus) if self.request.simulated else 0,
            "local": self.request.local,
            "available": {"cpus": self.inventory.cpus, "gpus": len(self.inventory.gpus)},
            "envs": sum(process.demand.envs for process in self.processes),
            "processes": processes,
        }

    def _report(self, process: Process) -> ProcessReport:
        demand, request = process.demand, self.request
        uses = {"perception": request.perception, "policy": request.policy} if demand.envs else {}
        if demand.learns:
            uses["learner"] = "auto" if request.shares[LEARNER_GPUS] else "cpu"
        on_gpu = demand.gpus and not request.simulated
        return {
            "role": demand.role,
            "index": demand.index,
            "node": process.node,
            "cpus": demand.cpus,
            "gpu_share": demand.gpus,
            "cuda_visible_devices": ",".join(gpu.id for gpu in process.gpus),
            "devices": {use: to.replace("auto", "cuda:0") if on_gpu else "cpu" for use, to in uses.items()},
            "envs": demand.envs,
        }


def _model_servers(processes: list[ProcessReport]) -> list[ProcessReport]:
    """One model server per GPU. It reserves no resources, and runs within its runners' GPU shares."""
    clients: dict[tuple[int | str, str | None], list[ProcessReport]] = {}
    for process in processes:
        if process["role"].endswith("runner"):
            clients.setdefault((process["node"], process["cuda_visible_devices"]), []).append(process)
    return [
        served[0]
        | {
            "role": "model server",
            "index": index,
            "cpus": 0,
            "gpu_share": round(sum(each["gpu_share"] for each in served), 4),
            "devices": {"perception": served[0]["devices"]["perception"]},
            "envs": 0,
            "serves": [f"{each['role']} {each['index']}" for each in served],
        }
        for index, served in enumerate(clients.values(), 1)
    ]


def make_plan(request: Request, inventory: Inventory) -> Plan:
    """Places every process, or raises a PlacementError that suggests settings that would fit."""
    _check_pins(request, inventory)
    if request.auto:
        free = request.without_cpus()
        share = _largest(lambda share: free.with_shares({RUNNER_GPUS: share}).fits(inventory), 1)
        # If the learners take all the GPUs, "auto" must fail and not silently fall back to the CPU.
        request = request.with_shares({RUNNER_GPUS: share or min(len(inventory.gpus), 1)})
    if not request.fits(inventory):
        raise PlacementError(_refusal(request, inventory))
    demands = list(request.demands())
    for use, name in (("perception", request.perception), ("policy", request.policy)):
        for demand in demands:
            if demand.envs and name.startswith("cuda:") and int(name[5:]) >= math.ceil(demand.gpus):
                raise PlacementError(
                    f"devices.{use} is {name}, but {demand.role} {demand.index} holds "
                    f"{math.ceil(demand.gpus)} GPUs ({inventory.source}). The index is among a process's own "
                    "GPUs: give it some with num_gpus_per_env_runner, and choose which with devices.runners."
                )
    spots = pack(demands, inventory) or []
    plan = Plan(request, inventory, [Process(each, *spot) for each, spot in zip(demands, spots, strict=True)])
    _check_exclusive(plan)
    return plan


def _check_exclusive(plan: Plan) -> None:
    """Refuses to put two processes that compute on a GPU that admits only one."""
    for gpu in (each for each in plan.inventory.gpus if each.exclusive):
        users = []
        for process in plan.to_json()["processes"]:
            devices = dict(process["devices"])
            if plan.request.served and process["role"].endswith("runner"):
                del devices["perception"]
            if process["cuda_visible_devices"] == gpu.id and set(devices.values()) - {"cpu"}:
                users.append(f"{process['role']} {process['index']}".replace("trainer 0", "the trainer"))
        if len(users) > 1:
            raise PlacementError(
                f"GPU {gpu.index} is in exclusive-process mode, so {' and '.join(users)} cannot share it. "
                "Give each a whole GPU, let one process run the runners' models with perception_sharing=gpu, "
                "or set devices.perception=cpu if they only render."
            )


def _check_pins(request: Request, inventory: Inventory) -> None:
    if request.pins is None:
        return
    pins, count, gpus = list(request.pins), max(request.runners, 1), inventory.gpus
    if len(inventory.nodes) > 1:
        raise PlacementError(
            f"devices.runners pins GPUs of one machine, but this cluster has {len(inventory.nodes)} nodes, "
            "so Ray must choose. Remove devices.runners."
        )
    if len(pins) != count:
        raise PlacementError(f"devices.runners is {pins}, but it needs one GPU for each of {count} runners.")
    if not (request.auto or request.shares[RUNNER_GPUS]):
        raise PlacementError("devices.runners pins runners that hold no GPU. Set num_gpus_per_env_runner.")
    if max(pins) >= len(gpus):
        raise PlacementError(
            f"devices.runners is {pins}, but {len(gpus)} GPUs are visible ({inventory.source}). "
            "Its entries are indices into the visible GPUs, starting at 0."
        )


def _refusal(request: Request, inventory: Inventory) -> str:
    short_of_gpus = not request.without_cpus().fits(inventory)
    unit, have = ("GPUs", len(inventory.gpus)) if short_of_gpus else ("CPUs", inventory.cpus)
    shares = [(demand.role, demand.gpus if short_of_gpus else demand.cpus) for demand in request.demands()]
    parts = [f"{count} x {share:g} for {role}s" for (role, share), count in Counter(shares).items() if share]
    total = sum(share for _, share in shares)
    text = f"Cannot place this experiment. Wanted: {total:g} {unit} ({', '.join(parts)}). Available: {have:g}"
    text += f" ({inventory.source})." if short_of_gpus else "."
    if short_of_gpus and total <= have:
        text += " A fractional share cannot span two GPUs."
        text += f" The pins are {list(request.pins)}." if request.pins else ""
    if short_of_gpus and not have:
        text += " For a dry run without GPUs, set simulated_gpus."
    text = text.replace("for trainers", "for the trainer")
    return f"{text} This would fit: {_suggestion(request, inventory)}"


def _suggestion(request: Request, inventory: Inventory) -> str:
    """Overrides that would fit, found by capping GPU shares and then CPU shares as high as possible."""

    def capped(kind: str, cap: float) -> Request:
        return request.with_shares({key: min(n, cap) for key, n in request.shares.items() if kind in key})

    asked = request.shares
    for kind, trial in [
        ("gpus", lambda cap: capped("gpus", cap).without_cpus().fits(inventory)),
        ("cpus", lambda cap: capped("cpus", cap).fits(inventory)),
    ]:
        most = max(share for key, share in asked.items() if kind in key)
        if not trial(most):
            cap = _largest(trial, most)
            request = capped(kind, math.floor(round(cap * 100, 6)) / 100 or cap)
    return " ".join(f"{key}={share:g}" for key, share in request.shares.items() if share != asked[key])


def _largest(fits: Callable[[float], bool], most: float) -> float:
    """The largest share up to `most` that fits and that Ray accepts, or 0 if there is none."""
    shares = [count / WHOLE for count in range(1, min(round(most * WHOLE), WHOLE) + 1)]
    shares += range(2, min(int(most), WHOLE) + 1)
    count = bisect.bisect_left(shares, True, key=lambda share: not fits(share))
    return shares[count - 1] if count else 0

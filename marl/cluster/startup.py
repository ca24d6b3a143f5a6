"""Starts or joins Ray, and plans placement against its resources."""

import atexit
import faulthandler
import logging
import math
import os
import shutil
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from unittest import mock

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from marl import activity
from marl.cluster import compat, ray_logging, shipping
from marl.cluster.process_setup import cluster_address, sends_files, submitted_runtime_env
from marl.cluster.shipping import Folders, Manifest
from marl.config.settings import Settings
from marl.devices.assignment import showing, visible_at_launch
from marl.devices.cgroups import memory_share_used
from marl.devices.cuda import gpu_order, use_pci_order
from marl.devices.inventory import Inventory, Node, named_gpus, take_stock, warn_once
from marl.devices.packing import WHOLE
from marl.devices.plan import Plan, make_plan
from marl.devices.request import RUNNER_GPUS
from marl.errors import ConfigError, PlacementError
from marl.processes.child_tracker import ChildTracker
from marl.processes.signals import keeping_handlers

logger = logging.getLogger("marl")
MEMORY_MARGIN = 0.07
DELETE_WAIT_S = 20  # for a worker to start on each node
BUSY_WAIT_S = 10  # for the actors of an algorithm that was just stopped to free their shares
LONGEST_TEMP_FOLDER = 39  # bytes: Ray adds 68 for its sockets, whose paths may have 107
ONLY_LIVE_NODES = "Only nodes that are up count. On a cluster that autoscales, raise its minimum of workers."
PINS_UNDER_TUNE = (
    "devices.runners pins GPUs, but under Tune Ray must choose them, since trials run side by side. "
    "Remove devices.runners, and limit the GPUs with CUDA_VISIBLE_DEVICES."
)


class _Ours:
    """The state of the Ray instance that this process started, if any."""

    node_id: str | None = None
    inventory: Inventory | None = None
    users = 0


class _Joined:
    """The job with which this process joined an existing cluster, and the files that it uploaded."""

    job: tuple[str, str] | None = None
    manifest: Manifest | None = None
    named: frozenset[str] = frozenset()


def connect(address: str | None, simulated_gpus: int, folders: Folders) -> None:
    """Keeps an existing Ray connection, or else joins `address`, or else starts a local Ray on loopback.

    Call this before Tune does: its bare `ray.init()` listens on the network, joins any cluster that it finds,
    and knows nothing of simulated GPUs.
    """
    address = cluster_address(address)
    if _is_ours() and not _Ours.users and (address or _Ours.inventory != _machine(simulated_gpus)):
        compat.shut_down_keeping_registry()  # it was started earlier, with different GPUs
    if ray.is_initialized():
        _check_sent(folders)
        return
    if address:
        if sends_files(address):
            _join_with_files(address, folders)
        else:
            _join(address, {"env_vars": _variables()})
            _check_sent(folders)
        return
    level = ray_logging.silence()
    machine = _machine(simulated_gpus)
    if machine.gpus:  # for workers in which a user's module starts CUDA as it is imported
        use_pci_order()
    shared_bytes = shutil.disk_usage("/dev/shm").free
    # Ray misreads values such as -1, so it gets the list as CUDA understands it.
    with (
        showing(",".join(gpu.id for gpu in machine.gpus)),
        compat.loopback_only(),
        mock.patch.dict(os.environ, RAY_TMPDIR=_temp_folder()),
        _initialising(),
        _own_processes(),
    ):
        ray.init(
            address="local",
            num_cpus=int(machine.cpus),
            num_gpus=len(machine.gpus),
            include_dashboard=False,
            job_config=compat.job_importing_from(folders.all),
            logging_level=level,
        )
    _Ours.node_id, _Ours.inventory = ray.get_runtime_context().get_node_id(), machine
    if shared_bytes < (needed := ray.cluster_resources()["object_store_memory"]):
        logger.warning(
            f"/dev/shm has only {shared_bytes / 1e9:.2f} GB free, so Ray passes samples and weights through "
            f"the disk, which is slower. In Docker, pass --shm-size={math.ceil(needed / 2**30)}g."
        )


@contextmanager
def visiting(address: str) -> Iterator[None]:
    """Connects to a cluster for a block without uploading anything. Reuses an existing connection."""
    if ray.is_initialized():
        yield
        return
    _join(address, {})
    try:
        yield
    finally:
        compat.shut_down_keeping_registry()


def sent() -> Manifest | None:
    """The manifest of the files that marl uploaded for this job, if any."""
    if compat.in_worker():
        return found[1] if (found := shipping.find_copy()) else None
    return _Joined.manifest if ray.is_initialized() and _job() == _Joined.job else None


@contextmanager
def planned(settings: Settings, folders: Folders) -> Iterator[Plan]:
    """Yields the placement plan, and starts Ray if it is needed. Raises first if the plan cannot fit."""
    request = settings.request()
    if compat.in_worker():  # a Tune trial, whose resources are reserved already
        if request.pins is not None:
            raise PlacementError(PINS_UNDER_TUNE)
        yield make_plan(request, take_cluster_stock(settings.simulated_gpus))
    elif not settings.needs_cluster:
        yield make_plan(request, _machine(settings.simulated_gpus))
    else:
        if not ray.is_initialized() and not cluster_address(settings.address):
            make_plan(request, _machine(settings.simulated_gpus))
        connect(settings.address, settings.simulated_gpus, folders)
        plan = plan_on_cluster(settings)
        _wait_until_free(plan)
        _Ours.users += 1
        try:
            yield plan
        finally:
            _Ours.users -= 1


def plan_on_cluster(settings: Settings) -> Plan:
    """The plan on the running Ray, for a trainer that is this process and so cannot move to another node."""
    request, inventory = settings.request(), take_cluster_stock(settings.simulated_gpus)
    counts = [len(node.gpus) for node in inventory.nodes]
    least = request.with_shares({RUNNER_GPUS: 1 / WHOLE}) if request.auto else request
    if counts[0] < next(least.demands()).gpus <= max(counts):
        raise PlacementError(
            f"The trainer needs more GPUs than the node where it was launched, which has {counts[0]} GPUs. "
            "Set num_learners and num_env_runners to at least 1, so that both run on other nodes, or launch "
            "on a node with GPUs."
        )
    try:
        plan = make_plan(replace(request, trainer_stays=len(counts) > 1), inventory)
    except PlacementError as error:
        if not _is_ours():
            error.add_note(ONLY_LIVE_NODES)
        raise
    if request.auto and not inventory.gpus and not _is_ours():
        warn_once(f"The cluster has no GPU, so the runners use the CPU. {ONLY_LIVE_NODES}")
    return plan


def take_cluster_stock(simulated_gpus: int) -> Inventory:
    """The inventory of the running Ray cluster, or of this machine if Ray is not running."""
    if not ray.is_initialized():
        return _machine(simulated_gpus)
    own = ray.get_runtime_context().get_node_id()  # first, since the trainer is placed first
    alive = sorted((node for node in ray.nodes() if node["Alive"]), key=lambda node: node["NodeID"] != own)
    sizes = [node["Resources"] for node in alive]
    counts = [int(size.get("GPU", 0)) for size in sizes]
    if sum(counts) < simulated_gpus:
        raise PlacementError(
            f"simulated_gpus is {simulated_gpus}, but the running Ray has {sum(counts)} GPUs. Start it with "
            f"ray.init(num_gpus={simulated_gpus}), or let marl start it."
        )
    nodes = [
        Node(size.get("CPU", 0), tuple(named_gpus([str(index) for index in range(count)])), node["NodeID"])
        for node, size, count in zip(alive, sizes, counts, strict=True)
    ]
    source = "in the Ray cluster"
    if len(nodes) == 1 and not compat.in_worker():  # the driver knows the GPUs' real names
        machine = _machine(simulated_gpus)
        source = f"{source}; {machine.source}"
        if len(machine.gpus) >= counts[0]:
            nodes = [replace(nodes[0], gpus=tuple(machine.gpus[: counts[0]]))]
    return Inventory(tuple(nodes), source)


def _join(address: str, runtime_env: dict[str, object]) -> None:
    level = ray_logging.silence()
    activity.begin(f"Joining the Ray cluster at {address}")
    try:
        with showing(visible_at_launch()), _initialising(), compat.few_connection_tries():
            ray.init(address=address, logging_level=level, runtime_env=runtime_env)
    except (ConnectionError, RuntimeError, ray.exceptions.AuthenticationError) as error:
        if "token" in str(error).lower():
            raise PlacementError(
                f"address: joining {address!r} needs that cluster's auth token, and this machine has none or "
                "another. Run `ray get-auth-token` on the head node, and copy it to ~/.ray/auth_token "
                "here, or into RAY_AUTH_TOKEN. If the cluster has RAY_AUTH_MODE=disabled, set that too."
            ) from None
        if compat.NO_OWN_NODE in str(error.__cause__):
            raise PlacementError(
                f"address: the cluster at {address!r} answers, but this machine is not one of its nodes. Run "
                f"marl on one, or join it first: ray start --address {address} --num-cpus 0 --num-gpus 0"
            ) from None
        cause = str(error).strip().splitlines()[-1]
        raise PlacementError(f"address: found no Ray cluster at {address!r}. {cause}") from None


def _join_with_files(address: str, folders: Folders) -> None:
    with folders.packed() as copy:
        manifest, hook = shipping.read_manifest(copy), f"{shipping.__name__}.link_own_files"
        _join(address, {"working_dir": copy, "env_vars": _variables(), "worker_process_setup_hook": hook})
    _Joined.job, _Joined.manifest, _Joined.named = _job(), manifest, frozenset(folders.named)
    logger.warning("Sent to the cluster: %s", manifest["summary"])
    atexit.unregister(_delete_copies)
    atexit.register(_delete_copies)  # registered after Ray's handler, so that it runs first


def _variables() -> dict[str, str]:
    """The workers' environment variables, less any that a submitted job has: Ray refuses one set twice."""
    jobs_own = (submitted_runtime_env() or {}).get("env_vars", {})
    return {name: value for name, value in gpu_order().items() if name not in jobs_own}


def _job() -> tuple[str, str]:
    here = ray.get_runtime_context()
    return here.get_node_id(), here.get_job_id()


def _check_sent(folders: Folders) -> None:
    """Raises if `ship_files` names new files after connecting, since a job uploads only once."""
    if compat.in_worker() or _is_ours():
        return
    if missing := sorted(set(folders.named) - (_Joined.named if sent() else set())):
        cure = "Name them all from the start" if sent() else "Put them in the runtime_env of your ray.init"
        if not sent() and submitted_runtime_env():
            cure = "Remove ship_files, and keep them in the --working-dir of `ray job submit`"
        raise ConfigError(
            f"ship_files: {', '.join(missing)} cannot be sent, since this process has joined its cluster "
            f"already. {cure}."
        )


def _delete_copies() -> None:
    """Has each node delete its copy of the files, while this process is still connected."""
    if not (manifest := sent()):
        return
    with suppress(Exception, KeyboardInterrupt):  # the cluster may have gone first
        delete = ray.remote(num_cpus=0, max_retries=0)(shipping.delete_copy)
        nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"]]
        places = [NodeAffinitySchedulingStrategy(node, soft=False) for node in nodes]
        calls = [delete.options(scheduling_strategy=place).remote(manifest["id"]) for place in places]
        ray.wait(calls, num_returns=len(calls), timeout=DELETE_WAIT_S)


def _temp_folder() -> str:
    """The folder under which our own Ray keeps its sockets and logs."""
    folder = os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp"
    if len(os.fsencode(folder)) <= LONGEST_TEMP_FOLDER:
        return folder
    if os.environ.get("RAY_TMPDIR") or not os.access("/tmp", os.W_OK):
        raise ConfigError(
            f"Ray cannot keep its sockets in {folder}, whose path is too long. Set RAY_TMPDIR to a folder "
            f"whose path has at most {LONGEST_TEMP_FOLDER} characters."
        )
    return "/tmp"


def _machine(simulated_gpus: int) -> Inventory:
    return take_stock(visible_at_launch(), simulated_gpus)


def _is_ours() -> bool:
    return ray.is_initialized() and ray.get_runtime_context().get_node_id() == _Ours.node_id


def _wait_until_free(plan: Plan) -> None:
    """Waits briefly for the plan's resources to be free, then raises. Ray itself would wait forever."""
    demands = [process.demand for process in plan.processes]
    wanted = {
        "CPU": sum(demand.cpus for demand in demands[1:]),
        "GPU": sum(demand.gpus for demand in demands),
    }
    deadline = time.monotonic() + BUSY_WAIT_S
    while True:
        free = ray.available_resources()
        short = [kind for kind, amount in wanted.items() if amount > free.get(kind, 0) + 1e-6]
        if not short:
            return
        if time.monotonic() > deadline:
            kind = short[0]
            raise PlacementError(
                f"Cannot place this experiment. Wanted: {wanted[kind]:g} {kind}s. Available: "
                f"{free.get(kind, 0):g}, since others in this Ray cluster hold the rest. Call stop() on "
                f"earlier algorithms, or lower num_{kind.lower()}s_per_env_runner."
            )
        time.sleep(0.2)


def node_is_full() -> bool:
    """Whether the node's memory use is close to the level at which Ray starts killing workers."""
    threshold = float(os.environ.get("RAY_memory_usage_threshold", 0.95))  # noqa: SIM112 (Ray's own name)
    return memory_share_used() > threshold - MEMORY_MARGIN


@contextmanager
def _initialising() -> Iterator[None]:
    """Stops `ray.init` from replacing this program's signal handlers and crash handler."""
    with (
        keeping_handlers(),
        mock.patch("faulthandler.enable") if faulthandler.is_enabled() else nullcontext(),
    ):
        yield


@contextmanager
def _own_processes() -> Iterator[None]:
    """Makes processes started in the block survive a closed terminal, but die with this process."""
    children = ChildTracker()  # Ray's agents would outlive a killed driver
    with children.taking(), children.marking(), keeping_handlers():
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGHUP, signal.SIG_IGN)  # inherited; the last checkpoint needs the learners
        yield

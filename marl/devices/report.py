"""The types of `placement.json`, which docs/devices.md describes."""

from typing import TypedDict


class ProcessReport(TypedDict, total=False):
    """One process of a run, either as planned or as it reports itself once running."""

    role: str
    index: int
    node: int | str
    pid: int
    cpus: float
    gpu_share: float
    cuda_visible_devices: str | None
    gpus: list[dict[str, str | None]]
    devices: dict[str, str]
    notes: list[str]
    envs: int
    batched: bool
    simulators: list[dict[str, int]]
    models: list[dict[str, str]]
    serves: list[str]  # for a model server: the runners that it serves
    calls: int  # for a model server: calls answered
    batches: int  # for a model server: batches run


class Placement(TypedDict):
    """All the processes of a run."""

    simulated_gpus: int
    local: bool
    available: dict[str, float]
    envs: int
    processes: list[ProcessReport]

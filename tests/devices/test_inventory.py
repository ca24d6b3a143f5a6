from pathlib import Path
from unittest import mock

import pynvml
import pytest
from harness import marl_says

from marl.devices import cgroups, inventory
from marl.devices.inventory import GPU, select_gpus, take_stock
from marl.errors import PlacementError

EIGHT = [GPU(str(i), i, f"GPU-{i}abc{i}") for i in range(8)]


@pytest.mark.parametrize(
    ("visible", "indices"),
    [
        (None, list(range(8))),
        ("", []),
        ("-1", []),
        ("4,6", [4, 6]),
        ("6, 4", [6, 4]),
        ("GPU-5ab", [5]),
        ("GPU-", []),
        ("1,-1,2", [1]),
        ("1,9,2", [1]),
        ("0,0", []),
        ("NoDevFiles", []),
    ],
)
def test_visible_devices_are_read_as_cuda_reads_them(visible, indices):
    assert [gpu.index for gpu in select_gpus(visible, EIGHT)] == indices


def test_gpus_keep_the_names_they_were_given():
    assert [gpu.id for gpu in select_gpus("GPU-5ab,2,MIG-77", EIGHT)] == ["GPU-5ab", "2", "MIG-77"]


@pytest.fixture
def driver(monkeypatch, tmp_path):
    """A driver with three GPUs, whose functions a test may replace."""
    monkeypatch.setenv("CUDA_MPS_PIPE_DIRECTORY", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    inventory.warn_once.cache_clear()
    with mock.patch.multiple(
        pynvml,
        nvmlInit=lambda: None,
        nvmlShutdown=lambda: None,
        nvmlDeviceGetCount=lambda: 3,
        nvmlDeviceGetHandleByIndex=lambda index: index,
        nvmlDeviceGetUUID=lambda handle: f"GPU-{handle}f",
        nvmlDeviceGetName=lambda handle: "A100",
        nvmlDeviceGetComputeMode=lambda handle: pynvml.NVML_COMPUTEMODE_DEFAULT,
    ):
        yield pynvml


def test_nvml_supplies_the_gpus(driver):
    assert take_stock("1").gpus == [GPU("1", 1, "GPU-1f", "A100")]


@pytest.mark.parametrize("code", [pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_NO_PERMISSION])
def test_a_lost_or_forbidden_gpu_is_left_out_with_one_warning(driver, caplog, code):
    def handle(index):
        if index == 1:
            raise driver.NVMLError(code)
        return index

    driver.nvmlDeviceGetHandleByIndex = handle
    assert take_stock("").gpus == [] and not caplog.text
    assert [gpu.id for gpu in take_stock(None).gpus] == ["GPU-0f", "GPU-2f"]
    assert [gpu.uuid for gpu in take_stock("1").gpus] == ["GPU-2f"]
    assert caplog.text.count("GPU 1 is left out") == 1


def test_a_broken_driver_is_announced_and_an_absent_one_is_not(driver, caplog):
    driver.nvmlInit = mock.Mock(side_effect=driver.NVMLError(driver.NVML_ERROR_LIBRARY_NOT_FOUND))
    assert take_stock(None).gpus == [] and not caplog.text
    driver.nvmlInit = mock.Mock(side_effect=driver.NVMLError(driver.NVML_ERROR_LIB_RM_VERSION_MISMATCH))
    assert take_stock(None).gpus == [] and "No GPU can be used" in caplog.text


def test_an_exclusive_gpu_is_not_shared_except_through_one_server(driver):
    driver.nvmlDeviceGetComputeMode = lambda _: driver.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS
    plan = ["plan", "cue-matching", "num_env_runners=2", "num_cpus_per_env_runner=0.1"]
    halves = [*plan, "num_gpus_per_env_runner=0.5"]
    assert "exclusive-process mode, so runner 1 and runner 2" in marl_says(*halves, status=2)
    marl_says(*plan, "num_gpus_per_env_runner=1")
    marl_says(*halves, "perception_sharing=gpu")
    marl_says(*halves, "devices.perception=cpu")
    Path("control").touch()  # an MPS server's pipe
    marl_says(*halves)


GB = 2**30
SLURM_V2 = {
    "job/memory.max": 2 * GB,
    "job/memory.current": 2 * GB,
    "job/memory.stat": f"anon 5\nactive_file {GB // 16}\ninactive_file {GB // 16}",
    "job/cpu.max": "150000 100000",
    "job/step/memory.max": "max",
    "job/step/cpu.max": "max 100000",
}
DOCKER_V1 = {  # the container's group is mounted as the root, and not at its name
    "memory/memory.limit_in_bytes": 2 * GB,
    "memory/memory.usage_in_bytes": 2 * GB,
    "memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {GB // 8}",
    "cpu/cpu.cfs_quota_us": 100000,
    "cpu/cpu.cfs_period_us": 100000,
}


@pytest.mark.parametrize(
    ("membership", "files"),
    [("0::/job/step", SLURM_V2), ("4:memory:/docker/ab\n2:cpu,cpuacct:/docker/ab\n0::/", DOCKER_V1)],
)
def test_the_limits_of_a_job_or_a_container_count(monkeypatch, tmp_path, membership, files):
    for name, content in (files | {"membership": membership}).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"{content}\n")
    monkeypatch.setattr(cgroups, "MOUNT", tmp_path)
    monkeypatch.setattr(cgroups, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr("psutil.virtual_memory", lambda: mock.Mock(total=64 * GB, percent=10))
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(8))
    assert (inventory.usable_cpus(), cgroups.usable_memory()) == (1, 2 * GB)
    assert cgroups.memory_share_used() == 15 / 16
    said = marl_says("plan", "cue-matching", "replay_capacity=1e9", "replay_memory_mb=8000", status=2)
    assert "2 GB" in said


def test_simulated_gpus_take_the_visible_names():
    assert [gpu.id for gpu in take_stock("4,6", simulated_gpus=2).gpus] == ["4", "6"]
    assert [gpu.id for gpu in take_stock("", simulated_gpus=2).gpus] == ["0", "1"]
    with pytest.raises(PlacementError, match="CUDA_VISIBLE_DEVICES='4'"):
        take_stock("4", simulated_gpus=2)

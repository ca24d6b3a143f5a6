from unittest import mock

import pytest

from marl.devices import inventory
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


def test_nvml_supplies_the_gpus():
    with mock.patch.multiple(
        inventory.pynvml,
        nvmlInit=lambda: None,
        nvmlShutdown=lambda: None,
        nvmlDeviceGetCount=lambda: 2,
        nvmlDeviceGetHandleByIndex=lambda index: index,
        nvmlDeviceGetUUID=lambda handle: f"GPU-{handle}f",
        nvmlDeviceGetName=lambda handle: "A100",
    ):
        assert take_stock("1").gpus == [GPU("1", 1, "GPU-1f", "A100")]


def test_simulated_gpus_take_the_visible_names():
    assert [gpu.id for gpu in take_stock("4,6", simulated_gpus=2).gpus] == ["4", "6"]
    assert [gpu.id for gpu in take_stock("", simulated_gpus=2).gpus] == ["0", "1"]
    with pytest.raises(PlacementError, match="CUDA_VISIBLE_DEVICES='4'"):
        take_stock("4", simulated_gpus=2)

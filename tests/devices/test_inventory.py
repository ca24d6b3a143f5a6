from unittest import mock

import pytest

from marl.devices import inventory
from marl.devices.inventory import Card, select_cards, take_stock
from marl.errors import PlacementError

EIGHT = [Card(str(i), i, f"GPU-{i}abc{i}") for i in range(8)]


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
    assert [card.index for card in select_cards(visible, EIGHT)] == indices


def test_cards_keep_the_names_they_were_given():
    assert [card.id for card in select_cards("GPU-5ab,2,MIG-77", EIGHT)] == ["GPU-5ab", "2", "MIG-77"]


def test_nvml_supplies_the_cards():
    with mock.patch.multiple(
        inventory.pynvml,
        nvmlInit=lambda: None,
        nvmlShutdown=lambda: None,
        nvmlDeviceGetCount=lambda: 2,
        nvmlDeviceGetHandleByIndex=lambda index: index,
        nvmlDeviceGetUUID=lambda handle: f"GPU-{handle}f",
        nvmlDeviceGetName=lambda handle: "A100",
    ):
        assert take_stock("1").cards == [Card("1", 1, "GPU-1f", "A100")]


def test_simulated_cards_take_the_visible_names():
    assert [card.id for card in take_stock("4,6", simulated_gpus=2).cards] == ["4", "6"]
    assert [card.id for card in take_stock("", simulated_gpus=2).cards] == ["0", "1"]
    with pytest.raises(PlacementError, match="CUDA_VISIBLE_DEVICES='4'"):
        take_stock("4", simulated_gpus=2)

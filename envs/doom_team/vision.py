"""The first stages of a published ResNet-18, as the players' vision model."""

from pathlib import Path

import torch
from torch import Tensor, nn

from marl.errors import WeightsError
from marl.processes.events import cause_of

REPO = "timm/resnet18.a1_in1k"
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's
HORIZON = slice(48, 80)  # the rows of a 160 x 120 frame in which monsters appear
FEATURES = (20, 64)  # columns from left to right, and channels


def published_weights() -> Path:
    """The model's file, from the Hugging Face Hub or its cache."""
    from huggingface_hub import hf_hub_download  # an extra

    try:
        return Path(hf_hub_download(REPO, "model.safetensors"))
    except Exception as error:  # its HTTP errors have no common base class
        raise WeightsError(
            f"Cannot get {REPO} from the Hugging Face Hub ({cause_of(error)[:120]}). Download its "
            "model.safetensors elsewhere, and set env_config.weights=FILE."
        ) from None


class ResNetStages(nn.Module):
    """Maps uint8 frames `[B, 120, 160, RGB]` to features `[B, *FEATURES]` of the strip at the horizon.

    It uses only the early stages, which keep the positions that later stages discard.
    """

    independent_rows = True
    mean: Tensor
    std: Tensor

    def __init__(self) -> None:
        super().__init__()
        # The names are those in the published file.
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.layer1 = nn.Sequential(_Block(64), _Block(64))
        self.register_buffer("mean", 255 * torch.tensor(MEAN), persistent=False)
        self.register_buffer("std", 255 * torch.tensor(STD), persistent=False)
        self.register_load_state_dict_pre_hook(_drop_later_stages)

    def forward(self, frames: Tensor) -> Tensor:
        images = ((frames[:, HORIZON] - self.mean) / self.std).permute(0, 3, 1, 2)
        stem = nn.functional.max_pool2d(self.bn1(self.conv1(images)).relu(), 3, 2, 1)
        columns = nn.functional.adaptive_avg_pool2d(self.layer1(stem), (1, FEATURES[0]))
        return columns[:, :, 0].transpose(1, 2)


class _Block(nn.Module):
    """A basic residual block (He et al. 2016)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(width, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width)

    def forward(self, maps: Tensor) -> Tensor:
        return (maps + self.bn2(self.conv2(self.bn1(self.conv1(maps)).relu()))).relu()


def _drop_later_stages(module: nn.Module, state: dict[str, Tensor], *_: object) -> None:
    for name in [name for name in state if name.startswith(("layer2.", "layer3.", "layer4.", "fc."))]:
        del state[name]

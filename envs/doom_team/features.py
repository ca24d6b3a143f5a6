"""The observations of `doom-team` without `frames`. Stored policies and exports take exactly these."""

from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from marl.errors import WeightsError
from marl.processes.events import cause_of

REPO = "timm/resnet18.a1_in1k"
# That file's names for the layers of the stem and the first stage, in the order in which they run.
LAYERS = [
    f"{block}{kind}{number}"
    for block, numbers in (("", "1"), ("layer1.0.", "12"), ("layer1.1.", "12"))
    for number in numbers
    for kind in ("conv", "bn")
]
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

    It is transformers' ResNet under timm's names, since timm itself needs torchvision. Checkpoints name this
    class, and may hold weights that were pushed to it.
    """

    independent_rows = True
    mean: Tensor
    std: Tensor

    def __init__(self) -> None:
        from transformers import ResNetConfig, ResNetModel  # an extra

        super().__init__()
        self.resnet = ResNetModel(ResNetConfig(layer_type="basic", depths=[2], hidden_sizes=[64]))
        self.register_buffer("mean", 255 * torch.tensor(MEAN), persistent=False)
        self.register_buffer("std", 255 * torch.tensor(STD), persistent=False)
        own = [name for name, part in self.named_modules() if isinstance(part, nn.Conv2d | nn.BatchNorm2d)]
        self.register_state_dict_post_hook(partial(_rename, dict(zip(own, LAYERS, strict=True))))
        self.register_load_state_dict_pre_hook(partial(_rename, dict(zip(LAYERS, own, strict=True))))

    def forward(self, frames: Tensor) -> Tensor:
        maps = self.resnet(((frames[:, HORIZON] - self.mean) / self.std).permute(0, 3, 1, 2))[0]
        return nn.functional.adaptive_avg_pool2d(maps, (1, FEATURES[0]))[:, :, 0].transpose(1, 2)


def _rename(layers: dict[str, str], module: nn.Module, state: dict[str, Tensor], *_: object) -> None:
    """Gives these layers their other names, and drops the rest."""
    for name in list(state):
        (layer, _dot, kind), tensor = name.rpartition("."), state.pop(name)
        if layer in layers:
            state[f"{layers[layer]}.{kind}"] = tensor

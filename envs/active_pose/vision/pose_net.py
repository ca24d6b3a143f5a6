"""The 2D pose CNN."""

from pathlib import Path

import torch
from torch import Tensor, nn

CROP, MARGIN = 64, 1.1  # a crop's side in pixels, and its size relative to the person's box
JOINT_COUNT = 14
WEIGHTS = Path(__file__).with_name("pose_net.safetensors")


class PoseNet(nn.Module):
    """Maps uint8 crops `[B, CROP, CROP, BGRA]` to `[B, joints, 3]`: x, y and expected error, in crop widths.

    Each joint is the soft-argmax of its heatmap. `batch_norm` is for training; `fold` then merges it into the
    convolutions.
    """

    independent_rows = True
    grid: Tensor

    def __init__(self, batch_norm: bool = False) -> None:
        super().__init__()

        def block(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Sequential:
            convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2)
            norm = nn.BatchNorm2d(outputs) if batch_norm else nn.Identity()
            return nn.Sequential(convolution, norm, nn.ReLU(inplace=True))

        self.fine = nn.Sequential(block(3, 16, stride=2), block(16, 32, stride=2))  # 16 x 16
        self.coarse = nn.Sequential(block(32, 48, stride=2), block(48, 48))  # 8 x 8
        # Sees the whole body, to place joints that are hidden and to tell the target from a passer-by.
        self.body = nn.Sequential(block(48, 32, stride=2), nn.Flatten(), nn.Linear(32 * 16, 128), nn.ReLU())
        self.hint = nn.Linear(128, 48)
        self.rise = nn.Sequential(block(48, 32), nn.Upsample(scale_factor=2))
        self.heatmaps = nn.Sequential(block(32, 32), nn.Conv2d(32, JOINT_COUNT, 1))
        self.correction = nn.Linear(128, 3 * JOINT_COUNT)
        self.doubt = nn.Sequential(nn.Linear(128 + JOINT_COUNT, 64), nn.ReLU(), nn.Linear(64, JOINT_COUNT))
        steps = torch.linspace(0, 1, CROP // 4)
        self.register_buffer("grid", torch.cartesian_prod(steps, steps).flip(1), persistent=False)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, crops: Tensor) -> Tensor:
        fine = self.fine(crops[..., :3].float().div_(64).sub_(2).permute(0, 3, 1, 2))
        coarse = self.coarse(fine)
        body = self.body(coarse)
        features = fine + self.rise(coarse + self.hint(body)[..., None, None])
        heat = self.heatmaps(features).flatten(2).softmax(-1)  # [B, joints, cells]
        mean = heat @ self.grid
        spread = (heat @ self.grid.square() - mean.square()).sum(-1).clamp(min=1e-4).log()
        correction = self.correction(body).unflatten(1, (JOINT_COUNT, 3))
        log_error = self.doubt(torch.cat([body, spread.detach() / 4], 1)) + correction[..., 2] - 3
        return torch.cat([mean + 0.1 * correction[..., :2], log_error.clamp(-6, 1).exp()[..., None]], -1)

    def fold(self) -> "PoseNet":
        """This net in eval mode, with each batch norm merged into its convolution."""
        self.eval()
        for block in list(self.modules()):
            if isinstance(block, nn.Sequential) and isinstance(block[1], nn.BatchNorm2d):
                block[0], block[1] = nn.utils.fuse_conv_bn_eval(block[0], block[1]), nn.Identity()  # type: ignore[type-var]
        return self

"""The bundled CNN behind the interfaces that outside pose models have."""

import safetensors.torch
import torch

from marl.binaries.crowd_sim.crowd import JOINTS
from marl.envs.active_pose.skeleton import COCO17
from marl.envs.active_pose.vision.pose_net import CROP, MARGIN, WEIGHTS, PoseNet

ABOUT = {"input_size": [CROP, CROP], "margin": MARGIN}


class Coco(torch.nn.Module):
    """From RGB with ImageNet's normalisation to COCO's 17 joints: x and y in pixels, and a score."""

    def __init__(self):
        super().__init__()
        self.net = PoseNet()
        self.net.load_state_dict(safetensors.torch.load_file(WEIGHTS))
        self.register_buffer(
            "order", torch.tensor([JOINTS.index(name) if name in JOINTS else 0 for name in COCO17])
        )
        self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406]))
        self.register_buffer("std", torch.tensor([0.229, 0.224, 0.225]))

    def forward(self, images):
        found = self.net(255 * (images.permute(0, 2, 3, 1) * self.std + self.mean).flip(-1))[:, self.order]
        return torch.cat([CROP * found[..., :2], 1 / (1 + 20 * found[..., 2:])], -1)


class Heatmaps(Coco):
    def forward(self, images):
        x, y, score = super().forward(images)[..., None, None].unbind(2)
        cells = 4 * (torch.arange(CROP // 4) + 0.5)
        return {
            "loss": None,
            "heatmaps": score * (-((cells - x) ** 2 + (cells[:, None] - y) ** 2) / 72).exp(),
        }

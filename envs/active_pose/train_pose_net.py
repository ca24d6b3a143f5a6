"""Retrains the pose CNN on rendered crops: `python -m marl.envs.active_pose.train_pose_net --out FILE`."""

import argparse
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from marl.binaries.crowd_sim.crowd import Crowd
from marl.binaries.crowd_sim.render import Camera, mask_color, render
from marl.envs.active_pose import flight
from marl.envs.active_pose.options import Options
from marl.envs.active_pose.vision.crops import cut_crop, find_boxes
from marl.envs.active_pose.vision.pose_net import CROP, JOINT_COUNT, MARGIN, PoseNet
from marl.simulators.geometry import camera_axes

BATCH = 32


def render_examples(count: int, seed: int) -> tuple[Tensor, Tensor]:
    """Renders crops and their joints from all over the flight envelope, leaving no blind spot to exploit."""
    rng = np.random.default_rng(seed)
    crops = np.empty((count, CROP, CROP, 3), np.uint8)
    joints = np.empty((count, JOINT_COUNT, 2), np.float32)
    color = np.array([int.from_bytes(mask_color(0))], np.uint32)
    done, task = 0, Options.check({})
    width, height = task.resolution
    while done < count:
        crowd = Crowd(int(rng.integers(1, 13)), int(rng.integers(2**40)))
        for _ in range(8):
            for _ in range(4):
                crowd.step()
            body = crowd.joints[0]
            distance, bearing = rng.lognormal(np.log(300), 0.65), rng.uniform(0, 2 * np.pi)
            place = body.mean(0) + distance * np.array([np.cos(bearing), np.sin(bearing), 0])
            place[2] = rng.uniform(task.lowest, task.highest)
            pitch, yaw = flight.aim(place, body.mean(0) + rng.normal(0, [25, 25, 8]))
            view = render(crowd, Camera(tuple(place), (pitch, yaw, 0.0), task.fov, task.resolution))
            (box,) = find_boxes(view.object_mask, color)
            forward, right, up = camera_axes(pitch, yaw) @ (body - place).T
            if done == count or not box[4] or forward.min() < 5:
                continue
            frame = view.lit.view(np.uint8).reshape(height, width, 4)
            crop, (left, top, side) = cut_crop(frame, box, (CROP, CROP), MARGIN)
            scale = task.focal / forward
            pixels = np.stack([width / 2 + scale * right - left, height / 2 - scale * up - top], -1)
            crops[done], joints[done] = crop[..., :3], pixels / side
            done += 1
    return torch.from_numpy(crops), torch.from_numpy(joints)


def pose_loss(predicted: Tensor, joints: Tensor) -> Tensor:
    """A weighted joint distance, plus a Laplace likelihood that trains the net to predict its own error."""
    distance = ((predicted[..., :2] - joints).square().sum(-1) + 1e-8).sqrt()
    error = predicted[..., 2]
    # The weighting stops occluded joints from drowning out the visible ones, which triangulation relies on.
    placing = distance / error.detach().clamp(min=0.005) ** 0.7
    return (2 * placing + 0.2 * (distance.detach() / error + error.log())).mean()


def train(examples: int, steps: int, seed: int) -> PoseNet:
    """Trains a net on `examples` new crops, and returns it with its batch norm folded in."""
    torch.manual_seed(seed)
    crops, joints = render_examples(examples, seed)
    net = PoseNet(batch_norm=True)
    # Muon takes only matrices, so it gets flat views of the inner convolutions' kernels.
    kernels = [p for p in net.parameters() if p.ndim == 4 and p.shape[1] > 3 and p.shape[2] > 1]
    views = [_as_matrix(kernel.detach()) for kernel in kernels]
    others = [each for each in net.parameters() if all(each is not kernel for kernel in kernels)]
    optimizers = [torch.optim.Muon(views, weight_decay=0.02), torch.optim.AdamW(others, fused=True)]
    for step in range(steps):
        rows = torch.randint(examples, (BATCH,))
        loss = pose_loss(net(crops[rows]), joints[rows])
        net.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(net.parameters(), 2.0)
        for view, kernel in zip(views, kernels, strict=True):
            assert kernel.grad is not None
            view.grad = _as_matrix(kernel.grad)
        for optimizer, peak in zip(optimizers, (0.008, 0.002), strict=True):
            optimizer.param_groups[0]["lr"] = peak * min((step + 1) / 100, 1 - step / steps)
            optimizer.step()
        if step % 1000 == 0:
            print(f"step {step} of {steps}: loss {loss.item():.3f}", flush=True)
    return net.fold()


def _as_matrix(kernel: Tensor) -> Tensor:
    """A view of a channels-last kernel as a matrix."""
    return kernel.permute(0, 2, 3, 1).flatten(1)


def main() -> None:
    """Trains a net, saves it and prints its error."""
    parser = argparse.ArgumentParser(description="Retrain the pose CNN of the active-pose env.")
    parser.add_argument("--out", type=Path, required=True, help="a .safetensors file, for pose_model.weights")
    parser.add_argument("--examples", type=int, default=200_000, help="12 KB of memory each")
    parser.add_argument("--steps", type=int, default=32_000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.examples < 1 or options.steps < 20:
        parser.error("--examples must be at least 1, and --steps at least 20")
    options.out.parent.mkdir(parents=True, exist_ok=True)
    net = train(options.examples, options.steps, options.seed)
    safetensors.torch.save_file({k: v.contiguous() for k, v in net.state_dict().items()}, options.out)
    crops, joints = render_examples(min(options.examples, 2000), options.seed + 1)
    with torch.inference_mode():
        errors = CROP * (net(crops)[..., :2] - joints).norm(dim=-1)
    median, mean = errors.median(), errors.mean()
    print(f"Saved {options.out}. Error on new crops: median {median:.2f} px, mean {mean:.2f}.")


if __name__ == "__main__":
    main()

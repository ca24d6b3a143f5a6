"""Each kind of pose model's output, read by marl and by the model's own library.

A model finds a red, a green and a blue dot in its crop. Whoever cuts the crop and reads the output must
arrive at the dots in the frame. The libraries count from the first pixel's centre, and marl from its corner.
"""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from marl.envs.active_pose.options import Options
from marl.envs.active_pose.vision import decoders
from marl.envs.active_pose.vision.estimator import PoseEstimator
from marl.errors import ConfigError

DOTS = np.array([[131.3, 72.8], [170.6, 110.1], [150.2, 171.5]])
BOX, (WIDTH, HEIGHT) = [118, 50, 185, 190], (192, 256)
JOINTS = ["left_wrist", "right_wrist", "left_knee"]
_x, _y = np.meshgrid(np.arange(320), np.arange(240))
RGB = (255 * np.exp(-((_x[..., None] - DOTS[:, 0]) ** 2 + (_y[..., None] - DOTS[:, 1]) ** 2) / 18)).astype(
    "u1"
)
BGRA = np.dstack([RGB[..., ::-1], np.full_like(RGB[..., 0], 255)])


def dots_in(images):
    weights = images - images.amin((2, 3), keepdim=True) + 1e-12
    weights = weights / weights.sum((2, 3), keepdim=True)
    return weights.sum(2) @ torch.arange(float(WIDTH)), weights.sum(3) @ torch.arange(float(HEIGHT))


def bell(places, cells):
    return (-((torch.arange(cells) - places[..., None]) ** 2) / 8).exp()


class Bins(nn.Module):
    def __init__(self, split):
        super().__init__()
        self.split = split

    def forward(self, images):
        (x, y), split = dots_in(images), self.split
        return bell(split * x, split * WIDTH), 0.8 * bell(split * y, split * HEIGHT)


class Heatmaps(nn.Module):
    def __init__(self, cells):
        super().__init__()
        self.scales = (47 / 191, 63 / 255) if cells == "udp" else (1 / 4, 1 / 4)

    def forward(self, images):
        x, y = dots_in(images)
        return bell(self.scales[0] * x, 48)[..., None, :] * bell(self.scales[1] * y, 64)[..., None]


class Anchors(nn.Module):
    """YOLO's output: the target, a bystander of whom it is surer, and empty anchors."""

    def forward(self, images):
        keypoints = torch.stack([*(each + 0.5 for each in dots_in(images)), images.amax((2, 3))], -1).flatten(
            1
        )
        found = torch.zeros(len(images), 14, 30)
        found[:, :5, 7], found[:, 5:, 7] = torch.tensor([96, 128, 100, 200, 0.6]), keypoints
        found[:, :5, 3], found[:, 5:, 3] = torch.tensor([30, 100, 60, 160, 0.95]), 1
        return found


def estimator(model, **about):
    return PoseEstimator(Options.check({"pose_model": {"model": model, "joints": JOINTS, **about}}))


def found_by(model, **about):
    made = estimator(model, **about)
    order = np.argsort(made._scored)
    return made([[BGRA]], np.array([[[*BOX, 1.0]]]))[0, 0, order]


def through(model, crop):
    with torch.no_grad():
        return model(torch.tensor(crop).float().permute(2, 0, 1)[None])


def test_rtmposes_bins_read_as_rtmlib_reads_them():
    from rtmlib import RTMPose

    library = SimpleNamespace(model_input_size=(WIDTH, HEIGHT), mean=None)
    crop, middle, scale = RTMPose.preprocess(library, RGB, BOX)
    theirs, _ = RTMPose.postprocess(library, [each.numpy() for each in through(Bins(2), crop)], middle, scale)
    np.testing.assert_allclose(theirs[0], DOTS, atol=0.2)
    np.testing.assert_allclose(found_by(Bins, arguments={"split": 2})[:, :2], DOTS + 0.5, atol=0.2)
    np.testing.assert_allclose(found_by(Bins, arguments={"split": 8})[:, :2], DOTS + 0.5, atol=0.06)

    bins = [np.random.default_rng(0).random((2, 3, 2 * side)) for side in (WIDTH, HEIGHT)]
    theirs, _ = RTMPose.postprocess(library, bins, np.array([96, 128]), np.array([WIDTH, HEIGHT]))
    np.testing.assert_allclose(decoders.from_bins(*bins, (WIDTH, HEIGHT))[0] * (WIDTH, HEIGHT), theirs + 0.5)


def test_vitposes_heatmaps_read_as_transformers_reads_them():
    from transformers import VitPoseImageProcessorPil

    library, boxes = VitPoseImageProcessorPil(), [[[*BOX[:2], BOX[2] - BOX[0], BOX[3] - BOX[1]]]]
    heatmaps = Heatmaps("udp")(library(RGB, boxes=boxes, return_tensors="pt").pixel_values)
    theirs = library.post_process_pose_estimation(SimpleNamespace(heatmaps=heatmaps), boxes)[0][0][
        "keypoints"
    ]
    ours = found_by(Heatmaps, arguments={"cells": "udp"}, cells="udp")[:, :2]
    np.testing.assert_allclose(ours, theirs.numpy() + 0.5, atol=0.06)
    assert np.abs(found_by(Heatmaps, arguments={"cells": "udp"})[:, :2] - ours).max() > 0.4


def test_msra_heatmaps_have_their_first_cell_on_the_first_pixel():
    ours = found_by(Heatmaps, arguments={"cells": "msra"}, cells="msra")
    np.testing.assert_allclose(ours[:, :2], DOTS + 0.5, atol=0.06)


def test_a_heatmaps_peak_is_found_between_cells():
    x, y = np.meshgrid(np.arange(8) + 0.5, np.arange(12) + 0.5)
    heatmaps = np.array([[0.9 * np.exp(-((x - 2.8) ** 2 + (y - 7.1) ** 2) / 8), 0 * x]])
    places, scores = decoders.peaks(heatmaps)
    np.testing.assert_allclose(places[0], [[2.8 / 8, 7.1 / 12], [0.5 / 8, 0.5 / 12]])
    assert scores[0] == pytest.approx([0.87, 0], abs=0.01)


def test_of_yolos_people_the_one_in_the_targets_box_is_read_from_pixels_of_0_to_1():
    ours = found_by(Anchors)
    np.testing.assert_allclose(ours[:, :2], DOTS + 0.5, atol=0.06)
    assert ours[:, 2] == pytest.approx(0.01 * 175 / 0.98, rel=0.02)  # the dots' brightness is their score


def test_yolos_anchors_read_as_ultralytics_reads_them():
    pytest.importorskip("ultralytics")  # under the AGPL, so no extra brings it
    from ultralytics.nn.tasks import PoseModel
    from ultralytics.utils.nms import non_max_suppression

    torch.manual_seed(0)
    with torch.no_grad():
        anchors = PoseModel("yolo11n-pose.yaml", nc=1).eval()(torch.rand(1, 3, HEIGHT, WIDTH))[0]
    anchors = anchors.clone()
    anchors[:, 4], anchors[0, 4, [500, 900]] = 0, torch.tensor([0.9, 0.5])
    people = non_max_suppression(anchors.clone(), nc=1)[0].numpy()
    assert len(people) == 2
    for person in people:
        for output in (anchors.numpy(), people[None]):
            places, scores = decoders.from_candidates(output, 17, (WIDTH, HEIGHT), person[None, :4])
            np.testing.assert_allclose(
                np.c_[places[0] * (WIDTH, HEIGHT), scores[0]].ravel(), person[6:], 1e-5
            )


@pytest.mark.parametrize("experts", [1, 3])
def test_the_hubs_vitpose_gets_cocos_expert_unless_another_is_named(experts):
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "part_features": 8}
    backbone = transformers.VitPoseBackboneConfig(**sizes, out_indices=[1], num_experts=experts)
    torch.manual_seed(0)
    config = transformers.VitPoseConfig(backbone_config=backbone, num_labels=3, initializer_range=0.5)
    (model := transformers.VitPoseForPoseEstimation(config).eval()).save_pretrained("repo")
    crops = np.random.default_rng(0).integers(256, size=(2, HEIGHT, WIDTH, 4), dtype="u1")
    for index, about in ((0, {}), (experts - 1, {"inputs": {"dataset_index": experts - 1}})):
        made = estimator("repo", mean=[0, 0, 0], std=[1, 1, 1], **about)
        images = torch.tensor(crops[..., [2, 1, 0]]).permute(0, 3, 1, 2) / 255
        theirs = model(images, dataset_index=torch.tensor([index] * 2)).heatmaps.detach()
        np.testing.assert_allclose(made._chosen(made._run(crops))[1][0], theirs, atol=1e-3)
        assert made._spec.cells == "udp"


@pytest.mark.parametrize(
    ("model", "about", "cause"),
    [
        (Bins, {}, "arguments do not fit .* missing a required argument: 'split'"),
        (Bins, {"arguments": {"split": 2, "splat": 1}}, "unexpected keyword argument 'splat'"),
        ("pose.onnx", {"arguments": {"split": 2}}, "pose.onnx is a saved model"),
        (Bins, {"arguments": {"split": 2}, "cells": "udp"}, "gives heatmaps, but this gives bins"),
        (Anchors, {"joints": "coco17"}, r"YOLO's \[B, 56, anchors\]. It gave \[\[2, 14, 30\]\]"),
        (Anchors, {"inputs": {"dataset_index": 0}}, "`inputs` has its other inputs"),
    ],
)
def test_a_description_that_does_not_fit_the_model_is_refused(model, about, cause):
    with pytest.raises(ConfigError, match=cause):
        estimator(model, **about)

"""Active pose without perfect masks: a detector, the tracker, and the noisy stand-in."""

from contextlib import closing

import cv2
import numpy as np
import pytest
import torch
from harness import active_pose, flown, mean_error
from torch import nn

from marl.binaries.crowd_sim.crowd import Crowd
from marl.binaries.crowd_sim.render import Camera, mask_color, render
from marl.binaries.crowd_sim.scenes import SCENES
from marl.envs.active_pose import flight
from marl.envs.active_pose.model_options import Detector
from marl.envs.active_pose.options import Options
from marl.envs.active_pose.vision.box_noise import with_noise
from marl.envs.active_pose.vision.crops import find_boxes
from marl.envs.active_pose.vision.detector import PersonDetector
from marl.envs.active_pose.vision.tracker import Tracker
from marl.errors import ConfigError

FRAMES = [np.random.default_rng(0).integers(256, size=(120, 160, 4), dtype="u1")] * 2
# At 320 x 240: a person, the same one again, a dog, and someone doubtful.
ROWS = torch.tensor(
    [[40, 20, 80, 120, 0.9, 0], [42, 20, 80, 122, 0.8, 0], [200, 9, 260, 50, 0.99, 1], [9, 9, 30, 90, 0.2, 0]]
)


class Fixed(nn.Module):
    def __init__(self, form):
        super().__init__()
        self.form = form

    def forward(self, images):
        assert images.shape[1:] == (3, 240, 320) and images.max() <= 1
        boxes, scores, labels = ROWS[:, :4], ROWS[:, 4], ROWS[:, 5].long()
        if self.form == "torchvision":
            return [{"boxes": boxes, "scores": scores, "labels": labels} for _ in images]
        if self.form == "anchors":
            classes = scores[:, None] * torch.eye(3)[labels]
            rows = torch.cat([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2], classes], 1)
            return torch.cat([rows, torch.zeros(90, 7)]).T.expand(len(images), -1, -1)
        return {"rows": ROWS, "people": ROWS[labels == 0, :5], "logits": torch.rand(100, 92)}[
            self.form
        ].expand(len(images), -1, -1)


def detector(**spec):
    return PersonDetector(Detector.check(spec), (160, 120))


@pytest.mark.parametrize("form", ["rows", "people", "anchors", "torchvision"])
def test_every_form_of_output_gives_the_one_sure_person_in_the_frames_pixels(form):
    found = detector(model=Fixed, arguments={"form": form}, input_size=[320, 240])(FRAMES)
    np.testing.assert_allclose(found, [[[20, 10, 40, 60, 0.9]]] * 2, 1e-6)


def test_another_class_may_be_the_people_and_a_wrong_description_is_refused():
    about = {"model": Fixed, "arguments": {"form": "anchors"}, "input_size": [320, 240]}
    np.testing.assert_allclose(detector(**about, label=1)(FRAMES)[0], [[100, 4.5, 130, 25, 0.99]], 1e-6)
    assert detector(**about, label=2)(FRAMES)[0].shape == (0, 5)
    with pytest.raises(ConfigError, match=r"must give boxes.*It gave \[\[2, 100, 92\]\]"):
        detector(**about | {"arguments": {"form": "logits"}})
    with pytest.raises(ConfigError, match=r"shape \[2, 3, 120, 160\].*detector.input_size"):
        detector(**about | {"input_size": None})


def test_a_hub_detector_gives_the_boxes_that_its_own_pipeline_does():
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 16}
    config = transformers.YolosConfig(
        **sizes, num_detection_tokens=8, id2label={0: "dog", 1: "person"}, initializer_range=0.4
    )
    (model := transformers.YolosForObjectDetection(config).eval()).save_pretrained("repo")
    processor = transformers.YolosImageProcessorPil(size={"shortest_edge": 96, "longest_edge": 128})
    processor.save_pretrained("repo")
    outputs = model(**processor(images=FRAMES[0][..., [2, 1, 0]], return_tensors="pt"))
    theirs = processor.post_process_object_detection(outputs, 0.0, [(120, 160)])[0]
    best = theirs["scores"].argmax()
    ours = detector(model="repo", label=int(theirs["labels"][best]), threshold=0.0)(FRAMES)[0][0]
    wanted = torch.cat([theirs["boxes"][best], theirs["scores"][best, None]]).detach().numpy()
    np.testing.assert_allclose(ours, wanted.clip(0, [160, 120, 160, 120, 1]), atol=1e-2)
    with pytest.raises(ConfigError, match=r"label to the class of people among.*'person'"):
        detector(model="repo", label=5)


def followed(scene, seed, steps=120):
    """The share of views in which the tracker picks the target's box out of a detector's, in any order."""
    options = Options.check({"scene": scene, "box_noise": True})
    crowd, rng = Crowd(options.people, seed, SCENES[scene]), np.random.default_rng(seed)
    colors = np.array([mask_color(person) for person in range(options.people)]) @ [2**16, 2**8, 1]
    tracker, right = Tracker(options, crowd.joints[0].mean(0)), []
    for _ in range(steps):
        middle = crowd.joints[0].mean(0)
        positions = flight.confine(flight.ring(options) * [0.7, 0.7, 1] + middle * [1, 1, 0], options)
        angles = flight.aim(positions, middle)
        poses = zip(positions, angles, strict=True)
        views = [render(crowd, Camera(tuple(at), (*turn, 0), 90, (160, 120))) for at, turn in poses]
        frames = [view.lit[..., None].view("u1") for view in views]
        true = np.array([find_boxes(view.object_mask, colors.astype("u4")) for view in views])
        noisy = with_noise(true[None], [rng], options)[0]
        found = [rng.permutation(each[each[:, 4] > 0]) for each in noisy]
        picked = tracker(frames, found, positions, angles)[:, 0]
        right += list((picked == noisy[:, 0]).all(-1)[noisy[:, 0, 4] > 0])
        crowd.step()
    return np.mean(right)


@pytest.mark.parametrize(("scene", "least"), [("open", 0.95), ("crowd", 0.9), ("hall", 0.9)])
def test_the_tracker_keeps_the_target(scene, least):
    assert np.mean([followed(scene, seed) for seed in range(2)]) > least  # a guess is right in under 0.3


class Foreground(nn.Module):
    """A detector for the bundled simulator, whose background has four colours."""

    def forward(self, images):
        found = torch.zeros(len(images), 20, 5)
        for boxes, image in zip(found, images, strict=True):
            colors = (255 * image).round().permute(1, 2, 0).numpy() @ [2**16, 2**8, 1]
            shown = np.isin(colors, [0x969692, 0xA9A9A4, 0x7F9470, 0xBCD6EE], invert=True).astype("u1")
            for box, (x, y, w, h, _) in zip(
                boxes, cv2.connectedComponentsWithStats(shown)[2][1:], strict=False
            ):
                box[:] = torch.tensor([x, y, x + w, y + h, int(h > 8)])
        return found


def test_cameras_follow_the_target_by_a_detector_and_read_no_mask():
    with closing(active_pose(2, people=2, detector=Foreground)) as env:
        steps = flown(env, "formation", 40)
        assert env._tier.captures[0].masks == []
    assert mean_error(steps[10:]) < 60 and mean_error(steps, "lost_target") < 0.05


def test_a_detector_that_finds_no_one_is_reported_and_shows_in_the_metrics(caplog):
    spec = {"model": Foreground, "threshold": 1}
    with closing(active_pose(1, people=1, detector=spec)) as env:
        assert mean_error(flown(env, "fixed", 20)[10:], "lost_target") > 0.5
    assert "No camera sees anyone with the detector" in caplog.text


def test_noisy_boxes_err_as_much_as_is_asked():
    options = Options.check({"box_noise": {"edges": 0.1, "missed": 0.2, "smallest": 0.25}})
    boxes = np.tile([[60.0, 30, 80, 90, 7], [10, 10, 20, 39, 7], [0, 0, 0, 0, 0]], (1, 4000, 1, 1))
    noisy = with_noise(boxes, [np.random.default_rng(0)], options)[0]
    found = noisy[noisy[:, 0, 4] > 0, 0]
    assert len(found) / 4000 == pytest.approx(0.8, abs=0.02) and not noisy[:, 1:].any()
    np.testing.assert_allclose(found.mean(0), boxes[0, 0, 0], atol=0.3)
    np.testing.assert_allclose(found.std(0), [2, 6, 2, 6, 0], 0.05)


def test_noisy_boxes_cost_accuracy_and_a_seed_repeats_them():
    def error(**config):
        with closing(active_pose(1, people=2, **config)) as env:
            return [mean_error(flown(env, "formation", 25)) for _ in range(2)]

    (noisy, again), (clean, _) = error(box_noise=True), error()
    assert noisy == again > 1.2 * clean

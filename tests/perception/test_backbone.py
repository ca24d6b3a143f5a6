"""`perception`: what the model is given, and what is taken from it."""

from pathlib import Path

import cameras
import numpy as np
import pytest
import torch
from harness import events, marl_says, trainer_for
from PIL import Image

from marl.config.experiment import load_experiment
from marl.errors import ConfigError
from marl.perception.backbone.outputs import chosen_output, pooled
from marl.perception.backbone.settings import Perception
from marl.runs.perception import own_copy

FRAMES = np.random.default_rng(0).integers(64, 192, (2, 20, 24, 3), np.uint8)


def features(frames=FRAMES, **settings):
    return own_copy(Perception.check(settings), None)(frames, 0.0, 255.0)


def first_observation(perception, **env_config):
    """The first agent's frame, and the camera's features in the policy's row."""
    with trainer_for("ppo", "cameras:Spots", env_config=env_config, perception=perception) as trainer:
        envs, leaf = (
            trainer.runners.runners[0].env,
            dict(trainer.team.agents[0].observation["entries"])["camera"],
        )
        row = envs.reset(np.arange(1), [0]).obs[0, 0]
        return envs.observed(0)[0]["camera"], row[:-1].reshape(leaf["shape"])


def test_a_hub_model_gets_its_own_preprocessing_and_keeps_where_things_are():
    model, processor = cameras.save_vit()
    with torch.no_grad():
        outputs = model.vit(**processor(list(FRAMES), return_tensors="pt"), output_hidden_states=True)
    tokens, close = outputs.last_hidden_state.numpy(), {"atol": 0.1}  # Pillow rounds to whole levels
    patches = tokens[:, 1:].reshape(2, 4, 4, 8)
    assert patches.std((1, 2)).min() > 0.1
    np.testing.assert_allclose(features(model="vit"), patches, **close)
    np.testing.assert_allclose(features(model="vit", pooling="cls"), tokens[:, 0], **close)
    np.testing.assert_allclose(features(model="vit", pooling="max"), patches.max((1, 2)), **close)
    np.testing.assert_allclose(features(model="vit", pooling=[1, 4]), patches.mean(1, keepdims=True), **close)
    early = outputs.hidden_states[1][:, 1:].mean(1)
    np.testing.assert_allclose(features(model="vit", layer=0, pooling="mean"), early, **close)
    assert features(model="vit", layer="logits").shape == (2, 2)
    assert features(model="vit", size=[16, 24]).shape == (2, 2, 3, 8)


def saved(model, side=32):
    import transformers

    model.save_pretrained("model")
    transformers.ViTImageProcessorPil(size={"height": side, "width": side}).save_pretrained("model")
    return {"model": "model", "pooling": "none"}


def test_a_masked_autoencoder_sees_every_patch_in_its_place():
    import transformers

    config = transformers.ViTMAEConfig(image_size=32, patch_size=8, **cameras.TINY)
    given = features(**saved(model := transformers.ViTMAEModel(config).eval()))
    shown = own_copy(Perception.check({"model": "model"}), None)(FRAMES, 0.0, 255.0, show=True)
    model.config.mask_ratio, in_order = 0.0, torch.arange(16.0).expand(2, -1)
    with torch.no_grad():
        wanted = model(2 * torch.tensor(shown) - 1, noise=in_order).last_hidden_state[:, 1:]
    np.testing.assert_allclose(given, wanted.reshape(2, 4, 4, 8), atol=1e-4)


def test_a_model_that_pads_its_picture_keeps_its_grid():
    import transformers

    config = transformers.SwinConfig(embed_dim=4, depths=[1] * 3, num_heads=[1] * 3, window_size=2)
    assert features(**saved(transformers.SwinModel(config), side=50)).shape == (2, 4, 4, 16)  # 13, 7, 4


@pytest.mark.parametrize(("name", "picture"), [("predicted_depth", (32, 64)), ("depth", (32, 60))])
def test_depth_is_a_map_with_one_channel(name, picture):
    depth, patch = torch.rand(2, 32, 60), 8 if name == "predicted_depth" else None  # 32 rows, and 32 patches
    given = pooled(chosen_output({name: depth}, None), picture, patch, None)
    torch.testing.assert_close(given[..., 0], torch.nn.functional.adaptive_avg_pool2d(depth, 4))


@pytest.mark.filterwarnings("ignore")  # of tracing
@pytest.mark.parametrize("is_training", [True, False])
def test_a_model_that_was_traced_in_training_mode_is_reported(is_training):
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 2, 2), torch.nn.BatchNorm2d(4)).train(is_training)
    torch.jit.trace(model, torch.rand(2, 3, 16, 16)).save("traced.pt")
    first_observation("traced.pt")
    assert [".eval()" in each["message"] for each in events("features_vary")] == [True] * is_training


def test_the_default_grid_is_adaptive_average_pooling_of_the_cropped_picture():
    given = features(model="cameras:unchanged", crop=[2, 20, 1, 23], mean=0.5, std=[1, 2, 4])
    pictures = (torch.tensor(FRAMES[:, 2:, 1:23]) / 255 - 0.5) / torch.tensor([1, 2, 4])
    wanted = torch.nn.functional.adaptive_avg_pool2d(pictures.permute(0, 3, 1, 2), 4).permute(0, 2, 3, 1)
    np.testing.assert_allclose(given, wanted, atol=1e-6)


def test_layers_after_the_chosen_one_do_not_run():
    model, calls = own_copy(Perception.check({"model": "cameras:small", "layer": 1}), None), []
    model.module.core[2].register_forward_pre_hook(lambda *_: calls.append(None))
    assert model(FRAMES, 0.0, 255.0).shape == (2, 4, 4, 4) and not calls


class TimmLike(torch.nn.Module):
    """What marl reads of a timm model. timm itself needs a torchvision that CPU-only torch may lack."""

    def __init__(self, output_fmt):
        super().__init__()
        self.output_fmt, statistics = output_fmt, {"mean": (0.4, 0.5, 0.6), "std": (0.2, 0.25, 0.3)}
        self.pretrained_cfg = {"input_size": (3, 10, 16), "interpolation": "bicubic", **statistics}

    def forward_features(self, pictures):
        return pictures.permute(0, 2, 3, 1) if self.output_fmt == "NHWC" else pictures


@pytest.mark.parametrize("output_fmt", ["NCHW", "NHWC"])
def test_a_timm_model_brings_its_preprocessing_and_loses_its_head(output_fmt, monkeypatch):
    monkeypatch.setattr(cameras, "small", lambda: TimmLike(output_fmt))
    pictures = np.stack([Image.fromarray(each).resize((16, 10), Image.Resampling.BICUBIC) for each in FRAMES])
    wanted = (pictures / 255 - [0.4, 0.5, 0.6]) / [0.2, 0.25, 0.3]
    np.testing.assert_allclose(features(model="cameras:small", pooling="none"), wanted, atol=0.03)


@pytest.mark.parametrize(
    ("env_config", "as_rgb"),
    [
        ({"shape": (16, 20)}, lambda frame: np.dstack([frame] * 3) / 255),
        ({"shape": (16, 20, 1)}, lambda frame: frame.repeat(3, 2) / 255),
        ({"shape": (16, 20, 4)}, lambda frame: frame[..., :3] / 255),
        ({"shape": (16, 20), "high": 1}, lambda frame: np.dstack([frame] * 3)),
        ({"shape": (3, 16, 20)}, lambda frame: frame.transpose(1, 2, 0) / 255),
        ({"shape": (16, 20, 1), "dtype": "float32", "high": 8}, lambda frame: frame.repeat(3, 2) / 8),
        (
            {"shape": (1, 16, 20), "dtype": "uint16", "high": 400},
            lambda frame: np.dstack([frame[0]] * 3) / 400,
        ),
    ],
    ids=["grey", "one channel", "rgba", "mask", "channels first", "depth", "integer depth"],
)
def test_each_kind_of_image_reaches_the_model_as_rgb(env_config, as_rgb):
    frame, given = first_observation({"model": "cameras:unchanged", "pooling": "none"}, **env_config)
    np.testing.assert_allclose(given, as_rgb(frame), atol=1e-6)


def test_depth_without_bounds_takes_a_range():
    depth = {"shape": (16, 16, 1), "dtype": "float32", "high": "inf"}
    frame, given = first_observation(
        {"model": "cameras:unchanged", "pooling": "none", "range": [0, 100]}, **depth
    )
    np.testing.assert_allclose(given[..., :1], np.minimum(frame / 100, 1), atol=1e-6)


@pytest.mark.parametrize(
    ("settings", "env_config", "message"),
    [
        ({}, {"shape": (16, 16, 1), "dtype": "float32", "high": "inf"}, "'camera'.* Set perception.range"),
        ({}, {"shape": (16, 16, 6)}, "'camera' has the shape .*several frames"),
        ({}, {"shape": (4, 16, 16)}, "'camera' has the shape .*frame_stack"),
        ({}, {"shape": (8, 8), "dtype": "float32"}, "holds no image. Its entries are: camera, clock"),
        ({"keys": "camra"}, {}, "no 'camra'. Did you mean 'camera'"),
        ({"keys": ["clock"]}, {}, "'clock' is Box.*not an image"),
        ({"range": [0, 1]}, {}, "range is for images that are not uint8"),
        ({"layer": "head"}, {}, "no 'head'. Its parts include: 0, 1, 2"),
        ({"pooling": "cls"}, {}, "has no class token"),
        ({"pooling": 8}, {}, r"finer than the model's feature map, which is \[4, 4\]"),
        ({"crop": [0, 20, 0, 8]}, {}, "outside a frame of 16x16"),
        ({"crop": [0, 2, 0, 8]}, {}, r"failed on float pictures \[batch, 3, 2, 8\].*perception.size"),
        ({"fine_tune": "2", "layer": 1}, {}, "'2' has no parameter that the features depend on"),
        ({"model": "cameras:Spots"}, {}, "built a Spots, not a torch module"),
        ({"model": "cameras:resized"}, {}, "no arguments, but is missing a required argument: 'side'"),
    ],
)
def test_what_the_model_cannot_take_or_give_is_refused_by_name(settings, env_config, message):
    with pytest.raises(ConfigError, match=message):
        first_observation({"model": "cameras:small"} | settings, **env_config)


def test_a_model_in_place_of_what_builds_it_is_refused(monkeypatch):
    monkeypatch.setattr(cameras, "small", cameras.small())
    with pytest.raises(ConfigError, match="is a model already"):
        features(model="cameras:small")


def experiment(perception="cameras:small"):
    Path("spots.yaml").write_text(f"algorithm: ppo\nenv: cameras:Spots\nperception: {perception}\nseed: 0\n")
    return "spots.yaml"


def test_a_dotted_key_adds_to_a_file_that_names_only_the_model():
    perception = load_experiment(experiment(), ["perception.size=32"]).settings.perception
    assert (perception.model, perception.size) == ("cameras:small", [32, 32])
    assert load_experiment(experiment(), ["perception=none"]).settings.perception is None


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("perception=absent.onnx", "there is no file .*absent.onnx"),
        ("perception=absent:build", "there is no module 'absent'"),
        ("perception.lr=0.1", "set `fine_tune` too"),
        ("perception.pooling=avg", "one of mean, max, cls, none"),
        (
            "perception.fine_tune=true perception_sharing=gpu",
            "cannot be combined with perception_sharing=gpu",
        ),
        ("perception.fine_tune=true self_play=true", "cannot be combined with self_play"),
    ],
)
def test_bad_settings_are_refused_before_launch(overrides, message):
    with pytest.raises(ConfigError, match=message):
        load_experiment(experiment(), overrides.split())


def test_a_missing_package_or_model_gets_one_line(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    (line,) = marl_says("check", experiment("hf:nobody/nothing"), "--local", status=2).splitlines()
    assert "'nobody/nothing' cannot be loaded" in line and line.endswith("name its folder.")
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None if name == "transformers" else True)
    (line,) = marl_says("check", "spots.yaml", status=2).splitlines()
    assert line.endswith("needs transformers. Run: pip install 'marl-sim[models]'")


def test_check_shows_what_the_model_is_given_and_what_a_frame_costs(monkeypatch):
    monkeypatch.setattr("marl.envs.checker.STEPS", 20)
    depth = "env_config={shape: [16, 16, 1], dtype: float32}"
    said = marl_says("check", experiment(), "perception.size=32", depth, "--local")
    assert (
        " ms a frame on cpu" in said and "A 16x16x1 frame goes in at 32x32, and gives 4x4x3 features" in said
    )
    assert "will be flattened" not in said
    picture = np.asarray(Image.open("runs/spots-check.png"))
    assert picture.shape == (32, 66, 3) and 36 <= (picture[:, :32, 0] > 128).sum() <= 81  # the spot, doubled

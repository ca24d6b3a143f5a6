"""Normalising keeps sentinels and rare readings readable, and leaves ordinary inputs as they were."""

import numpy as np
import pytest
import torch
import traps
from harness import built, config_for, learn

from marl.algorithms.nn.encoders import Encoder
from marl.algorithms.nn.normalizers import InputNormalizer
from marl.algorithms.nn.weights import load_weights
from marl.config.algorithm_settings import QSettings


def after(readings, robust=True):
    """A function that normalises, once those readings have come in batches."""
    architecture = {"normalize_observations": True, "robust_normalization": robust}
    normalizer = InputNormalizer(1, architecture=architecture)
    for batch in torch.tensor(readings, dtype=torch.float32)[:, None].split(128):
        normalizer.update(batch, torch.tensor(True))
    return lambda *values: normalizer(torch.tensor(values, dtype=torch.float32)[:, None])[:, 0].numpy()


@pytest.mark.parametrize("share", [0.0005, 0.02, 0.5, 0.98])
@pytest.mark.parametrize(
    ("sentinel", "size"), [(1e6, 10), (-9999, 100), (1000, 1), (1e20, 0.01), (np.inf, 10)]
)
def test_a_sentinel_flattens_nothing(sentinel, size, share):
    random = np.random.default_rng(0)
    normalize = after(np.where(random.random(20_000) < share, sentinel, random.uniform(0, size, 20_000)))
    assert normalize(0, size) == pytest.approx([-1.73, 1.73], abs=0.25)
    assert normalize(sentinel) == pytest.approx(np.sign(sentinel) * 10, abs=0.01)


@pytest.mark.parametrize("sentinels", [(1e6, 9999), (0.95e6, 1.1e6)])
def test_several_or_noisy_sentinels_flatten_nothing(sentinels):
    random = np.random.default_rng(0)
    far = random.choice(sentinels, 20_000)
    normalize = after(np.where(random.random(20_000) < 0.3, far, random.uniform(0, 10, 20_000)))
    assert normalize(0, 10) == pytest.approx([-1.73, 1.73], abs=0.25)


@pytest.mark.parametrize("noise", [0, 0.02])
@pytest.mark.parametrize("levels", [(1, 2), (0.5, 0.7), (300, 400), (-1, -2)])
def test_the_levels_of_a_rare_signal_stay_apart(levels, noise):
    random = np.random.default_rng(0)
    alarms = (random.random(50_000) < 0.001) * random.choice(levels, 50_000)
    low, high = np.abs(after(alarms + random.normal(0, noise, 50_000))(*levels))
    assert low > 1 and high > low + 0.8


@pytest.mark.parametrize("kind", ["normal", "far from 0", "centimetres with -1 for none"])
def test_ordinary_inputs_are_standardised_as_ever(kind):
    random = np.random.default_rng(0)
    readings = {
        "normal": random.normal(0, 300, 5000),
        "far from 0": random.normal(1e5, 10, 5000),
        "centimetres with -1 for none": np.where(
            random.random(5000) < 0.3, -1, random.uniform(100, 5000, 5000)
        ),
    }[kind]
    assert after(readings)(*readings) == pytest.approx(after(readings, robust=False)(*readings), abs=1e-4)


def test_a_sensor_with_a_sentinel_is_learned_from():
    with built(
        config_for("ppo", traps.FarReading, num_envs_per_env_runner=8, evaluation_duration=50)
    ) as trained:
        learn(trained, 9.3, steps=12_000)  # random play gets 5


@pytest.mark.slow
def test_a_rare_alarm_is_learned_from():
    with built(
        config_for("ppo", traps.RareAlarm, num_envs_per_env_runner=32, evaluation_duration=32)
    ) as trained:
        learn(trained, 1, steps=60_000)  # random play gets 0


@pytest.mark.parametrize(("agents", "rows"), [(2, 128), (3, 144), (3, 1040), (4, 128), (5, 48), (6, 40)])
def test_every_agents_camera_counts_in_the_statistics_of_images(agents, rows):
    for bright in range(agents):
        encoder = Encoder([{"image": [4, 4, 1]}] * agents, 8, QSettings().architecture())
        pixels = torch.zeros(rows, agents, 16, dtype=torch.uint8)
        pixels[:, bright] = 240
        encoder.update_normalizers(torch.zeros(rows, agents, 0), pixels, torch.ones(rows, agents).bool())
        assert encoder.cnns[0].normalizer.mean.item() == pytest.approx(240 / agents, rel=0.3)


@pytest.mark.parametrize("is_old", [False, True])
def test_a_cnn_whose_output_has_drifted_below_zero_still_tells_images_apart(is_old):
    torch.manual_seed(0)
    encoder = Encoder([{"image": [8, 8, 3]}], 16, QSettings().architecture())
    encoder.cnns[0].layers[-1].bias.data.fill_(-50)
    if is_old:  # weights from before `image_layer_norm` keep their plain ReLU
        stored = {name: each.numpy() for name, each in encoder.state_dict(prefix="actor.").items()}
        del stored["actor.code_activation.layer_norm"]
        load_weights(encoder, stored, "actor.")
    pixels = torch.randint(256, (2, 1, 8 * 8 * 3), dtype=torch.uint8)
    first, second = encoder(torch.zeros(2, 1, 0), pixels, torch.ones(2, 1, dtype=torch.bool))
    assert torch.equal(first, second) == is_old

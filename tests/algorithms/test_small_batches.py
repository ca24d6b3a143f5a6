import numpy as np
import pytest
import torch
from gymnasium import spaces
from harness import group_of, random_stream

from marl.algorithms.nn.actors import QActor, StochasticActor
from marl.algorithms.nn.small_batches import ACTIVATIONS, SmallBatchStep
from marl.algorithms.nn.weights import load_weights
from marl.config.algorithm_settings import PPOSettings, QSettings
from marl.sampling.acting import OBSERVED, Exploration, NoiseGenerator


@pytest.mark.parametrize("layer_norm", [True, False])
@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
def test_numpy_gives_what_torch_gives_also_after_new_weights(activation, layer_norm):
    group, rng = group_of(spaces.Discrete(3)), np.random.default_rng(0)
    settings = PPOSettings.check(
        {"model_config": {"fcnet_activation": activation, "fcnet_hiddens": [8, 16, 4]}}
    )
    network = StochasticActor(group, settings.architecture()).network
    step, rows = SmallBatchStep(network), random_stream(group, 5)
    weights = {name: rng.normal(size=each.shape) for name, each in network.state_dict().items()}
    load_weights(
        network,
        {name: np.array(layer_norm if "layer_norm" in name else each) for name, each in weights.items()},
        "",
    )
    rows["obs"][0, 0, :2], rows["obs"][~rows["present"]] = [np.inf, -np.inf], np.nan
    wanted = network.step({name: torch.from_numpy(column) for name, column in rows.items()})[0].detach()
    assert SmallBatchStep.suits(network) and step.takes(rows["present"])
    np.testing.assert_allclose(
        step(rows["obs"], rows["present"]), wanted, rtol=1e-4, atol=1e-4, equal_nan=False
    )


@pytest.mark.parametrize(
    ("kind", "settings", "space"),
    [
        (QActor, QSettings(epsilon=0.5, dueling=True), spaces.Discrete(3)),
        (QActor, QSettings(epsilon=0.2, temperature=0.5), spaces.Discrete(3)),
        (StochasticActor, PPOSettings(), spaces.MultiDiscrete([3, 2])),
        (StochasticActor, PPOSettings(), spaces.Box(-1, 1, (2,))),
    ],
)
def test_numpy_explores_as_torch_does(kind, settings, space):
    torch.manual_seed(0)
    actor, rows = kind(group := group_of(space), settings.architecture()), random_stream(group, 40)
    actor.settings, rows["action_mask"][::2, ..., :1] = settings, False
    for parameter in actor.parameters():
        parameter.data.normal_(-0.5 * (parameter.shape[-1] == 2), 0.3)
    found = actor.explore_in_numpy(rows, rows["memory"], Exploration(np.random.default_rng(1), 0))
    obs = {name: torch.from_numpy(rows[name]) for name in OBSERVED}
    with torch.no_grad():
        wanted = actor.act(obs, torch.from_numpy(rows["memory"]), NoiseGenerator(np.random.default_rng(1)))
    np.testing.assert_allclose(found.actions, wanted.actions, atol=1e-4)
    assert found.columns.keys() == wanted.columns.keys()
    for name, column in found.columns.items():
        np.testing.assert_allclose(column, wanted.columns[name], atol=1e-4)


@pytest.mark.parametrize(
    "values", [{"recurrent": True}, {"share_weights": False}, {"normalize_observations": False}]
)
def test_other_networks_stay_in_torch(values):
    actor = StochasticActor(group_of(spaces.Discrete(3)), PPOSettings.check(values).architecture())
    assert not SmallBatchStep.suits(actor.network)

import random

import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete

DRAWN = []


@pytest.mark.parametrize("turn", range(2))
def test_every_test_meets_the_same_noise(turn):
    unseeded = [np.random.default_rng().random(), Discrete(2**40).sample()]
    DRAWN.append([random.random(), np.random.rand(), torch.rand(()).item(), *unseeded])
    assert DRAWN[-1] == DRAWN[0] and np.random.default_rng().random() != unseeded[0]
    assert unseeded[0] == np.random.default_rng(random.Random(0).getrandbits(128)).random()

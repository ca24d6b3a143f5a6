import gc
import os
import random
import sys
from pathlib import Path

import hypothesis
import pytest

# The test workers share two cores, so idle threads must not spin, and Ray's workers must not yield to them.
os.environ |= dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")
os.environ |= {
    "RAY_worker_niceness": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}
os.environ["PYTHONPATH"] = str(Path(__file__).parent / "support/startup")
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # hundreds of processes import marl

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def _seed_everything():
    import numpy as np  # only now that the counts of threads are set
    import torch

    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    # NumPy's source of entropy: for `default_rng()`, a space's `sample()`, and a run that names no seed.
    np.random.bit_generator.randbits = random.Random(0).getrandbits


@pytest.fixture(autouse=True, scope="module")
def _seeded_module():
    """For a module's own fixtures, which are set up before a test's."""
    _seed_everything()


@pytest.fixture(autouse=True)
def _seeded():
    _seed_everything()


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    if "ray.tune.trainable.trainable" in sys.modules:  # keeps algorithms' log folders out of the home folder
        monkeypatch.setattr(
            "ray.tune.trainable.trainable.DEFAULT_STORAGE_PATH", str(tmp_path / "ray_results")
        )


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    """For calibrations. The Hub's downloads stay where they are."""
    os.environ.setdefault(
        "HF_HOME",
        os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "huggingface"),
    )
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))  # for secrets


@pytest.fixture(autouse=True, scope="module")
def _no_ray_left_running():
    yield
    if "ray" in sys.modules:
        sys.modules["ray"].shutdown()


def pytest_collection_modifyitems(items):
    """Files that start Ray go first, so that the workers end together."""
    items.sort(key=lambda item: item.path.parent.name not in ("cli", "faults", "rllib", "tests"))


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all of torch and Ray


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA GPU")

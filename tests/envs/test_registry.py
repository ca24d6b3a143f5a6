import sys
from pathlib import Path

import pytest

import marl
from marl.envs import registry
from marl.errors import ConfigError


@pytest.fixture
def project(tmp_path, monkeypatch):
    Path("scenery.py").write_text(
        "import gymnasium, marl\n"
        "def make(cameras): return ('made', cameras)\n"
        "marl.register_env('named', lambda config: ('named', config))\n"
        "gymnasium.register('Scenery-v0', 'gymnasium.envs.classic_control:PendulumEnv')\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("scenery", None)
    registry.gymnasium.registry.pop("Scenery-v0", None)


def test_each_kind_of_name(project):
    marl.register_env("mine", dict)
    assert registry.find_creator("mine")({"a": 1}) == {"a": 1}
    assert registry.find_creator("scenery:make")({"cameras": 3}) == ("made", 3)
    assert registry.find_creator("scenery:named")({"a": 1}) == ("named", {"a": 1})
    assert registry.find_creator("scenery:Scenery-v0")({"g": 3.0}).unwrapped.g == 3
    assert registry.find_creator("CartPole-v1")({}).action_space.n == 2


def test_mistakes_get_the_nearest_name(project):
    with pytest.raises(ConfigError, match="Did you mean 'make'"):
        registry.find_creator("scenery:mak")
    with pytest.raises(ConfigError, match="Did you mean 'cameras'"):
        registry.find_creator("scenery:make")({"camera": 3})
    with pytest.raises(ConfigError, match="Did you mean 'active-pose'"):
        registry.check_name("active_pose", [])


def test_checking_a_name_imports_nothing(project):
    registry.check_name("scenery:make", ["."])
    assert "scenery" not in sys.modules

"""The built wheel, and the tutorial as a new user follows it: away from the checkout, with that wheel."""

import os
import re
import shlex
import shutil
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
from harness import ROOT, lines, run

HOMES = {"marl": "marl"} | {name: f"marl/{name}" for name in ("algorithms", "configs", "envs")}
HOMES["binaries/crowd_sim"] = "marl/binaries/crowd_sim"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A copy of the source, and its wheel."""
    folder = tmp_path_factory.mktemp("built")
    skipped = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")

    def ignore(folder, names):  # users' own simulator builds are large
        own = set(names) - {"crowd_sim", "__init__.py"} if Path(folder) == ROOT / "binaries" else set()
        return skipped(folder, names) | own | ({"runs"} if Path(folder) == ROOT else set())

    source = shutil.copytree(ROOT, folder / "source", symlinks=True, ignore=ignore)
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder, source)
    return source, *folder.glob("marl_sim-*.whl")


@pytest.fixture(scope="module")
def installed(built, tmp_path_factory):
    """Runs a command in a new environment. It borrows the other packages, but not the editable install."""
    venv.create(home := tmp_path_factory.mktemp("environment"))
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        home / "bin/python",
        "install",
        "--no-deps",
        built[1],
        PYTHONPATH="",
    )
    (packages,) = home.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return lambda program, *words: run(home / "bin" / program, *words, PYTHONPATH="").stdout


def test_the_wheel_holds_every_file_and_only_one_top_level_name(built):
    source, wheel = built
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    expected = {
        f"{home}/{file.relative_to(source / folder)}"
        for folder, home in HOMES.items()
        for file in (source / folder).rglob("*")
        if file.is_file()
    }
    assert packed == expected | {"marl/binaries/__init__.py"}


def test_the_tutorial(installed):
    os.makedirs("mes expériences")
    os.chdir("mes expériences")
    page, shown = (ROOT / "docs/tutorial.md").read_text(), ""
    for before, language, code in re.findall(r"(?s)(.*?)```(\w+)\n(.*?)```", page):
        if saved := re.search(r"Save this as `(.*?)`", before):
            Path(saved[1]).parent.mkdir(exist_ok=True)
            Path(saved[1]).write_text(code)
        elif language == "python":
            installed("python", "-c", code)
        else:
            shown += "".join(installed(*shlex.split(line)) for line in code.splitlines())
    assert "Warning" not in shown and "\x1b" not in shown and "on 4 runs" in shown
    assert lines("runs/first/metrics.jsonl")[-1]["episode_return"] > 9  # random play earns 2.5
    assert "env_config.noise=0.5" in Path("noise.html").read_text()


def test_the_demo_runs_beside_the_users_own_envs_and_configs(installed):
    for name in ("envs", "configs", "algorithms", "binaries"):
        Path(name).mkdir()
        Path(name, "__init__.py").write_text("raise ImportError('not marl')")
    assert str(ROOT) not in installed("python", "-c", "import marl.envs; print(marl.envs.__file__)")
    brief = [
        "stop.env_steps=100",
        "train_batch_size_per_learner=100",
        "min_sample_timesteps_per_iteration=0",
        "env_config.episode_steps=10",
    ]
    shown = installed(
        "marl", "train", "active-pose", *brief, "num_envs_per_env_runner=1", "final_evaluation_episodes=2"
    )
    assert re.search(r"(?s)runner 2.*formation.*mpjpe_mm.*Done", shown)

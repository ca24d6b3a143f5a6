"""The built wheel, and the tutorial as a new user follows it: away from the checkout, with that wheel."""

import json
import os
import re
import shlex
import shutil
import sys
import sysconfig
import uuid
import venv
import zipfile
from pathlib import Path

import pytest
from harness import ROOT, processes_marked, run, survivors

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
    away = {"PYTHONPATH": str(ROOT / "tests/support/startup")}
    return lambda program, *words, **more: run(home / "bin" / program, *words, **away, **more).stdout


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


@pytest.mark.slow
def test_the_tutorial(installed):
    os.makedirs("mes expériences")
    os.chdir("mes expériences")
    page, commands = (ROOT / "docs/tutorial.md").read_text(), []
    for before, language, code in re.findall(r"(?s)(.*?)```(\w+)\n(.*?)```", page):
        if saved := re.search(r"Save this as `(.*?)`", before):
            Path(saved[1]).parent.mkdir(exist_ok=True)
            Path(saved[1]).write_text(code)
        elif language == "python":
            commands.append(["python", "-c", code])
        else:
            commands += map(shlex.split, code.splitlines())
    script = ROOT / "tests/support/forked_commands.py"
    shown = installed("python", script, input="\n".join(map(json.dumps, commands)))
    assert "Warning" not in shown and "\x1b" not in shown and "covering 4 runs" in shown
    assert (
        json.loads(Path("runs/first/evaluation.json").read_text())["episode_return"] > 9
    )  # random play earns 2.5
    assert "env_config.noise=0.5" in Path("noise.html").read_text()


@pytest.mark.slow
def test_the_demo_runs_beside_the_users_own_envs_and_configs(installed):
    for name in ("envs", "configs", "algorithms", "binaries"):
        Path(name).mkdir()
        Path(name, "__init__.py").write_text("raise ImportError('not marl')")
    assert str(ROOT) not in installed("python", "-c", "import marl.envs; print(marl.envs.__file__)")
    mark = str(uuid.uuid4())
    brief = [
        "stop.env_steps=1000",
        "env_config.episode_steps=20",
        "num_envs_per_env_runner=2",
        "simulated_gpus=1",
    ]
    shown = installed(
        "marl", "train", "active-pose", *brief, "final_evaluation_episodes=4", "--out", "run", MARK=mark
    )
    assert re.search(r"(?s)Placement.*simulated.*steps.*mpjpe_mm.*policy.*fixed.*formation", shown)
    _, *runners = json.loads(Path("run/placement.json").read_text())["processes"]
    assert [(len(each["simulators"]), len(each["models"])) for each in runners] == [(2, 1)] * 2
    assert (
        5
        < json.loads(Path("run/evaluation.json").read_text())["baselines"]["fixed"]["metrics"]["mpjpe_mm"]
        < 50
    )
    assert len(list(Path("run/logs").glob("simulator-*"))) == 4 and not survivors(processes_marked(mark))

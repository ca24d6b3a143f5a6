import shutil
import sys
import zipfile
from pathlib import Path

from harness import ROOT, run

HOMES = {"marl": "marl"} | {name: f"marl/{name}" for name in ("algorithms", "configs", "envs")}
HOMES["binaries/crowd_sim"] = "marl/binaries/crowd_sim"


def test_the_wheel_holds_every_file_and_only_one_top_level_name():
    skipped = shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__")

    def ignore(folder, names):  # users' own simulator builds are large
        own = set(names) - {"crowd_sim", "__init__.py"} if Path(folder) == ROOT / "binaries" else set()
        return skipped(folder, names) | own

    source = shutil.copytree(ROOT, Path("source"), symlinks=True, ignore=ignore)
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", "dist", source)
    (wheel,) = Path("dist").glob("marl_sim-*.whl")
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    expected = {
        f"{home}/{file.relative_to(source / folder)}"
        for folder, home in HOMES.items()
        for file in (source / folder).rglob("*")
        if file.is_file()
    }
    assert packed == expected | {"marl/binaries/__init__.py"}

"""Packs the wheels with which `marl check-gpu` runs on an offline Python 3.12 machine.

    python benchmarks/pack_wheels.py FOLDER

docs/devices.md lists what that machine must have already.
"""

import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGES = [
    "ray", "gymnasium", "Farama-Notifications", "pettingzoo", "tensorboardX", "dm-tree", "lz4", "ormsgpack",
    "pydantic", "pydantic_core", "annotated-types", "typing-inspection", "typing_extensions",
    "jsonschema", "jsonschema-specifications", "referencing", "rpds-py", "ruamel.yaml",
]  # fmt: skip
PLATFORMS = ["manylinux_2_28", "manylinux_2_27", "manylinux_2_24", "manylinux_2_17", "manylinux2014"]
UNUSED = ("ray/jars/", "ray/dashboard/client/")  # Java's runtime, and the dashboard's pages
MOST_MIB = 55


def pip(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "pip", *map(str, arguments), "--quiet", "--no-deps"], check=True)


def copy_without_unused(wheel: Path, target: Path) -> None:
    with zipfile.ZipFile(wheel) as whole, zipfile.ZipFile(target, "w") as slim:
        for entry in whole.infolist():
            content = whole.read(entry)
            if entry.filename.endswith(".dist-info/RECORD"):
                lines = content.decode().splitlines(keepends=True)
                content = "".join(line for line in lines if not line.startswith(UNUSED)).encode()
            if not entry.filename.startswith(UNUSED):
                slim.writestr(entry, content)


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if old := list(folder.glob("*.whl")):
        sys.exit(
            f"{folder} holds {len(old)} wheels already, and pip refuses two versions of one. Remove them."
        )
    with tempfile.TemporaryDirectory() as scratch:
        target = [
            "--python-version=3.12",
            "--only-binary=:all:",
            *(f"--platform={p}_x86_64" for p in PLATFORMS),
        ]
        pip("download", *target, "--constraint", ROOT / "constraints.txt", "--dest", scratch, *PACKAGES)
        pip("wheel", ROOT, "--wheel-dir", scratch)
        for wheel in Path(scratch).glob("*.whl"):
            copy_without_unused(wheel, folder / wheel.name)
    size = sum(wheel.stat().st_size for wheel in folder.glob("*.whl")) / 2**20
    print(f"{folder} holds {size:.1f} MiB. Copy it to the machine, and there run:")
    print(f"  python3 -m pip install --no-index --no-deps --target site {folder.name}/*.whl")
    print("  PYTHONPATH=$PWD/site RLLIB_TEST_NO_JAX_IMPORT=1 python3 -m marl check-gpu")
    if size >= MOST_MIB:
        sys.exit(f"That is not under {MOST_MIB} MiB.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))

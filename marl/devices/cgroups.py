"""The limits that a container or a job scheduler sets for this process, under cgroup v1 or v2."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

MOUNT, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# For v2 and then v1: the files of the limit and of the use, and the prefix of totals in `memory.stat`.
MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def cpu_quotas() -> Iterator[float]:
    """Each limit on the number of cores that this process may keep busy."""
    for folder in _groups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # the other version's files, or a quota of "max"
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                if quota > 0:
                    yield quota / period


def usable_memory() -> int:
    """The bytes of memory that this process may use: the machine's, or a lower limit."""
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _memory_limits())])


def memory_share_used() -> float:
    """The fraction in use of the machine's memory, or of the limit that is nearest to being reached."""
    return max([psutil.virtual_memory().percent / 100, *(used / limit for limit, used in _memory_limits())])


def _memory_limits() -> Iterator[tuple[int, int]]:
    """Each limit, and the bytes that count against it. Cached files do not: the kernel can drop them."""
    for folder in _groups("memory"):
        for limit_file, use_file, prefix in MEMORY_FILES:
            with suppress(OSError, ValueError):  # the other version's files, or a limit of "max"
                limit, used = int((folder / limit_file).read_text()), 0
                with suppress(OSError):  # some sandboxes give only the limit
                    parts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                    cached = sum(int(parts.get(f"{prefix}{age}_file", 0)) for age in ("active", "inactive"))
                    used = int((folder / use_file).read_text()) - cached
                yield limit, used


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's group and of those above it. Slurm's limits are on one in between."""
    with suppress(OSError):
        for line in MEMBERSHIP.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                top, own = MOUNT / controller if controllers else MOUNT, Path(name.lstrip("/"))
                yield from (top / each for each in (own, *own.parents))

"""The port in `unrealcv.ini`, for builds that take no flag. All their instances share that one file."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from marl.faults.files import replace_file
from marl.faults.locks import locked

SECTION = "[UnrealCV.Core]"


@contextmanager
def port_in(ini: Path, port: int) -> Iterator[None]:
    """No other launch changes the file until this block ends, so stay in it until the program listens."""
    with locked(f"{ini}.lock"):
        replace_file(ini, _with_port(_read(ini), port))
        yield


def _read(ini: Path) -> str:
    content = ini.read_bytes() if ini.exists() else b""
    wide = content.startswith((b"\xff\xfe", b"\xfe\xff"))  # Unreal saves UTF-16 at times, and reads either
    return content.decode("utf-16" if wide else "utf-8-sig")


def _with_port(text: str, port: int) -> str:
    before, _, rest = text.partition(SECTION)
    own, bracket, after = rest.partition("\n[")
    own, found = re.subn(r"(?mi)^[ \t]*Port[ \t]*=[^\r\n]*", f"Port={port}", own)
    if not found:
        own = f"\nPort={port}" + (own or "\n")
    if before and not before.endswith("\n"):
        before += "\n"
    return before + SECTION + own + bracket + after

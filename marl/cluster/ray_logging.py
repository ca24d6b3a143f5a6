"""Keeping Ray's own messages off the screen, unless MARL_VERBOSE is set. Ray's log files still have them."""

import logging
import os
import re
import sys
from typing import Any

import ray
from ray._private.worker import print_to_stdstream

# Its Python loggers' lines, its C++ ones, and warnings from its own files.
RAYS_LINE = re.compile(
    r"\d{4}-\d\d-\d\d [\d:,]+\t[A-Z]+ \S+\.py:\d+ -- "
    r"|\[\d{4}-\d\d-\d\d [\d:,]+ [A-Z] \d+ \d+\]"
    r"|\S*/ray/\S+\.py:\d+: \w+Warning"
)


def is_wanted() -> bool:
    return bool(os.environ.get("MARL_VERBOSE"))


def hush() -> int:
    """Returns the level for Ray's logging in this process."""
    if not sys.stdout.isatty():  # a log wants no colours
        os.environ.setdefault("RAY_COLOR_PREFIX", "0")
    if is_wanted():
        return logging.INFO
    ray._private.worker.print_to_stdstream = _print_the_users_own
    return logging.ERROR


def _print_the_users_own(data: dict[str, Any], ignore_prefix: bool) -> None:
    """What envs print is kept. Ray prints a page for each death, and the journal has said that in a line."""
    if data.get("pid") not in ("raylet", "autoscaler", "gcs_server"):
        print_to_stdstream(
            data | {"lines": [line for line in data["lines"] if not RAYS_LINE.match(line)]}, ignore_prefix
        )

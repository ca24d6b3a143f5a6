"""Hides Ray's own messages unless MARL_VERBOSE is set. Ray's log files still have them."""

import logging
import os
import re
import sys

from marl.cluster import compat

# Matches lines from Ray's Python loggers and C++ loggers, and warnings raised in its files.
RAYS_LINE = re.compile(
    r"\d{4}-\d\d-\d\d [\d:,]+\t[A-Z]+ \S+\.py:\d+ -- "
    r"|\[\d{4}-\d\d-\d\d [\d:,]+ [A-Z] \d+ \d+\]"
    r"|\S*/ray/\S+\.py:\d+: \w+Warning"
)


def is_wanted() -> bool:
    """Whether the user has asked for Ray's messages."""
    return bool(os.environ.get("MARL_VERBOSE"))


def silence() -> int:
    """Filters the workers' output, and returns the level for Ray's logging in this process."""
    if not sys.stdout.isatty():  # no colour codes in a log file
        os.environ.setdefault("RAY_COLOR_PREFIX", "0")
    if is_wanted():
        return logging.INFO
    # Keep what envs print. Drop Ray's long report of each dead actor, which an event already sums up.
    compat.filter_worker_output(lambda line: not RAYS_LINE.match(line))
    return logging.ERROR

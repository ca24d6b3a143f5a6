"""Picks out the numbers that callbacks have logged, for the result's `custom`."""

from collections.abc import Mapping
from typing import Any

from marl.runs.metrics_log import numbers
from marl.runs.results import SamplingSummary

SECTIONS = ("env_runners", "evaluation", "learners", "timers")


def logged_by_callbacks(results: Mapping[str, Any]) -> dict[str, float]:
    """The numbers that callbacks logged in the trainer, on runners or in evaluation, by flat name."""
    found: dict[str, object] = {}
    for part in (results, results.get("env_runners", {})):
        found |= {key: value for key, value in part.items() if _is_custom(key)}
    if evaluation := results.get("evaluation"):
        found["evaluation"] = logged_by_callbacks(evaluation)
    return dict(numbers(found))


def _is_custom(key: str) -> bool:
    is_ours = key in SamplingSummary.__annotations__ or key in SECTIONS
    return not (is_ours or key.startswith(("episode_reward_", "episodes_this_iter")))

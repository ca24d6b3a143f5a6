"""Telling what callbacks have logged from the rest of an iteration's results."""

from collections.abc import Mapping
from typing import Any

from marl.runs.metrics_log import numbers
from marl.runs.results import SamplingSummary

RLLIBS = ("env_runner_group", "env_runners", "evaluation", "fault_tolerance", "learners", "timers")
COUNTERS = ("num_env_steps_sampled", "num_episodes", "num_training_step_calls_per_iteration")


def logged_by_callbacks(results: Mapping[str, Any]) -> dict[str, float]:
    """The numbers in RLlib's `step` results that callbacks logged, in the trainer or on runners."""
    found: dict[str, object] = {}
    for part in (results, results.get("env_runners", {})):
        found |= {key: value for key, value in part.items() if _is_custom(key)}
    if evaluation := results.get("evaluation"):
        found["evaluation"] = logged_by_callbacks(evaluation)
    return dict(numbers(found))


def _is_custom(key: str) -> bool:
    ours = key in SamplingSummary.__annotations__ or key.removesuffix("_lifetime_throughput") in COUNTERS
    return not (ours or key in RLLIBS or key.startswith(("episode_reward_", "episodes_this_iter")))

"""Results under the keys of Ray 1.x."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from marl.envs.groups import Team
from marl.errors import Refused

# Beginnings of its keys that are never reported, and what is. A trial that waits for one would never stop.
ABSENT = {
    "agent_timesteps_total": "timesteps_total, which counts env steps",
    "num_agent_steps_": "timesteps_total, which counts env steps",
    "num_env_steps_trained": "timesteps_total",
    "timesteps_since_restore": "timesteps_total",
    "info/": "timesteps_total, or learners/GROUP/NAME",
    "sampler_results/": "the same key at the top",
    "policy_reward_": "env_runners/module_episode_returns_mean/GROUP",
    "custom_metrics/": "env_runners/metrics/NAME for an env's own, or env_runners/NAME for a callback's",
}


def check_stop(keys: Iterable[str]) -> None:
    """Refuses Tune's stopping criteria that wait for an `ABSENT` key."""
    problems = {
        f"stop: {key!r} is never reported, so no trial would end. Use {instead}.": ("stop", key)
        for key in keys
        for start, instead in ABSENT.items()
        if key.removeprefix("evaluation/").startswith(start)
    }
    if problems:
        raise Refused(problems)


def episode_results(summary: Mapping[str, Any], team: Team, team_reward: str) -> dict[str, Any]:
    """From `summarise`'s statistics. As in Ray 1.x, an episode's reward is the sum over all its agents."""
    weights = {name: len(slots) if team_reward == "mean" else 1 for name, slots in team.members.items()}
    returns = summary["module_episode_returns_mean"]
    results = {
        "episode_reward_mean": sum(weight * returns.get(name, math.nan) for name, weight in weights.items()),
        "episode_len_mean": summary["episode_len_mean"],
    }
    if len(weights) == 1:  # the extremes of several groups' sum do not follow from their statistics
        (weight,) = weights.values()
        results["episode_reward_min"] = weight * summary["episode_return_min"]
        results["episode_reward_max"] = weight * summary["episode_return_max"]
    return results

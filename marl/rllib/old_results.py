"""Results under the keys of Ray 1.x."""

from collections.abc import Iterable, Mapping
from typing import Any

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


def episode_results(summary: Mapping[str, Any], episodes: int) -> dict[str, Any]:
    """From `summarise`'s statistics. As in Ray 1.x, an episode's reward is the sum over all its agents."""
    results = {"episode_len_mean": summary["episode_len_mean"], "episodes_this_iter": episodes}
    for statistic in ("mean", "min", "max"):
        results[f"episode_reward_{statistic}"] = summary[f"episode_summed_return_{statistic}"]
    return results

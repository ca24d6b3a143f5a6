"""Results under the keys of Ray 1.x."""

from collections.abc import Iterable

from marl.errors import Refused
from marl.runs.results import EpisodeSummary

# Prefixes of Ray 1.x's result keys that marl never reports, and what to use instead.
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
    """Refuses Tune's stopping criteria that wait for an `ABSENT` key, since no trial would ever stop."""
    problems = {
        f"stop: {key!r} is never reported, so no trial would end. Use {instead}.": ("stop", key)
        for key in keys
        for start, instead in ABSENT.items()
        if key.removeprefix("evaluation/").startswith(start)
    }
    if problems:
        raise Refused(problems)


def episode_results(summary: EpisodeSummary, episodes: int) -> dict[str, float]:
    """The summary under the old keys. As in Ray 1.x, an episode's reward is the sum over all its agents."""
    return {
        "episode_len_mean": summary["episode_len_mean"],
        "episodes_this_iter": episodes,
        "episode_reward_mean": summary["episode_summed_return_mean"],
        "episode_reward_min": summary["episode_summed_return_min"],
        "episode_reward_max": summary["episode_summed_return_max"],
    }

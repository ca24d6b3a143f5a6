"""Moving through a curriculum's stages."""

from collections.abc import Mapping, Sequence

from marl.config.curriculum import Stage
from marl.errors import ConfigError, nearest
from marl.sampling.rollout import Episode, summarise

FEWEST_EPISODES = 20  # that a stage is judged on


def reached_goal(stage: Stage, episodes: Sequence[Episode], env_steps: int, fewest: int) -> str:
    """The goal that a stage has met, in words, or nothing. `episodes` are its latest."""
    figures = {"env_steps": float(env_steps)}
    if is_judged := len(episodes) >= fewest:
        figures = _figures(episodes) | figures
    for name, goal in stage.until.items():
        if name in figures:
            value = figures[name]
            if value < goal["below"] if isinstance(goal, Mapping) else value >= goal:
                return f"{name} is {value:,.6g}"
        elif is_judged:
            known = [each for each in figures if not each.startswith("metrics/")]
            raise ConfigError(
                f"curriculum: none of {len(episodes)} episodes has reported {name!r}.{nearest(name, known)} "
                f"`until` takes: {', '.join(known)}."
            )
    return ""


def _figures(episodes: Sequence[Episode]) -> dict[str, float]:
    summary = summarise(episodes)
    return {
        **summary["metrics"],
        **{f"metrics/{name}": each for name, each in summary["metrics"].items()},
        **{f"group_returns/{name}": each for name, each in summary["module_episode_returns_mean"].items()},
        "episode_return": summary["episode_return_mean"],
        "episode_length": summary["episode_len_mean"],
    }

"""The types of what training and evaluation report. docs/runs.md says what each key means."""

import ast
from collections.abc import Mapping
from typing import Literal, NotRequired, TypedDict

Acting = Literal["greedy", "sampling"]


class EpisodeSummary(TypedDict):
    """Statistics of some episodes, under RLlib's names. They are NaN if there are none."""

    episode_return_mean: float
    episode_return_min: float
    episode_return_max: float
    episode_summed_return_mean: float
    episode_summed_return_min: float
    episode_summed_return_max: float
    episode_len_mean: float
    episode_len_min: float
    episode_len_max: float
    module_episode_returns_mean: dict[str, float]
    metrics: dict[str, float]
    failed_episodes: int
    cut_episodes: int


class CpuUse(TypedDict):
    """A runner's seconds on a core, and waiting for one."""

    cpu_seconds: float
    cpu_wait_seconds: float


class SamplingSummary(EpisodeSummary, CpuUse):
    """The latest training episodes, and the run's counters."""

    num_env_steps_sampled_lifetime: int
    num_episodes_lifetime: int
    weights_version: int
    weights_lag: int
    num_env_steps_sampled: int  # in this iteration
    num_episodes: int  # in this iteration
    num_env_steps_dropped: NotRequired[int]
    reward_per_step: float


class Ratings(TypedDict, total=False):
    """Self-play's Elo ratings, and the size of its pool."""

    rating: float
    ratings: dict[str, float]
    past_versions: int


class IterationResult(Ratings):
    """What `Algorithm.train` returns, as far as marl reads it."""

    training_iteration: int
    env_runners: SamplingSummary
    learners: dict[str, dict[str, float]]
    time_split: dict[str, float]
    events: dict[str, int]
    evaluation: NotRequired[dict[str, EpisodeSummary]]  # under `env_runners`
    curriculum_stage: NotRequired[int]
    custom: NotRequired[dict[str, float]]  # what callbacks have logged
    simulated_gpus: NotRequired[int]


class Interval(TypedDict):
    """A mean and its 95% interval, which a single value does not have."""

    mean: float
    low: float | None
    high: float | None


class Score(TypedDict):
    """How one player did on some episodes."""

    episode_return: float
    group_returns: dict[str, float]
    metrics: dict[str, float]
    by_episode: list[dict[str, float]]
    failed_episodes: int
    cut_episodes: int


class RivalScore(Score):
    """A baseline's score, with the policy's paired differences from it."""

    policy_minus_this: dict[str, Interval]


class Scores(Score):
    """`evaluation.json`: the policy's score beside its baselines'. `marl eval` adds the last three keys."""

    episodes: int
    baselines: dict[str, RivalScore]
    acting: Acting
    other_way: NotRequired[RivalScore]  # the score if it sampled in place of being greedy, or the reverse
    stand_in: NotRequired[RivalScore]
    checkpoint: NotRequired[str]
    simulated_gpus: NotRequired[int]
    env_config: NotRequired[dict[str, object]]  # what `--env-configs` has changed


class PairScore(Score):
    """How two runs' policies did as one team."""

    interval: Interval  # of `episode_return`


class CrossPlay(TypedDict):
    """What `marl eval --with` finds. In `table[row][column]`, each run plays its own list of agents."""

    episodes: int  # of each pair
    checkpoints: list[str]
    acting: list[Acting]
    row_agents: list[str]
    column_agents: list[str]
    table: list[list[PairScore]]


class Seat(TypedDict):
    """How one group of a run did against another's groups. It wins an episode by the higher return."""

    episode_return: float
    opponents_return: float
    margin: Interval
    won: int
    drawn: int
    lost: int  # with those that failed
    failed_episodes: int
    cut_episodes: int
    varied: bool  # whether any two episodes differed in length or returns


class Match(TypedDict):
    """What `marl eval --against` finds."""

    episodes: int  # in each seat
    checkpoint: str
    against: str
    seats: dict[str, Seat]


class EvaluationRow(TypedDict):
    """An evaluation, as a line of `metrics.jsonl` holds it."""

    episode_return: float
    episode_length: float
    group_returns: dict[str, float]
    metrics: dict[str, float]
    failed_episodes: NotRequired[int]
    cut_episodes: NotRequired[int]


class MetricsRow(Ratings):
    """A line of `metrics.jsonl`: one iteration."""

    iteration: int
    env_steps: int
    seconds: float
    time: float
    episodes: int
    episode_return: float
    reward_per_step: float
    episode_length: float
    group_returns: dict[str, float]
    metrics: dict[str, float]
    weights_version: int
    weights_lag: int
    time_split: dict[str, float]
    events: dict[str, int]
    learners: dict[str, dict[str, float]]
    failed_episodes: NotRequired[int]
    dropped_steps: NotRequired[int]
    input_updates: NotRequired[int]
    evaluation: NotRequired[EvaluationRow]
    curriculum_stage: NotRequired[int]
    custom: NotRequired[dict[str, float]]
    simulated_gpus: NotRequired[int]


def caution_of(score: Mapping[str, object]) -> str:
    """A note on how failed and cut episodes affect a score, or an empty string if it has none."""
    effects = {
        "failed_episodes": "failed, and scored no more than the worst that ended",
        "cut_episodes": "were cut by evaluation_config.max_episode_steps, and scored what they had earned",
    }
    return "; ".join(f"{score[key]} {effect}" for key, effect in effects.items() if score.get(key))


def unquoted(agent_name: str) -> str:
    """An agent's name as results give it. Inside marl, an id that is text is quoted, to tell "0" from 0."""
    return ast.literal_eval(agent_name) if agent_name[0] in "'\"" else agent_name

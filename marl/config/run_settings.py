"""The keys of an experiment that govern a run or a sweep, not its algorithm."""

import math
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from marl.schema import values as kinds
from marl.schema.section import Section, Values, setting


class Stop(Section):
    """When a run ends: at the first limit that it reaches."""

    env_steps: kinds.PositiveCount | None = setting(
        None, "Ends the run after the iteration that reaches this many env steps."
    )
    seconds: kinds.PositiveAmount | None = setting(
        None, "Ends the run after the iteration that reaches this much training time."
    )

    @property
    def never(self) -> bool:
        """Whether there is no limit."""
        return not (self.env_steps or self.seconds)

    def reached(self, env_steps: int, seconds: float) -> bool:
        """Whether a run that has come this far is over."""
        return env_steps >= (self.env_steps or math.inf) or seconds >= (self.seconds or math.inf)


class Range(Section):
    """The values that a search may try for one key."""

    low: int | float | None = None
    high: int | float | None = None
    log: bool = False
    choices: list[object] | None = Field(None, min_length=1)

    @model_validator(mode="after")
    def _makes_sense(self) -> Self:
        if self.choices is None and (self.low is None or self.high is None or not self.low < self.high):
            raise ValueError("give a list of choices, or `low` and a greater `high`")
        if self.log and (self.low or 0) <= 0:
            raise ValueError("with `log`, `low` must be above 0")
        return self


def _as_range(value: object) -> object:
    return {"choices": value} if isinstance(value, list) else value


Searched = Annotated[Range, BeforeValidator(_as_range)]
Logger = Annotated[Values | None, BeforeValidator(kinds.switched)]


class Sweep(Section):
    """The trials of `marl sweep`, and how they are ranked."""

    grid: dict[str, Annotated[list[object], Field(min_length=1)]] = setting(
        {}, "Maps each dotted key to a list of values. Every combination runs."
    )
    seeds: kinds.PositiveCount = setting(
        1, "Runs of each combination, with seeds counted up from `seed`.", le=10_000
    )
    search: dict[str, Searched] = setting(
        {}, "An Optuna search in place of a grid. Maps each key to choices, or to `{low, high, log}`."
    )
    samples: kinds.PositiveCount = setting(20, "The number of combinations that a search tries.")
    metric: str = setting(
        "episode_return", "The key of `metrics.jsonl` that ranks trials, such as `metrics/mpjpe_mm`."
    )
    mode: Literal["max", "min"] = setting(
        "max", "Whether the best trial has the metric's `max` or its `min`."
    )
    early_stopping: bool = setting(
        False, "Uses ASHA: at each rung, only the best third of the trials continue."
    )
    grace_env_steps: kinds.PositiveCount | None = setting(
        None,
        "Env steps at the first rung. Each later rung has three times as many. Default: a ninth of "
        "`stop.env_steps`.",
    )
    max_concurrent: kinds.PositiveCount | None = setting(
        None, "The most trials at once. Default: all that fit."
    )

    @classmethod
    def hint(cls, key: str, prefix: str) -> str:
        return " Put `loggers` at the top level." if key == "loggers" else super().hint(key, prefix)

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if self.grid and self.search:
            raise ValueError("give a `grid` or a `search`, not both; a search takes a list of choices too")
        if self.seeds * math.prod(map(len, self.grid.values())) > 10_000:
            raise ValueError("that is more than 10,000 trials")
        if "seed" in {*self.grid, *self.search} and self.seeds > 1:
            raise ValueError("vary `seed` or give `seeds`, not both")
        return self


class BestBy(Section):
    """`best_by`: the metric that picks the best checkpoint."""

    metric: str = setting("episode_return", "A metric of the env or of a callback.")
    mode: Literal["max", "min"] = setting(
        "max", "Whether the best checkpoint has the metric's `max` or its `min`."
    )


def _as_metric(value: object) -> object:
    return {"metric": value} if isinstance(value, str) else value


class CheckpointSettings(Section):
    """How often checkpoints are saved, and how many are kept."""

    checkpoint_every_s: kinds.PositiveAmount = setting(300, "Seconds between checkpoints.")
    keep_checkpoints: kinds.PositiveCount = setting(
        3, "How many of the latest checkpoints are kept, besides the best."
    )
    best_by: Annotated[BestBy | None, BeforeValidator(_as_metric)] = setting(
        None,
        "The metric that picks the [`best` checkpoint](runs.md#the-best-checkpoint), such as `{metric: "
        "won, mode: max}`. Default: `episode_return`, or `rating` in self-play.",
    )


class RunSettings(CheckpointSettings):
    """The keys of an experiment that are not its algorithm's."""

    stop: Stop = setting({}, "", validate_default=True)
    final_evaluation_episodes: kinds.Count = setting(
        0, "Held-out episodes on which the final policy and the env's baselines are scored."
    )
    video_every_env_steps: kinds.PositiveCount | None = setting(
        None, "Env steps between [videos of the policy](runs.md#watching-a-run)."
    )
    start_from: str | None = setting(
        None, "A run, a checkpoint or a preset's policy, whose weights start the training."
    )
    pretrain: Values | None = setting(
        None,
        "The settings that differ in a [pre-training stage](runs.md#pre-training). It needs its own `stop`.",
    )
    callbacks: Annotated[list[kinds.Code], BeforeValidator(kinds.listed)] = setting(
        [], "One or more [`RLlibCallback` classes](extending.md#callbacks), each as `module:Class`."
    )
    learner_class: kinds.Code | None = setting(
        None, "A subclass of the algorithm's learner, as `module:Class`."
    )
    script_only: list[str] = setting(
        [],
        "Set by marl for a Tune trial: the parts that exist only in its script. `marl resume` refuses to "
        "continue without them.",
    )
    loggers: dict[Literal["tensorboard", "wandb", "mlflow"], Logger] = setting(
        {},
        "[Services](runs.md#loggers) that also get the metrics: `wandb` or `mlflow`, each `true` or its "
        "options.",
    )
    sweep: Sweep | None = setting(None, "The trials of [`marl sweep`](sweeps.md).")
    import_folders: list[str] = setting(
        [], "Folders to import your modules from, besides the file's own and the working folder."
    )

"""What stored runs and sweeps did without being told, where today's defaults differ."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from marl.config.algorithm_settings import SETTINGS, ReplaySettings
from marl.config.old_values import EPSILON
from marl.schema.section import Values

# By the last version of the checkpoint format that had them.
FORMER_DEFAULTS: dict[int, Values] = {
    1: {"conv_grids": False},
    2: {
        "layer_norm": False,
        "sequence_length": 8,
        "center_values": False,
        "weight_averaging": 0,
        "target_network_update_freq": 200,
        "tau": 1.0,
        "gamma": 0.99,
        "lr": 1e-3,
        "epsilon": [[0, 1.0], [10_000, 0.05]],
        "td_lambda": 0.0,
        "correct_traces": False,
        "advantage_learning": 0.0,
    },
    5: {
        "observed_state": "global",
        "pin_factories": False,
        "check_curriculum": False,
        "allow_competition": True,
        "robust_normalization": False,
        "advantage_floor": 0.0,
        "critic_encoder": "default",
    },
}
# A key that every run's settings have had since that version.
FIRST_KEYS = {6: "robust_normalization", 3: "layer_norm", 2: "conv_grids"}
# Of the keys of every run's config.yaml, some that nobody would type all together.
RUN_KEYS = {
    "checkpoint_every_s",
    "evaluation_duration_unit",
    "limit_gpu_memory",
    "min_time_s_per_iteration",
    "num_cpus_for_main_process",
    "runner_memory_limit_mb",
    "simulated_gpus",
    "start_timeout_s",
}
# The rules that null stood for until version 5, as schedules.
GROWING_BATCH = [[2**15, 128], [2**15, 256], [2**18, 256], [2**18, 512]]
TAU_FALLS_UNTIL = 36_000
HELD_EPSILON, HELD_UNTIL, HELD_GONE = 0.3, 200_000, 2_000_000  # where no step paid
EVALUATION_CUT = 10_000


def version_of(settings: Values) -> int:
    """The earliest version that can have stored these whole settings."""
    return next((version for version, key in FIRST_KEYS.items() if key in settings), 1)


def is_a_runs_config(values: Values) -> bool:
    """Whether a file's values are those of a run's config.yaml, or of a copy of one."""
    return values.keys() >= RUN_KEYS


def with_former_defaults(stored: Values, algorithm: str, version: int, run: Path | None = None) -> Values:
    """Settings that were stored in this `version` or later, completed so that they go on as they began.

    Values that a `run` chose as it went are read from its folder.
    """
    former = {
        key: value for last, each in FORMER_DEFAULTS.items() if last >= version for key, value in each.items()
    }
    if version <= 2:
        is_ppo = algorithm in ("ppo", "mappo")
        former |= {"normalize_rewards": False} if is_ppo else {"train_batch_size_per_learner": 128}
    if algorithm in SETTINGS:
        known = set(SETTINGS[algorithm].fields())
    else:  # the user's own, whose family shows in its keys
        families = [kind.fields() for kind in SETTINGS.values()]
        fitting = [keys for keys in families if keys.keys() - FORMER_DEFAULTS[5].keys() <= stored.keys()]
        known = FORMER_DEFAULTS[5].keys() & {key for keys in fitting for key in keys}
    values = stored | {key: value for key, value in former.items() if key in known and key not in stored}
    return _without_rules(values, algorithm, run) if version <= 5 else values


def _without_rules(values: Values, algorithm: str, run: Path | None) -> Values:
    """The settings, with a number or a schedule for each that was left to a rule."""
    values, (env_steps, used) = dict(values), _last_used(run)
    if values.get("gamma") is None and "gamma" in used:
        values["gamma"] = round(used["gamma"], 4)
    if "tau" in values or issubclass(SETTINGS.get(algorithm, object), ReplaySettings):
        every, tau = values.get("target_network_update_freq"), values.get("tau")
        is_free = every is None and tau is None
        values["target_network_update_freq"] = 0 if is_free else 200 if every is None else every
        values["tau"] = _falling_tau(values) if is_free else tau or 1.0
        if algorithm != "masac" and values.get("train_batch_size_per_learner") is None:
            values["train_batch_size_per_learner"] = GROWING_BATCH
    if values.get("epsilon") is None and "epsilon" in used:
        values["epsilon"] = _held_epsilon(used["epsilon"], env_steps)
    evaluation = values.get("evaluation_config")
    if isinstance(evaluation, Mapping) and evaluation.get("max_episode_steps") == EVALUATION_CUT:
        values["evaluation_config"] = {**evaluation, "max_episode_steps": None}
    return values


def _last_used(run: Path | None) -> tuple[int, Values]:
    """A run's last env steps, and what the learner of its first group reported then."""
    last: tuple[int, Values] = (0, {})
    with suppress(OSError):
        for line in (run / "metrics.jsonl").read_bytes().splitlines() if run else ():
            with suppress(ValueError, KeyError, StopIteration):  # a crash may have cut the line
                row = json.loads(line)
                last = row["env_steps"], next(iter(row["learners"].values()))
    return last


def _falling_tau(values: Values) -> list[list[float]]:
    """It has a point for each round of sampling, so that a seed repeats to the last bit."""
    envs = max(values.get("num_env_runners", 0), 1) * values.get("num_envs_per_env_runner", 1)
    step = max(16, -(-128 // envs)) * envs
    return [[at, max(0.01, 0.1 / (1 + at / 4000))] for at in range(0, TAU_FALLS_UNTIL + step, step)]


def _held_epsilon(used: float, env_steps: int) -> list[list[float]]:
    """The schedule of a run whose rare rewards held epsilon at `used`."""
    (_, first), (end, floor) = EPSILON
    if used <= np.interp(env_steps, [0, end], [first, floor]) + 1e-3 or env_steps >= HELD_GONE:
        return EPSILON
    level = min(used / float(np.interp(env_steps, [HELD_UNTIL, HELD_GONE], [1, 0])), HELD_EPSILON)
    reached = round(end * (first - level) / (first - floor))
    left = round(HELD_UNTIL + (HELD_GONE - HELD_UNTIL) * (1 - floor / level))
    return [[0, first], [reached, round(level, 4)], [HELD_UNTIL, round(level, 4)], [left, floor]]

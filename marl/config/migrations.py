"""Upgrades what earlier releases stored to today's formats, which docs/formats.md lists.

Readers call these functions as they load, so no other module needs to know about old formats.
"""

import logging
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from marl.config.algorithm_settings import SETTINGS, QSettings, ReplaySettings
from marl.config.settings import FOR_INPUT, Settings
from marl.errors import ConfigError
from marl.files import Json, read_lines
from marl.schema.section import Values
from marl.schema.values import switched

logger = logging.getLogger("marl")

# ---- Settings

# Defaults that have since changed or become settings, by the last checkpoint format that had them.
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
        "truncation_shrinkage": 0.0,
        "temperature": 0.0,
        "critic_encoder": "default",
        "compile_update": False,
        "opt_type": "adam",
        "clip_value_loss": False,
        "entropy_in_target": False,
        "initial_alpha": 0.1,
        "alpha_lr": None,
        "choice_critic": "first",
    },
    7: {
        "advantage_learning": 0.8,
        "advantage_clip": None,
        "mixer_skip": False,
        "image_layer_norm": False,
        "n_step": 1,
        "advantage_floor": 0.05,
        "min_critic_width": 0,
    },
}
# A config.yaml records no format, so it is dated by the keys that each format introduced.
FIRST_KEYS = {6: "robust_normalization", 3: "layer_norm", 2: "conv_grids"}
# Every run's config.yaml has these keys, and nobody would type them all into an experiment.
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
# Until format 5, null left some settings to a rule. These constants describe those rules.
GROWING_BATCH = [[2**15, 128], [2**15, 256], [2**18, 256], [2**18, 512]]
TAU_FALLS_UNTIL = 36_000
HELD_EPSILON, HELD_UNTIL, HELD_GONE = 0.3, 200_000, 2_000_000  # while no step was rewarded
EVALUATION_CUT = 10_000


def is_run_config(keys: Iterable[str]) -> bool:
    """Whether a file with these keys is a run's config.yaml, or a copy of one."""
    return RUN_KEYS.issubset(keys)


def upgrade_settings(stored: Values, algorithm: str, run: Path) -> Values:
    """A run's stored settings, completed so that the run continues as it began.

    `run` is its folder, whose metrics show the values that a rule chose during training.
    """
    version = next((version for version, key in FIRST_KEYS.items() if key in stored), 1)
    values = _with_former_defaults(_without_sweep_loggers(stored), algorithm, version, run)
    if version <= 5 and values.get("gamma") is None and not (run / "run.json").exists():
        logger.warning(
            "This copy of an earlier release's config.yaml has `gamma: null`, which now means 0.99. To "
            "repeat its run, set the `gamma` that the run's metrics.jsonl shows."
        )
    return values


def _with_former_defaults(stored: Values, algorithm: str, version: int, run: Path | None) -> Values:
    former: Values = {}
    for last in sorted(FORMER_DEFAULTS, reverse=True):  # of two former values, the earlier one applies
        former |= FORMER_DEFAULTS[last] if last >= version else {}
    if version == 6 and algorithm in ("qmix", "vdn", "dqn"):  # format 7 is dated as 6
        former |= {"train_batch_size_per_learner": 128}
    if version <= 2:
        is_ppo = algorithm in ("ppo", "mappo")
        former |= {"normalize_rewards": False} if is_ppo else {"train_batch_size_per_learner": 128}
    if algorithm in SETTINGS:
        known = set(SETTINGS[algorithm].fields())
    else:  # a user's algorithm, whose family shows in its keys
        families = [kind.fields() for kind in SETTINGS.values()]
        added = {*FORMER_DEFAULTS[5], *FORMER_DEFAULTS[7]} - {"advantage_learning", "n_step"}
        no_sign = {*added, *FOR_INPUT, *Settings.fields()}  # added since, or in every family
        fitting = [keys for keys in families if keys.keys() - no_sign <= stored.keys()]
        known = added & {key for keys in fitting for key in keys}
    values = stored | {key: value for key, value in former.items() if key in known and key not in stored}
    return _without_rules(values, algorithm, run) if version <= 5 else values


def _without_rules(values: Values, algorithm: str, run: Path | None) -> Values:
    """The settings, with a number or a schedule in place of each null that stood for a rule."""
    values, (env_steps, used) = dict(values), _last_learner_metrics(run)
    if values.get("gamma") is None and "gamma" in used:
        values["gamma"] = round(used["gamma"], 4)
    if "tau" in values or issubclass(SETTINGS.get(algorithm, object), ReplaySettings):
        every, tau = values.get("target_network_update_freq"), values.get("tau")
        is_unset = every is None and tau is None
        values["target_network_update_freq"] = 0 if is_unset else 200 if every is None else every
        values["tau"] = _falling_tau(values) if is_unset else tau or 1.0
        if algorithm != "masac" and values.get("train_batch_size_per_learner") is None:
            values["train_batch_size_per_learner"] = GROWING_BATCH
    if values.get("epsilon") is None and "epsilon" in used:
        values["epsilon"] = _held_epsilon(used["epsilon"], env_steps)
    evaluation = values.get("evaluation_config")
    if isinstance(evaluation, Mapping) and evaluation.get("max_episode_steps") == EVALUATION_CUT:
        values["evaluation_config"] = {**evaluation, "max_episode_steps": None}
    return values


def _last_learner_metrics(run: Path | None) -> tuple[int, Values]:
    """A run's last env step count, and what its first group's learner reported then."""
    last: tuple[int, Values] = (0, {})
    with suppress(OSError):
        for row in read_lines(run / "metrics.jsonl") if run else ():
            with suppress(KeyError, StopIteration):
                last = row["env_steps"], next(iter(row["learners"].values()))
    return last


def _falling_tau(values: Values) -> list[list[float]]:
    """The old rule for `tau`, with a point for each sampling round, so that a seed repeats exactly."""
    envs = max(values.get("num_env_runners", 0), 1) * values.get("num_envs_per_env_runner", 1)
    step = max(16, -(-128 // envs)) * envs
    return [[at, max(0.01, 0.1 / (1 + at / 4000))] for at in range(0, TAU_FALLS_UNTIL + step, step)]


def _held_epsilon(used: float, env_steps: int) -> list[list[float]]:
    """The schedule of a run whose sparse rewards held epsilon at `used`."""
    usual = QSettings.fields()["epsilon"].default
    (_, first), (end, floor) = usual
    if used <= np.interp(env_steps, [0, end], [first, floor]) + 1e-3 or env_steps >= HELD_GONE:
        return usual
    level = min(used / float(np.interp(env_steps, [HELD_UNTIL, HELD_GONE], [1, 0])), HELD_EPSILON)
    reached = round(end * (first - level) / (first - floor))
    left = round(HELD_UNTIL + (HELD_GONE - HELD_UNTIL) * (1 - floor / level))
    return [[0, first], [reached, round(level, 4)], [HELD_UNTIL, round(level, 4)], [left, floor]]


# ---- Sweeps

SWEEP_TO_CHECKPOINT_FORMAT = {1: 1, 2: 2, 3: 3, 4: 6, 5: 8}
# Options of Tune's logger callbacks, which `sweep.loggers` built, that `loggers` does not have.
TUNE_LOGGER_OPTIONS = {
    *("api_key", "api_key_file", "excludes", "log_config", "save_checkpoints", "upload_checkpoints"),
    *("upload_timeout", "log_params_on_trial_end", "registry_uri", "save_artifact", "tracking_token"),
}


def first_sweep_format(sweep: Json) -> int:
    """The format in which a sweep was begun, given its sweep.json. Format 1 did not record it."""
    return sweep.get("first_format") or sweep["format"]


def upgrade_sweep(experiment: Values) -> Values:
    """A sweep's experiment.yaml. Before format 4 it could have `sweep.loggers`, which become `loggers`."""
    former = (experiment.get("sweep") or {}).get("loggers") or {}
    moved = {
        name: {key: value for key, value in options.items() if key not in TUNE_LOGGER_OPTIONS}
        for name in ("wandb", "mlflow")
        if isinstance(options := switched(former.get(name)), dict)
    }
    loggers = {"loggers": moved | (experiment.get("loggers") or {})} if moved else {}
    return _without_sweep_loggers(experiment) | loggers


def _without_sweep_loggers(values: Values) -> Values:
    if not isinstance(sweep := values.get("sweep"), Mapping):
        return values
    return values | {"sweep": {key: value for key, value in sweep.items() if key != "loggers"}}


def upgrade_trial(values: Values, kind: type[Settings], first_format: int) -> Values:
    """A sweep's experiment with the defaults of its first release, so that new trials match old ones.

    A user's `kind` of settings gets those of the built-in one that it extends, unless it has its own.
    """
    family = next((name for base in kind.__mro__ for name, each in SETTINGS.items() if each is base), "")
    upgraded = _with_former_defaults(values, family, SWEEP_TO_CHECKPOINT_FORMAT[first_format], None)
    usual, own = SETTINGS.get(family, Settings).fields(), kind.fields()
    is_own = {key for key in usual.keys() - values.keys() if own[key].default != usual[key].default}
    return {key: value for key, value in upgraded.items() if key not in is_own}


# ---- Checkpoint manifests

ACTOR_KINDS = {
    "qmix": "q",
    "vdn": "q",
    "dqn": "q",
    "ppo": "stochastic",
    "mappo": "stochastic",
    "masac": "soft",
}


def upgrade_manifest(manifest: Json, run: Path) -> Json:
    """A checkpoint.json of any format, with today's keys. `run` is the folder of its run."""
    for policy in (manifest, *manifest["fixed"].values()):  # before format 4, only the algorithm is named
        policy["actor"] = policy.get("actor") or ACTOR_KINDS[policy["algorithm"]]
    return manifest | {"settings": upgrade_settings(manifest.get("settings", {}), manifest["algorithm"], run)}


def upgrade_progress(progress: Json) -> Json:
    """A manifest's `run`. Before format 4 every score was the return, and before format 6 it had no task."""
    return {"score_by": "max episode_return", "task": None} | progress


# ---- Weights, optimisers and replay

# Buffers that older checkpoints lack, by the end of their name, with values that change nothing.
ADDED_BUFFERS = {
    **dict.fromkeys([".layer_norm", ".advantage_learning", ".log_std_boost", ".met_masks"], 0),
    **dict.fromkeys([".value_offset", ".advantage_clip", ".has_skip"], 0),
    **dict.fromkeys([".normalizer.robust", ".normalizer.sizes", ".normalizer.deviation"], 0),
    ".normalizer.peak": 0,
    ".normalizer.slope": 1,
}
# Before format 6, SAC's log temperatures had another name, and were stored as a third of their value.
OLD_TEMPERATURES, LOG_ALPHA, TEMPERATURE_FACTOR = "objective.temperatures.0", "objective.log_alpha", 3


def upgrade_weights(stored: Mapping[str, np.ndarray], wanted: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Stored weights under today's names, with the buffers that the state dict `wanted` has gained since."""
    weights = dict(stored)
    for name in (name for name in stored if name.endswith("actor.level")):  # its name before format 6
        weights[name.removesuffix("level") + "value_offset"] = weights.pop(name)
    if OLD_TEMPERATURES in weights:
        weights[LOG_ALPHA] = TEMPERATURE_FACTOR * weights.pop(OLD_TEMPERATURES)
    for name in wanted.keys() - weights.keys():
        if ending := next(filter(name.endswith, ADDED_BUFFERS), None):
            weights[name] = np.full(wanted[name].shape, ADDED_BUFFERS[ending])
    return weights


def upgrade_optimizer(learner: Json, group: str, trained: Collection[str]) -> Json:
    """A group's optimiser state by parameter name, from a learner's stored state.

    Before format 6, each of Adam's moments was one vector for all parameters. Format 5 stored that vector's
    layout. Earlier ones followed the order of the stored weights, of which those in `trained` count.
    """
    saved, weights = learner["optimizer"][group], learner["rl_module"][group]
    if "0" not in saved:
        return saved
    layout = learner.get("optimizer_layout", {}).get(group, [])
    names = [name for name, _ in layout] or [name for name in weights if name in {*trained, OLD_TEMPERATURES}]
    edges = np.cumsum([weights[name].size for name in names])
    if (size := len(saved["0"]["exp_avg"])) != edges[-1]:
        raise ConfigError(
            f"The saved optimiser of {group!r} belongs to another network. It has {size:,} weights, "
            f"not {edges[-1]:,}."
        )
    moments = {name: {"step": saved["0"]["step"]} for name in names}
    for key, power in (("exp_avg", 1), ("exp_avg_sq", 2)):
        for name, part in zip(names, np.split(saved["0"][key], edges[:-1]), strict=True):
            factor = TEMPERATURE_FACTOR**power if name == OLD_TEMPERATURES else 1
            moments[name][key] = part.reshape(weights[name].shape) / factor
    return {LOG_ALPHA if name == OLD_TEMPERATURES else name: each for name, each in moments.items()}


def upgrade_rows(rows: Any) -> Any:
    """The columns of a replay, or of a round that was not yet learned from. Format 3 added `waited`."""
    if "waited" in rows or "present" not in rows:
        return rows
    return rows | {"waited": np.zeros(rows["present"].shape, np.int32)}


# ---- Samplers


def upgrade_runner_random(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """A runner's generators. Before format 5 that of random play was not saved, and must not begin again."""
    if state.get("random_play"):
        return state
    return {**state, "random_play": np.random.default_rng(state["state"]["state"]).bit_generator.state}

"""Converts the values of Ray 1.x's keys, where marl's setting has another form or unit.

Each function returns settings by dotted key, or raises a ValueError that says why it cannot.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from marl.errors import Refused
from marl.schema import values as kinds
from marl.schema.section import Section, Values


@dataclass(frozen=True)
class Context:
    """What an old value's meaning may depend on."""

    algorithm: str
    beside: Mapping[str, object]  # the keys that were given with it
    below: Mapping[str, object]  # the settings so far, with their defaults


class _EpsilonGreedy(Section):
    """RLlib's old `exploration_config` for Q-learning."""

    type: Literal["EpsilonGreedy"] = "EpsilonGreedy"
    initial_epsilon: kinds.Fraction
    final_epsilon: kinds.Fraction
    warmup_timesteps: kinds.Count
    epsilon_timesteps: kinds.Count


def _exploration(value: object, context: Context) -> Values:
    if not isinstance(value, Mapping):
        raise ValueError("It should be a mapping of keys to values.")
    if "gamma" not in context.below and value:
        raise ValueError("Evaluation is greedy, or with `explore: true` explores as training does.")
    if "epsilon" not in context.below:
        if value not in ({}, {"type": "StochasticSampling"}):
            raise ValueError("PPO explores by sampling from its policy. 'entropy_coeff' keeps that wide.")
        return {}
    if not value:
        return {}
    given = dict(value)
    if "type" in given:  # a class, its path or its name
        given["type"] = str(getattr(given["type"], "__name__", given["type"])).rpartition(".")[2]
    if given.get("type") == "SoftQ":
        raise ValueError("Use 'temperature', with `epsilon: 0`. It divides values of normalised rewards.")
    try:
        greedy = _EpsilonGreedy.check(_parts_of(context.below["epsilon"]) | given)
    except Refused as error:
        raise ValueError(" ".join(error.problems)) from None
    warmup = [[greedy.warmup_timesteps, greedy.initial_epsilon]] if greedy.warmup_timesteps else []
    end = [greedy.warmup_timesteps + greedy.epsilon_timesteps, greedy.final_epsilon]
    return {"epsilon": [[0, greedy.initial_epsilon], *warmup, end]}


def _parts_of(epsilon: object) -> Values:
    """The old keys that describe a schedule, so that one of them can be changed alone."""
    points = kinds.points_of(epsilon)
    (_, initial), (end, final) = points[0], points[-1]
    warmup = points[1][0] if len(points) > 2 and points[1][1] == initial else 0
    return {
        "initial_epsilon": initial,
        "final_epsilon": final,
        "warmup_timesteps": warmup,
        "epsilon_timesteps": end - warmup,
    }


def _schedule(setting: str, value: object, context: Context) -> Values:
    if value is not None:
        try:
            points = kinds.points_of(value)
        except ValueError as error:
            raise ValueError(f"{str(error).capitalize()}.") from None
        if points[0][0]:  # Ray 1.x used the last value until then
            raise ValueError("A schedule must begin at step 0.")
        return {setting: points}
    if setting not in context.beside and isinstance(earlier := context.below.get(setting), list):
        return {setting: kinds.points_of(earlier)[0][1]}  # the schedule is switched off
    return {}


def _buffer_size(value: object, context: Context) -> Values:
    # QMIX's buffer had a slot for each sampled batch, and that was an episode.
    unit = "timesteps" if context.algorithm == "dqn" else "episodes"
    return {"replay_capacity": value, "replay_capacity_unit": unit}


def _train_batch_size(value: object, context: Context) -> Values:
    learners = context.beside.get("num_learners", context.below.get("num_learners"))
    if isinstance(learners, int) and learners > 1:
        raise ValueError("Use 'train_batch_size_per_learner' with several learners.")
    filled = {"fill_train_batch": True} if "fill_train_batch" in context.below else {}
    return {"train_batch_size_per_learner": value} | filled


def _replay_sequence_length(value: object, context: Context) -> Values:
    """In Ray 1.x, the default of 1 meant that `model.max_seq_len` applied."""
    model = context.beside.get("model")
    if value == 1 and isinstance(model, Mapping) and "max_seq_len" in model:
        return {}
    return {"sequence_length": value}


def _num_gpus(value: object, _: Context) -> Values:
    if isinstance(value, int | float) and value > 1:
        raise ValueError(f"A learner uses one GPU. Use `num_learners: {value:g}, num_gpus_per_learner: 1`.")
    return {"num_gpus_per_learner": value}


def _observation_filter(value: object, _: Context) -> Values:
    if value not in ("NoFilter", "MeanStdFilter", "ConcurrentMeanStdFilter"):
        raise ValueError("It is NoFilter or MeanStdFilter.")
    return {"normalize_observations": value != "NoFilter"}


def _multiagent(value: object, _: Context) -> Values:
    """Accepts one policy that all agents share. Mapping several to agents would need the env to be built."""
    if not isinstance(value, Mapping):
        raise ValueError("It should be a mapping of keys to values.")
    policies, reasons = value.get("policies") or {}, []
    taken: dict[str, str] = {"count_steps_by": "env_steps", "replay_mode": "lockstep"}
    if not isinstance(policies, Mapping | set | list | tuple) or len(policies) > 1:
        reasons.append("Use 'groups' to say which agents share a policy.")
    elif isinstance(policies, Mapping) and not all(map(_is_plain, policies.values())):
        reasons.append("A policy cannot have a class or a config of its own.")
    elif not policies and value.get("policy_mapping_fn"):
        reasons.append("Use 'groups' to say which agents share a policy.")
    trained = value.get("policies_to_train")
    listed = isinstance(trained, set | list | tuple) and isinstance(policies, Mapping | set | list | tuple)
    if trained is not None and not (listed and set(trained) == set(policies)):
        reasons.append("Use 'fixed_groups' for those that do not learn.")
    for key, item in value.items():
        if key not in ("policies", "policy_mapping_fn", "policies_to_train") and item != taken.get(key):
            reasons.append(f"{key!r} can only be {taken.get(key)!r}.")
    if reasons:
        raise ValueError(" ".join(reasons))
    return {"groups": None} if policies else {}


def _is_plain(spec: Any) -> bool:
    """Whether a PolicySpec, or a tuple (class, two spaces, config), has no class or config of its own."""
    if isinstance(spec, list | tuple):
        return len(spec) == 4 and spec[0] is None and not spec[3]
    return spec is None or (getattr(spec, "policy_class", spec) is None and not spec.config)


def _conv_filters(value: object, _: Context) -> Values:
    def side(size: object) -> object:
        if not isinstance(size, list | tuple):
            return size
        if len(size) != 2 or size[0] != size[1]:
            raise ValueError("Kernels and strides must be square.")
        return size[0]

    if isinstance(value, list | tuple) and all(isinstance(layer, list | tuple) for layer in value):
        value = [list(map(side, layer)) for layer in value]
    return {"model_config.conv_filters": value}


CONVERSIONS: dict[str, Callable[[object, Context], Values]] = {
    "num_gpus": _num_gpus,
    "observation_filter": _observation_filter,
    "multiagent": _multiagent,
    "train_batch_size": _train_batch_size,
    "lr_schedule": partial(_schedule, "lr"),
    "entropy_coeff_schedule": partial(_schedule, "entropy_coeff"),
    "exploration_config": _exploration,
    "buffer_size": _buffer_size,
    "replay_buffer_config.capacity": _buffer_size,
    "replay_sequence_length": _replay_sequence_length,
    "replay_buffer_config.replay_sequence_length": _replay_sequence_length,
    "model.conv_filters": _conv_filters,
    "model.fcnet_activation": lambda value, _: {
        "model_config.fcnet_activation": "silu" if value == "swish" else value
    },
    "min_sample_timesteps_per_reporting": lambda value, _: (
        {} if value is None else {"min_sample_timesteps_per_iteration": value}
    ),
    "evaluation_num_episodes": lambda value, _: {
        "evaluation_duration": value,
        "evaluation_duration_unit": "episodes",
    },
}

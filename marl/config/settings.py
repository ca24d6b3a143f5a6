"""The settings that every algorithm has, with their defaults. Checking them needs neither Ray nor torch."""

import os
from typing import Annotated, Any, Literal, Self, cast

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from marl.config.architecture import Architecture
from marl.config.curriculum import Stages
from marl.config.old_keys import RLlibSection
from marl.config.self_play import SelfPlay
from marl.devices import request as keys
from marl.envs.specs.options import MAX_OBSERVED_ROWS, EnvOptions
from marl.schema import values as kinds
from marl.schema.section import Section, Values, setting

ASYNC_LAG = 4
LONGEST_EVALUATION = 100_000  # in steps of one episode
NULL_IS_DEFAULT = {"gamma", "epsilon", "train_batch_size_per_learner"}


def _numbered(value: object) -> object:
    return dict(enumerate(value)) if isinstance(value, list | tuple) else value


def _variable_text(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, int | float | os.PathLike) else value


def _path_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _variables(values: dict[str, str]) -> dict[str, str]:
    for name, value in values.items():
        if name == "CUDA_VISIBLE_DEVICES":
            raise ValueError(f"marl sets {name} for each process; choose cards with devices.runners")
        if not name or "=" in name or "\0" in name + value:
            raise ValueError(f"{name!r} cannot be set to {value!r}")
    return values


def _square(value: object) -> object:
    return [value, value] if isinstance(value, int) else value


def _auto_means(meaning: int | None) -> BeforeValidator:
    return BeforeValidator(lambda value: meaning if value == "auto" else value)


Variables = Annotated[dict[str, Annotated[str, BeforeValidator(_variable_text)]], AfterValidator(_variables)]
ConvLayer = Annotated[list[kinds.PositiveCount], Field(min_length=3, max_length=3)]
ImageSize = Annotated[
    list[Annotated[kinds.Count, Field(ge=4, le=4096)]],
    Field(min_length=2, max_length=2),
    BeforeValidator(_square),
]


class Devices(Section):
    """Where a runner's models, policy and rendering go."""

    perception: kinds.Device = setting(
        "auto", "For vision models: `auto`, `cpu`, or `cuda:N` among the runner's own GPUs."
    )
    policy: kinds.Device = setting("cpu", "For the acting policy, likewise.")
    runners: list[kinds.Count] | None = setting(
        None, "Pins each runner to one of the visible cards, counted from 0."
    )
    render: Annotated[dict[kinds.Count, kinds.Count] | None, BeforeValidator(_numbered)] = setting(
        None, "The renderer's number for each card, in `nvidia-smi` order, where the two differ."
    )
    deterministic: bool = setting(
        False, "Makes a learner on a GPU [repeat a seed](devices.md#seeds), slowly."
    )


class Network(RLlibSection):
    """`model_config`: the shape of the networks."""

    fcnet_hiddens: list[kinds.PositiveCount] = setting(
        [64, 64], "The widths of the hidden layers.", min_length=1
    )
    fcnet_activation: Literal["relu", "tanh", "elu", "silu"] | None = setting(
        None, "Their activation. Default: `silu` with `layer_norm`, else `relu`."
    )
    conv_filters: list[ConvLayer] | None = setting(
        None,
        "The CNN's layers, each `[channels, kernel, stride]`; chosen from the image's size unless given.",
    )
    attention_dim: kinds.Count = setting(
        0,
        "Above 0, the width of [attention](teams.md#attention) over the sets in an observation.",
        multiple_of=4,
    )
    feedback: Annotated[list[str] | None, BeforeValidator(lambda names: kinds.listed(names) or None)] = (
        setting(
            None,
            "The env's [auxiliary targets](envs.md#auxiliary-losses) whose predictions the policy reads.",
        )
    )
    encoder: kinds.Code | None = setting(None, "Your own network for observations, as `module:callable`.")
    encoder_config: Values = setting({}, "Its keyword arguments.")


class Evaluation(RLlibSection):
    """`evaluation_config`: what differs from training in evaluation."""

    env_config: Values = setting({}, "Laid over `env_config` for evaluation envs.")
    max_episode_steps: kinds.PositiveCount | None = setting(
        None,
        "Cuts an evaluation episode short, and marks the score, since an env may never end one. Default: "
        f"`max_episode_steps`, or else {LONGEST_EVALUATION:,}.",
    )
    explore: bool | None = setting(
        None,
        "Whether evaluation explores as training does. Default: Q-learning is greedy, and other policies "
        "[act in the better way](runs.md#greedy-or-sampling).",
    )
    num_envs_per_env_runner: kinds.PositiveCount | None = setting(None, "As in training unless given.")
    num_cpus_per_env_runner: kinds.Amount | None = setting(
        None, "For evaluation runners; as in training unless given."
    )
    num_gpus_per_env_runner: kinds.Share | None = setting(None, "Likewise.")


class Settings(RLlibSection):
    """The checked, frozen settings that every algorithm has."""

    env: Any = setting(None, "A registered name, `module:callable`, or an id of Gymnasium or gym.")
    env_config: Values = setting({}, "Passed to the env's creator.")
    env_vars: Variables = setting(
        {}, "Environment variables, set before the env is imported. Their values are [secrets](secrets.md)."
    )
    env_python: Annotated[str, BeforeValidator(_path_text), Field(min_length=1)] | None = setting(
        None, "[Another interpreter](stepping.md#another-interpreter) for the env. It needs NumPy, not marl."
    )
    groups: dict[Any, Annotated[list[Any], BeforeValidator(kinds.listed)]] | None = setting(
        None,
        "The agents that share a policy, by group name, as ids or patterns such as `red_*`. Default: the "
        "env's own groups, or one for all.",
    )
    team_reward: Literal["mean", "sum", "shared"] = setting(
        "mean",
        "How a group's rewards [become one](teams.md): `mean`, `sum` or `shared`.",
    )
    allow_competition: bool = setting(
        False, "Agents whose rewards are opposed are meant to be one team. Otherwise they stop the run."
    )
    fixed_groups: dict[Any, kinds.Player] = setting(
        {}, "Groups that do not learn, each `random`, `{script: module:callable}` or `{policy: RUN}`."
    )
    self_play: Annotated[SelfPlay | None, BeforeValidator(kinds.switched)] = setting(
        None,
        "With `true`, each group [plays against past versions](extending.md#self-play) of the others.",
    )
    curriculum: Stages | None = setting(
        None,
        "[Stages](extending.md#curricula), each with `options` for the env's `reset`, `until` a goal is met.",
    )
    check_curriculum: bool = setting(True, "Refuses a stage's option that the env is never seen to read.")
    max_episode_steps: kinds.PositiveCount | None = setting(None, "Truncates every episode at this length.")
    env_time_limit: kinds.PositiveCount | None = setting(
        None, "The step at which the env's own time limit falls. A termination from then on is a truncation."
    )
    max_agents: Annotated[kinds.PositiveCount, Field(le=10_000)] | None = setting(
        None, "For an env whose lists of spaces grow between episodes: the most agents that it can have."
    )
    max_observed_rows: kinds.PositiveCount = setting(
        MAX_OBSERVED_ROWS,
        "The rows to which a `Sequence` is padded. A longer one costs its episode. A resume may raise it.",
        le=100_000,
    )
    observed_state: Literal["global", "own"] | None = setting(
        None,
        "What [`state` beside `obs`](envs.md#global-state) in an observation is: the `global` state, which "
        "the policy never sees, or the agent's `own` reading.",
    )
    resize_images: ImageSize | None = setting(None, "`[height, width]` for every image and grid.")
    frame_stack: kinds.PositiveCount = setting(1, "How many of its latest observations an agent sees.", le=64)
    conv_grids: bool | None = setting(
        None,
        "A `Box` of 2 to 4 axes that is not uint8 goes through a CNN too. Default: if `conv_filters` is "
        "given and the observations hold no uint8 image.",
    )
    seed: Annotated[kinds.Count, Field(lt=2**31)] | None = setting(None, "Makes a run repeat.")

    num_env_runners: kinds.Count = setting(
        0, "Remote runners. With 0, the trainer samples and holds the runner's share.", le=10_000
    )
    num_envs_per_env_runner: kinds.PositiveCount = setting(1, "Envs on each runner.")
    num_cpus_per_env_runner: kinds.PositiveAmount = setting(
        1, "CPUs reserved for a runner and its simulators.", ge=0.0001
    )
    num_gpus_per_env_runner: kinds.ShareOrAuto = setting(
        0, "A runner's GPU share, or `auto` to split the GPUs there are, if any."
    )
    sampling: Literal["lockstep", "async"] = setting(
        "lockstep",
        "With [`async`](stepping.md) each env goes at its own pace. `lockstep` repeats with a seed.",
    )
    env_stepping: Literal["serial", "threads", "processes"] | None = setting(
        None,
        "`serial`, or each env on one of its own `threads` or `processes`. Default: `processes` with "
        "`env_python`, `threads` with `async`, else `serial`.",
    )
    env_shard_size: kinds.PositiveCount | None = setting(
        None, "Builds a `BatchedEnv` as several of this size, which step apart. Default: as one."
    )
    start_one_at_a_time: bool = setting(
        False, "Envs on a machine take turns to be built and first reset, as those that share an ini must."
    )
    step_timeout_s: kinds.PositiveAmount | None = setting(
        600, "The longest wait for one step or reset. Off in local mode."
    )
    start_timeout_s: kinds.PositiveAmount | None = setting(
        900, "Likewise, for building one env or loading a model on a server."
    )
    max_restarts: kinds.Count = setting(
        6, "Restarts in a row, with no progress between them, before the run ends. Off in local mode."
    )
    runner_memory_limit_mb: kinds.PositiveAmount | None = setting(
        None, "A runner, with its simulators, is recycled above this. Default: when it has filled its node."
    )
    limit_gpu_memory: bool = setting(False, "Caps torch's GPU memory in each process at its share.")
    perception_sharing: Literal["runner", "gpu"] = setting(
        "runner", "One copy of each model per `runner`, or per `gpu` on a server that batches their calls."
    )
    pin_factories: bool = setting(
        True,
        "A vision model with no file is built from a fixed seed, and [pinned](simulators.md#a-runs-weights).",
    )
    accept_vision: Annotated[list[kinds.Digest], BeforeValidator(kinds.listed)] = setting(
        [], "[Vision weights](simulators.md#a-runs-weights) that may replace a checkpoint's, as `sha256:...`."
    )

    num_learners: kinds.Count = setting(
        0, "Remote learners. With 0, the trainer learns and holds the learner's share.", le=10_000
    )
    num_cpus_per_learner: Annotated[kinds.Amount, _auto_means(0)] = setting(
        0,
        "CPUs reserved for a learner, and its torch threads. "
        "With 0 it uses the cores of the waiting runners.",
    )
    num_gpus_per_learner: kinds.Share = setting(0, "A learner's GPU share.")
    num_cpus_for_main_process: kinds.Amount = setting(0, "CPUs reserved for the trainer.")
    devices: Devices = setting({}, "", validate_default=True)
    simulated_gpus: kinds.Count = setting(0, "Rehearses placement on this many pretend GPUs.", le=1024)
    local: bool = setting(False, "Runs every runner and the learner in this process, with no Ray cluster.")
    address: str | None = setting(None, "A Ray cluster to join, such as `auto`.")
    ship_files: Annotated[list[str], BeforeValidator(kinds.listed)] = setting(
        [], "Files, folders or patterns to [send to the cluster](clusters.md#your-code) beside the code."
    )

    network: Network = setting({}, "", alias="model_config", validate_default=True)
    recurrent: bool = setting(False, "Gives the policy a GRU.")
    share_weights: bool = setting(
        True, "A group's agents share one network, told apart by their ids. Otherwise each has its own."
    )
    normalize_observations: bool = setting(
        True, "Standardises observations and the state by running statistics."
    )
    robust_normalization: bool = setting(
        True,
        "Keeps [sentinels and rare readings](teams.md#normalisation) readable in new weights.",
    )
    normalize_rewards: bool = setting(
        True, "Divides rewards by the running root mean square of those that are not 0."
    )
    layer_norm: bool = setting(
        True, "Normalises each hidden layer. Weights that are loaded keep their own way."
    )
    sequence_length: kinds.PositiveCount | None = setting(
        None,
        "The steps that a GRU, or a Q-learning target, is unrolled over. Default: 8, or 64 if `recurrent`.",
    )
    gamma: kinds.Fraction = setting(0.99, "The discount.")
    lr: kinds.Schedule = setting(1e-3, "Adam's learning rate, or a schedule of `[env steps, value]` points.")
    grad_clip: kinds.PositiveAmount | None = setting(10, "The largest gradient norm.")
    auxiliary_loss_coeff: kinds.Schedule = setting(
        0.1, "The weight of an env's [auxiliary targets](envs.md#auxiliary-losses), or a schedule."
    )
    extra_loss: kinds.Code | None = setting(
        None, "[More terms](extending.md#a-loss-term) for the loss, as `module:callable`."
    )
    rollout_fragment_length: Annotated[kinds.PositiveCount | None, _auto_means(None)] = setting(
        None, "Steps per env between weight updates; chosen from the batch size unless given."
    )
    max_weights_lag: kinds.Count | None = setting(
        None,
        "With 1, runners sample the next round while the learner learns from the last. With 0 they take "
        "turns. Default: 1 for Q-learning with remote runners, else 0. With `async` it may be higher, and "
        f"is {ASYNC_LAG} by default.",
    )
    min_sample_timesteps_per_iteration: kinds.Count = setting(1000, "The fewest env steps in an iteration.")
    min_time_s_per_iteration: kinds.Amount | None = setting(None, "The shortest iteration.")
    metrics_num_episodes_for_smoothing: kinds.PositiveCount = setting(
        100, "The fewest episodes that the training metrics cover. They cover every env, and whole rounds."
    )

    evaluation_interval: kinds.Count | None = setting(None, "Iterations between evaluations.")
    evaluation_duration: kinds.PositiveCount = setting(10, "The length of an evaluation.")
    evaluation_duration_unit: Literal["episodes", "timesteps"] = setting(
        "episodes", "`episodes` or `timesteps`."
    )
    evaluation_num_env_runners: kinds.Count = setting(
        0, "Runners for evaluation alone. With 0, each training runner builds evaluation envs too.", le=10_000
    )
    evaluation_config: Annotated[Evaluation, BeforeValidator(lambda value: value or {})] = setting(
        {}, "", validate_default=True
    )

    @classmethod
    def self_play_defaults(cls) -> Values:
        """The defaults that differ under `self_play`."""
        return {}

    @model_validator(mode="before")
    @classmethod
    def _fill_defaults(cls, given: Values) -> Values:
        return cls.with_defaults(given)

    @classmethod
    def with_defaults(cls, given: Values) -> Values:
        """`given` without the nulls that stand for a default, and with any defaults of `self_play`."""
        defaults = cls.self_play_defaults()
        values = {
            k: v for k, v in given.items() if v is not None or k not in NULL_IS_DEFAULT | defaults.keys()
        }
        for key, default in defaults.items() if kinds.switched(given.get("self_play")) is not None else ():
            own = values.setdefault(key, default)
            if isinstance(default, dict) and isinstance(own, dict):
                values[key] = default | own
        return values

    @model_validator(mode="after")
    def _one_encoder(self) -> Self:
        if self.network.attention_dim and self.network.encoder:
            raise ValueError("model_config.attention_dim and model_config.encoder are two encoders; set one")
        if self.network.attention_dim and (self.frame_stack > 1 or self.conv_grids):
            raise ValueError(
                "model_config.attention_dim reads sets, which frame_stack and conv_grids would undo"
            )
        return self

    @model_validator(mode="after")
    def _stepping_fits(self) -> Self:
        if self.sampling == "lockstep" and (self.max_weights_lag or 0) > 1:
            raise ValueError("max_weights_lag may be 0 or 1 in lockstep; a higher one needs sampling=async")
        if self.sampling == "async" and self.max_weights_lag == 0:
            raise ValueError(
                "sampling=async samples while the learner learns, so max_weights_lag cannot be 0"
            )
        if self.env_python and self.stepping != "processes":
            raise ValueError(f"env_python needs env_stepping=processes, not {self.stepping}")
        if self.env_python and not isinstance(self.env, str | None):
            raise ValueError("with env_python, `env` must be text: module:callable, or an id")
        return self

    @property
    def stepping(self) -> str:
        """The `env_stepping`, or its default."""
        if self.env_stepping or self.env_python:
            return self.env_stepping or "processes"
        return "threads" if self.sampling == "async" else "serial"

    @property
    def weights_lag_limit(self) -> int:
        """With `async`, the `max_weights_lag` or its default."""
        return self.max_weights_lag or ASYNC_LAG

    @property
    def total_envs(self) -> int:
        """The training envs of all runners."""
        return max(self.num_env_runners, 1) * self.num_envs_per_env_runner

    @property
    def evaluation_envs(self) -> int:
        """The evaluation envs of one runner."""
        return self.evaluation_config.num_envs_per_env_runner or self.num_envs_per_env_runner

    @property
    def evaluation_limit(self) -> int:
        """The most steps of an evaluation episode."""
        limits = (self.evaluation_config.max_episode_steps, self.max_episode_steps)
        return min(filter(None, limits), default=max(LONGEST_EVALUATION, self.env_time_limit or 0))

    @property
    def unroll_length(self) -> int:
        """The `sequence_length`, or its default."""
        return self.sequence_length or (64 if self.recurrent else 8)

    def warnings(self) -> list[str]:
        """About settings that are legal, but do less than they say."""
        if self.sampling == "async" and self.stepping == "serial" and self.num_envs_per_env_runner > 1:
            return ["With env_stepping=serial, a runner's envs still wait for each other. Try threads."]
        return []

    @property
    def steps_per_round(self) -> int:
        """The env steps, over all envs, to sample between weight updates."""
        raise NotImplementedError

    @property
    def pays_agents(self) -> bool:
        """Whether each agent learns from its own reward, and not its group's."""
        return False

    @property
    def overlaps(self) -> bool:
        """Whether sampling goes on during learning."""
        return bool(self.max_weights_lag)

    @property
    def fragment_length(self) -> int:
        """The steps that each env takes in one fragment."""
        return self.rollout_fragment_length or -(-self.steps_per_round // self.total_envs)

    @property
    def fragments_per_round(self) -> int:
        """How many fragments each env samples between weight updates."""
        return 1

    @property
    def needs_cluster(self) -> bool:
        """Whether any runner or learner is a process of its own, on Ray."""
        remote = self.num_env_runners + self.evaluation_num_env_runners + self.num_learners
        return remote > 0 and not self.local

    @property
    def last_stage(self) -> int:
        """The number of the `curriculum`'s last stage, or 0 without one."""
        return len(self.curriculum) - 1 if self.curriculum else 0

    def reset_options(self, stage: int) -> Values | None:
        """What a stage of any `curriculum` gives the env's `reset`."""
        return self.curriculum[stage].options if self.curriculum else None

    def env_options(self, evaluation: bool = False) -> EnvOptions:
        """The settings that say how to read the env."""
        network, grids = self.network, self.conv_grids
        if grids is None and (not network.conv_filters or network.attention_dim):
            grids = False
        checked = self.curriculum if self.check_curriculum and not evaluation else None
        return EnvOptions(
            groups=self.groups,
            one_at_a_time=self.start_one_at_a_time,
            time_limit=self.env_time_limit,
            max_agents=self.max_agents,
            max_observed_rows=self.max_observed_rows,
            observed_state=self.observed_state,
            mixes=getattr(self, "chosen_mixer", None) is not None,
            frame_stack=self.frame_stack,
            image_size=self.resize_images,
            conv_grids=grids,
            self_play=self.self_play is not None,
            reset_options=self.reset_options(-1 if evaluation else 0),
            stages=[stage.options for stage in checked or ()],
        )

    def architecture(self) -> Architecture:
        """What saved weights depend on, besides the team."""
        keys = ("recurrent", "share_weights", "normalize_observations", "robust_normalization", "layer_norm")
        return cast(Architecture, self.network.to_json() | {key: getattr(self, key) for key in keys})

    def request(self) -> keys.Request:
        """The processes, shares and devices that these settings ask for."""
        auto, evaluation = self.num_gpus_per_env_runner == "auto", self.evaluation_config
        shares = {
            keys.RUNNER_GPUS: 0 if auto else self.num_gpus_per_env_runner,
            keys.RUNNER_CPUS: self.num_cpus_per_env_runner,
            keys.EVALUATOR_GPUS: evaluation.num_gpus_per_env_runner,
            keys.EVALUATOR_CPUS: evaluation.num_cpus_per_env_runner,
            keys.LEARNER_GPUS: self.num_gpus_per_learner,
            keys.LEARNER_CPUS: self.num_cpus_per_learner,
            keys.TRAINER_CPUS: self.num_cpus_for_main_process,
        }
        evaluates = self.evaluation_interval or self.evaluation_num_env_runners
        return keys.Request(
            shares={key: share for key, share in shares.items() if share is not None},
            auto=auto,
            runners=self.num_env_runners,
            envs=self.num_envs_per_env_runner,
            evaluators=self.evaluation_num_env_runners,
            evaluation_envs=self.evaluation_envs if evaluates else 0,
            learners=self.num_learners,
            perception=self.devices.perception,
            policy=self.devices.policy,
            pins=None if self.devices.runners is None else tuple(self.devices.runners),
            local=self.local,
            simulated=bool(self.simulated_gpus),
            served=self.perception_sharing == "gpu",
        )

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
from marl.perception.backbone.settings import ImageSize, Perception, as_mapping
from marl.schema import values as kinds
from marl.schema.section import Section, Values, setting

ASYNC_LAG = 4
UNROLL, RECURRENT_UNROLL = 8, 64
LONGEST_EVALUATION = 100_000  # in steps of one episode
INPUT_UPDATES, OFFLINE_UPDATES = 2000, 10_000
# The keys that mean nothing without `input`. Each algorithm has some of them.
FOR_INPUT = (
    "offline",
    "input_updates",
    "input_share",
    "conservative_coeff",
    "cloning_coeff",
    "critic_warmup",
)
IMAGE_LAYER_NORM = (
    "With `layer_norm`, the output of the CNN for images and grids has LayerNorm too. Loaded weights keep "
    "their own setting."
)
NULL_IS_DEFAULT = {"advantage_learning", "epsilon", "gamma", "n_step", "train_batch_size_per_learner"}


def _numbered(value: object) -> object:
    return dict(enumerate(value)) if isinstance(value, list | tuple) else value


def _variable_text(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, int | float | os.PathLike) else value


def _path_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _sources(value: object) -> object:
    paths = kinds.listed(None if value == "sampler" else _path_text(value))  # RLlib's word for no input
    return list(map(_path_text, paths)) if isinstance(paths, list | tuple) else paths


def _variables(values: dict[str, str]) -> dict[str, str]:
    for name, value in values.items():
        if name == "CUDA_VISIBLE_DEVICES":
            raise ValueError(f"marl sets {name} for each process; choose GPUs with devices.runners")
        if not name or "=" in name or "\0" in name + value:
            raise ValueError(f"{name!r} cannot be set to {value!r}")
    return values


def _none_is_null(value: object) -> object:
    return None if value == "none" else value  # YAML reads `none` as text


def _auto_means(meaning: int | None) -> BeforeValidator:
    return BeforeValidator(lambda value: meaning if value == "auto" else value)


Variables = Annotated[dict[str, Annotated[str, BeforeValidator(_variable_text)]], AfterValidator(_variables)]
PathText = Annotated[str, BeforeValidator(_path_text), Field(min_length=1)]
ConvLayer = Annotated[list[kinds.PositiveCount], Field(min_length=3, max_length=3)]


class Devices(Section):
    """`devices`: where a runner's vision models, policy and rendering run."""

    perception: kinds.Device = setting(
        "auto", "The device for vision models: `auto`, `cpu`, or `cuda:N` among the runner's own GPUs."
    )
    policy: kinds.Device = setting(
        "cpu", "The device on which a runner's policy acts: `auto`, `cpu` or `cuda:N`."
    )
    runners: list[kinds.Count] | None = setting(
        None, "For each runner, the index of its GPU among the visible ones, from 0."
    )
    render: Annotated[dict[kinds.Count, kinds.Count] | None, BeforeValidator(_numbered)] = setting(
        None, "The renderer's index for each GPU, in `nvidia-smi` order. Needed only if they differ."
    )
    deterministic: bool = setting(
        False, "Makes a learner on a GPU [reproducible from a seed](devices.md#seeds). It is slower."
    )


class Network(RLlibSection):
    """`model_config`: the shape of the networks."""

    fcnet_hiddens: list[kinds.PositiveCount] = setting(
        [64, 64], "The widths of the hidden layers.", min_length=1
    )
    fcnet_activation: Literal["relu", "tanh", "elu", "silu"] | None = setting(
        None, "The hidden layers' activation. Default: `silu` with `layer_norm`, else `relu`."
    )
    conv_filters: list[ConvLayer] | None = setting(
        None, "The CNN's layers, each `[channels, kernel, stride]`. Default: chosen from the image size."
    )
    attention_dim: kinds.Count = setting(
        0,
        "The width of [attention](teams.md#attention) over sets in an observation. 0 is off.",
        multiple_of=4,
    )
    feedback: Annotated[list[str] | None, BeforeValidator(lambda names: kinds.listed(names) or None)] = (
        setting(
            None, "Names of [auxiliary targets](envs.md#auxiliary-losses) whose predictions the policy reads."
        )
    )
    encoder: kinds.Code | None = setting(None, "Your own network for observations, as `module:callable`.")
    encoder_config: Values = setting({}, "Keyword arguments for `encoder`.")


class Evaluation(RLlibSection):
    """`evaluation_config`: what differs from training in evaluation."""

    env_config: Values = setting({}, "Changes to `env_config` for the evaluation envs.")
    max_episode_steps: kinds.PositiveCount | None = setting(
        None,
        "Cuts off an evaluation episode at this length, and counts it in `cut_episodes`. Default: "
        f"`max_episode_steps`, or else {LONGEST_EVALUATION:,}.",
    )
    explore: bool | None = setting(
        None,
        "Whether evaluation explores as training does. Default: Q-learning is greedy, and other policies "
        "[are greedy or sample, whichever scores higher](runs.md#greedy-or-sampling).",
    )
    num_envs_per_env_runner: kinds.PositiveCount | None = setting(
        None, "Evaluation envs on each runner. Default: as in training."
    )
    num_cpus_per_env_runner: kinds.Amount | None = setting(
        None, "CPUs for each evaluation runner. Default: as in training."
    )
    num_gpus_per_env_runner: kinds.Share | None = setting(
        None, "The GPU share of each evaluation runner. Default: as in training."
    )


class Settings(RLlibSection):
    """The checked, frozen settings that every algorithm has."""

    env: Any = setting(None, "The env: a registered name, `module:callable`, or a Gymnasium or gym id.")
    env_config: Values = setting({}, "Passed to the env's creator.")
    env_vars: Variables = setting(
        {}, "Environment variables, set before the env is imported. Their values are [secrets](secrets.md)."
    )
    env_python: PathText | None = setting(
        None,
        "[Another Python interpreter](stepping.md#another-interpreter) to run the env. It needs NumPy, but "
        "not marl.",
    )
    groups: dict[Any, Annotated[list[Any], BeforeValidator(kinds.listed)]] | None = setting(
        None,
        "Maps each group's name to its agents, as ids or patterns such as `red_*`. A group shares one "
        "policy. Default: the env's own groups, or else one group of all agents.",
    )
    team_reward: Literal["mean", "sum", "shared"] = setting(
        "mean",
        "How agents' rewards [become their group's reward](teams.md): `mean`, `sum`, or `shared` if each "
        "agent is already paid the team's reward.",
    )
    allow_competition: bool = setting(
        False, "Trains agents with opposed rewards as one group. Otherwise such rewards stop the run."
    )
    fixed_groups: dict[Any, kinds.Player] = setting(
        {},
        "Groups that do not learn, and who plays each: `random`, `{script: module:callable}` or `{policy: "
        "RUN}`.",
    )
    self_play: Annotated[SelfPlay | None, BeforeValidator(kinds.switched)] = setting(
        None, "With `true`, each group [plays against past versions](extending.md#self-play) of the others."
    )
    curriculum: Stages | None = setting(
        None,
        "A list of [stages](extending.md#curricula). Each has `options` for the env's `reset`, and lasts "
        "`until` a goal is met.",
    )
    check_curriculum: bool = setting(True, "Refuses a curriculum with an option that the env never reads.")
    max_episode_steps: kinds.PositiveCount | None = setting(None, "Truncates every episode at this length.")
    env_time_limit: kinds.PositiveCount | None = setting(
        None, "The env's own time limit, in steps. A termination at or after it is treated as a truncation."
    )
    max_agents: Annotated[kinds.PositiveCount, Field(le=10_000)] | None = setting(
        None, "The largest number of agents, for an env whose lists of spaces grow between episodes."
    )
    max_observed_rows: kinds.PositiveCount = setting(
        MAX_OBSERVED_ROWS,
        "The length to which a `Sequence` observation is padded. An episode with a longer one fails. You "
        "may raise it on resuming.",
        le=100_000,
    )
    observed_state: Literal["global", "own"] | None = setting(
        None,
        "What [a `state` key beside `obs`](envs.md#global-state) in an observation holds: the `global` "
        "state, which is hidden from the policy, or the agent's `own` sensors.",
    )
    perception: Annotated[Perception | None, BeforeValidator(as_mapping)] = setting(
        None,
        "A [vision model](perception.md) that turns the observed images into features: `hf:OWNER/NAME`, a "
        "model file, `module:callable`, or a mapping with `model`.",
    )
    resize_images: ImageSize | None = setting(None, "Resizes every image and grid to `[height, width]`.")
    frame_stack: kinds.PositiveCount = setting(1, "How many of its latest observations an agent sees.", le=64)
    conv_grids: bool | None = setting(
        None,
        "Also sends a `Box` with 2 to 4 axes through a CNN when it is not uint8. Default: true if "
        "`conv_filters` is given and the observations hold no uint8 image.",
    )
    seed: Annotated[kinds.Count, Field(lt=2**31)] | None = setting(
        None,
        "The random seed. It makes a `lockstep` run reproducible, unless "
        "[slow resets overlap with steps](stepping.md#threads).",
    )

    input: Annotated[list[PathText], BeforeValidator(_sources)] = setting(
        [], "One or more [recordings](recordings.md) or run folders, to learn from before the first env step."
    )
    input_updates: kinds.PositiveCount | None = setting(
        None,
        f"Gradient steps on `input` alone. Default: {INPUT_UPDATES:,}, or {OFFLINE_UPDATES:,} for a replay "
        "algorithm that is offline.",
    )
    output: PathText | None = setting(None, "A folder in which the run [records its steps](recordings.md).")

    num_env_runners: kinds.Count = setting(
        0,
        "Processes that step envs. With 0, the main process does so, with a runner's CPUs and GPU share.",
        le=10_000,
    )
    num_envs_per_env_runner: kinds.PositiveCount = setting(1, "Envs on each runner.")
    num_cpus_per_env_runner: kinds.PositiveAmount = setting(
        1, "CPUs reserved for a runner and its simulators.", ge=0.0001
    )
    num_gpus_per_env_runner: kinds.ShareOrAuto = setting(
        0, "Each runner's GPU share, such as 0.5. `auto` divides the available GPUs, if any."
    )
    sampling: Literal["lockstep", "async"] = setting(
        "lockstep",
        "In `lockstep`, all envs step together. With [`async`](stepping.md), each env goes at its own pace.",
    )
    env_stepping: Literal["serial", "threads", "processes"] | None = setting(
        None,
        "How a runner steps its envs: `serial`, or in parallel on `threads` or `processes`. Default: "
        "`processes` with `env_python`, `threads` with `async`, else `serial`.",
    )
    env_shard_size: kinds.PositiveCount | None = setting(
        None,
        "Splits a `BatchedEnv` into batches of this many envs, which step independently. Default: one batch.",
    )
    start_one_at_a_time: bool = setting(
        False,
        "On each machine, waits for an env's first reset before it builds the next env. Simulators that "
        "share an ini file need this.",
    )
    step_timeout_s: kinds.PositiveAmount | None = setting(
        600, "The time limit for one step or reset, in seconds. Off in local mode."
    )
    start_timeout_s: kinds.PositiveAmount | None = setting(
        900,
        "The time limit for building one env, or for loading a model on a server, in seconds. Off in local "
        "mode.",
    )
    max_restarts: kinds.Count = setting(
        6,
        "The run ends after this many restarts in a row with no progress between them. Nothing is "
        "restarted in local mode.",
    )
    runner_memory_limit_mb: kinds.PositiveAmount | None = setting(
        None,
        "Restarts a runner once it and its simulators use this much memory. Default: once it has grown "
        "by a quarter and its node is nearly full.",
    )
    limit_gpu_memory: bool = setting(False, "Caps torch's GPU memory in each process at its share.")
    perception_sharing: Literal["runner", "gpu"] = setting(
        "runner",
        "Loads each vision model once per `runner`, or once per `gpu`, on a server that batches the "
        "runners' calls.",
    )
    pin_factories: bool = setting(
        True,
        "Builds a vision model that has no weights file from a fixed seed, and [pins its "
        "weights](simulators.md#a-runs-weights).",
    )
    accept_vision: Annotated[list[kinds.Digest], BeforeValidator(kinds.listed)] = setting(
        [],
        "Digests of [vision weights](simulators.md#a-runs-weights) to accept in place of a checkpoint's, "
        "as `sha256:...`.",
    )

    num_learners: kinds.Count = setting(
        0,
        "Processes that compute updates. With 0, the main process does so, with a learner's GPU share.",
        le=10_000,
    )
    num_cpus_per_learner: Annotated[kinds.Amount, _auto_means(0)] = setting(
        0,
        "CPUs reserved for each learner, and its torch threads. With 0, it uses the cores of runners that "
        "are waiting for it.",
    )
    num_gpus_per_learner: kinds.Share = setting(0, "Each learner's GPU share.")
    num_cpus_for_main_process: kinds.Amount = setting(0, "CPUs reserved for the main process.")
    devices: Devices = setting({}, "", validate_default=True)
    simulated_gpus: kinds.Count = setting(0, "Tries out placement on this many simulated GPUs.", le=1024)
    local: bool = setting(False, "Runs every runner and the learner in this process, with no Ray cluster.")
    address: str | None = setting(None, "The address of a Ray cluster to join, or `auto`.")
    ship_files: Annotated[list[str], BeforeValidator(kinds.listed)] = setting(
        [], "Files, folders or patterns to [send to the cluster](clusters.md#your-code) with the code."
    )

    network: Network = setting({}, "", alias="model_config", validate_default=True)
    recurrent: bool = setting(False, "Gives the policy a GRU.")
    share_weights: bool = setting(
        True,
        "A group's agents share one network, which also gets the agent's id. Otherwise each agent has its "
        "own.",
    )
    communication: Annotated[Literal["attention"] | None, BeforeValidator(_none_is_null)] = setting(
        None,
        "With `attention`, a group's agents [exchange learned messages](teams.md#communication) within each "
        "step. `none` or `null` is off.",
    )
    normalize_observations: bool = setting(
        True, "Standardises observations and the state by running statistics."
    )
    robust_normalization: bool = setting(
        True,
        "Stops [sentinel values and rare signals](teams.md#normalisation) from distorting normalisation. "
        "Loaded weights keep their own setting.",
    )
    normalize_rewards: bool = setting(
        True, "Divides rewards by the running root mean square of the non-zero ones."
    )
    layer_norm: bool = setting(
        True, "Applies layer normalisation to each hidden layer. Loaded weights keep their own setting."
    )
    image_layer_norm: bool = setting(False, IMAGE_LAYER_NORM)
    sequence_length: kinds.PositiveCount | None = setting(
        None,
        f"The steps over which a GRU or a Q-learning target is unrolled. Default: {UNROLL}, or "
        f"{RECURRENT_UNROLL} if `recurrent`.",
    )
    gamma: kinds.Fraction = setting(0.99, "The discount factor.")
    lr: kinds.Schedule = setting(1e-3, "Adam's learning rate, or a schedule.")
    grad_clip: kinds.PositiveAmount | None = setting(10, "Gradients are clipped to this norm.")
    auxiliary_loss_coeff: kinds.Schedule = setting(
        0.1, "The weight of an env's [auxiliary targets](envs.md#auxiliary-losses), or a schedule."
    )
    extra_loss: kinds.Code | None = setting(
        None, "A function that [adds terms to the loss](extending.md#a-loss-term), as `module:callable`."
    )
    compile_update: kinds.SwitchOrAuto = setting(
        "auto",
        "Runs the learner's update as [compiled code](speed.md#compiled-updates). `auto` does so in long "
        "runs of marl's own networks and losses.",
    )
    rollout_fragment_length: Annotated[kinds.PositiveCount | None, _auto_means(None)] = setting(
        None, "Steps that each env takes between weight updates. Default: chosen from the batch size."
    )
    max_weights_lag: kinds.Count | None = setting(
        None,
        "How many versions the runners' weights may lag behind the learner's. With 0, sampling and "
        f"learning take turns; with 1, they overlap. Only `async` allows more. Default: {ASYNC_LAG} with "
        "`async`, 1 for replay algorithms with remote runners, else 0.",
    )
    min_sample_timesteps_per_iteration: kinds.Count = setting(
        1000, "The fewest env steps in an iteration, which logs one line of metrics."
    )
    min_time_s_per_iteration: kinds.Amount | None = setting(
        None, "The shortest duration of an iteration, in seconds."
    )
    metrics_num_episodes_for_smoothing: kinds.PositiveCount = setting(
        100, "Training metrics cover at least this many recent episodes, and include every env."
    )

    evaluation_interval: kinds.Count | None = setting(
        None, "Iterations between evaluations. Default: none during training."
    )
    evaluation_duration: kinds.PositiveCount = setting(
        10, "The length of an evaluation, in `evaluation_duration_unit`."
    )
    evaluation_duration_unit: Literal["episodes", "timesteps"] = setting(
        "episodes", "`episodes` or `timesteps`."
    )
    evaluation_num_env_runners: kinds.Count = setting(
        0, "Runners that only evaluate. With 0, each training runner builds evaluation envs too.", le=10_000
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
            raise ValueError("model_config.attention_dim cannot be combined with frame_stack or conv_grids")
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

    @model_validator(mode="after")
    def _perception_fits(self) -> Self:
        if self.perception and self.perception.kind == "code" and not self.pin_factories:
            raise ValueError("the model of `perception` belongs to the policy, so pin_factories must be true")
        players = self.fixed_groups.values()
        conflicts = {
            "perception_sharing=gpu": self.perception_sharing == "gpu",
            "self_play": self.self_play is not None,
            "a saved policy in fixed_groups": any("policy" in each for each in players if each != "random"),
            "compile_update=true": self.compile_update is True,
        }
        if self.fine_tunes and (conflict := next(filter(conflicts.get, conflicts), None)):
            raise ValueError(f"perception.fine_tune cannot be combined with {conflict}; remove one of them")
        return self

    @model_validator(mode="after")
    def _input_fits(self) -> Self:
        fields = type(self).model_fields
        changed = [key for key in FOR_INPUT if key in fields and getattr(self, key) != fields[key].default]
        if changed and not self.input:
            raise ValueError(f"{changed[0]} is about learning from recordings; set `input`, or remove it")
        conflicts = {
            "self_play": self.self_play is not None,
            "output": self.is_offline and self.output,
            "compile_update=true": self.compile_update is True
            and (self.is_offline or not self.replays_rewards),
        }
        if self.input and (conflict := next(filter(conflicts.get, conflicts), None)):
            what = (
                "a run that learns from `input` alone" if self.is_offline else "`input`, in this algorithm,"
            )
            raise ValueError(f"{what} cannot be combined with {conflict}; remove one of them")
        return self

    @property
    def is_offline(self) -> bool:
        """Whether it learns from `input` alone, and takes no env step."""
        return False

    @property
    def replays_rewards(self) -> bool:
        """Whether it learns from the rewards in `input`, and not only from the actions."""
        return False

    @property
    def updates_on_input(self) -> int:
        """The `input_updates` or their default; 0 without `input`."""
        usual = OFFLINE_UPDATES if self.is_offline and self.replays_rewards else INPUT_UPDATES
        return (self.input_updates or usual) if self.input else 0

    @property
    def fine_tunes(self) -> bool:
        """Whether the learner trains the model of `perception`."""
        return bool(self.perception and self.perception.fine_tune)

    @property
    def stepping(self) -> str:
        """`env_stepping`, or its default."""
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
        """The length at which an evaluation episode is cut off."""
        limits = (self.evaluation_config.max_episode_steps, self.max_episode_steps)
        return min(filter(None, limits), default=max(LONGEST_EVALUATION, self.env_time_limit or 0))

    @property
    def unroll_length(self) -> int:
        """The `sequence_length`, or its default."""
        return self.sequence_length or (RECURRENT_UNROLL if self.recurrent else UNROLL)

    def warnings(self) -> list[str]:
        """Warnings about settings that are valid, but do less than the user probably expects."""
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
        """Whether runners keep sampling while the learner learns."""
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
        """The `options` for the env's `reset` in a stage, or None without a curriculum."""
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

    def possible_paths(self) -> list[object]:
        """The nested settings in which a string may name a file that runners need."""
        model = [self.perception.model, self.perception.weights] if self.perception else []
        return [self.env_config, self.evaluation_config.env_config, model]

    def architecture(self) -> Architecture:
        """The settings that saved weights depend on."""
        keys = ("recurrent", "share_weights", "normalize_observations", "robust_normalization", "layer_norm")
        values = {key: getattr(self, key) for key in (*keys, "image_layer_norm", "communication")}
        return cast(Architecture, self.network.to_json() | values)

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

"""Each algorithm's own settings, with their defaults."""

import inspect
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from marl.config.architecture import Architecture
from marl.config.settings import Network, Settings
from marl.schema import values as kinds
from marl.schema.section import Values, setting

# Targets follow closely at first, when values have far to go.
TAU = [[0, 0.1], [4000, 0.05], [12_000, 0.025], [36_000, 0.01]]
COPY_INTERVAL = 200  # in env steps, for targets that are whole copies
# PPO's defaults under `self_play`. Changing opponents make samples stale sooner and long returns noisier.
SELF_PLAY: Values = {"num_epochs": 2, "lambda_": 0.6, "model_config": {"fcnet_hiddens": [256, 128]}}


class WideNetwork(Network):
    """`model_config`, for a critic that must fit every agent's observation and action."""

    fcnet_hiddens: list[kinds.PositiveCount] = setting(
        [128, 128], "The widths of the hidden layers.", min_length=1
    )


class _OwnRewards(Settings):
    """The settings of algorithms that fit a value to each agent."""

    individual_rewards: bool = setting(False, "Each agent learns from its own reward, not from its group's.")

    @property
    def pays_agents(self) -> bool:
        return self.individual_rewards


class ReplaySettings(Settings):
    """The settings of the algorithms that learn from replay."""

    train_batch_size_per_learner: kinds.CountSchedule = setting(
        128, "Replayed env steps in one update, or a schedule."
    )
    training_intensity: kinds.PositiveAmount = setting(16, "Env steps replayed for each one sampled.")
    replay_capacity: kinds.PositiveCount = setting(100_000, "The most that a group's replay holds.")
    replay_capacity_unit: Literal["timesteps", "episodes"] = setting(
        "timesteps", "`timesteps` of the env, or `episodes` of the mean length so far."
    )
    replay_memory_mb: kinds.PositiveAmount = setting(
        2048, "The most memory that it takes. If this is the tighter limit, a warning says so."
    )
    num_steps_sampled_before_learning_starts: kinds.Count = setting(500, "Env steps before the first update.")
    target_network_update_freq: kinds.Count | None = setting(
        None,
        "Sampled env steps between target updates. Default: 0, for one after each update; or "
        f"{COPY_INTERVAL} if `tau` is 1.",
    )
    tau: kinds.ChanceSchedule | None = setting(
        None,
        f"How far a target update moves the targets, or a schedule. Default: `{TAU}`; or 1 if "
        "`target_network_update_freq` is above 0.",
    )
    n_step: kinds.PositiveCount = setting(1, "The rewards that a target sums before it bootstraps.")
    center_values: bool = setting(
        True, "One number outside the networks holds the level that all values share."
    )
    weight_averaging: kinds.Count = setting(
        200, "The policy is a running mean of the actor's weights, over about this many updates. 0 is off."
    )

    @model_validator(mode="after")
    def _window_fits(self) -> Self:
        if self.replay_capacity_unit == "timesteps" and self.replay_capacity < self.window:
            raise ValueError(f"replay_capacity must be at least sequence_length + n_step ({self.window})")
        return self

    @field_validator("tau")
    @classmethod
    def _targets_move(cls, tau: kinds.ScheduleValue | None) -> kinds.ScheduleValue | None:
        if tau is not None and not all(level for _, level in kinds.points_of(tau)):
            raise ValueError("it must be above 0")
        return tau

    @property
    def target_interval(self) -> int:
        """`target_network_update_freq`, or its default."""
        if self.target_network_update_freq is not None:
            return self.target_network_update_freq
        return COPY_INTERVAL if self.tau == 1 else 0

    @property
    def target_step(self) -> kinds.ScheduleValue:
        """`tau`, or its default."""
        if self.tau is not None:
            return self.tau
        return 1.0 if self.target_network_update_freq else kinds.points_of(TAU)

    def to_json(self) -> Values:
        """The settings as nested dicts. Both keys of target updates are recorded with the values in use."""
        return super().to_json() | {
            "target_network_update_freq": self.target_interval,
            "tau": self.target_step,
        }

    @property
    def window(self) -> int:
        """The rows of one replayed sequence: those that are fitted, and those that their targets look at."""
        return self.unroll_length + self.n_step

    @property
    def overlaps(self) -> bool:
        # Replay is older than one round anyway.
        return bool(self.num_env_runners if self.max_weights_lag is None else self.max_weights_lag)

    @property
    def steps_per_round(self) -> int:
        # At least 16 steps an env, since each fragment stores one extra row.
        return max(128, 16 * self.total_envs)


class QSettings(ReplaySettings):
    """The settings of VDN, which all Q-learning shares."""

    lr: kinds.Schedule = setting(2e-3, "Adam's learning rate, or a schedule of `[env steps, value]` points.")
    epsilon: kinds.ChanceSchedule = setting(
        [[0, 1.0], [10_000, 0.05]], "Each agent's chance of a random action, or a schedule."
    )
    temperature: kinds.Schedule = setting(
        0.0, "Above 0, the other exploring actions are drawn from a softmax of the values. Or a schedule."
    )
    double_q: bool = setting(True, "The online network chooses the next action, and the target values it.")
    dueling: bool = setting(False, "Splits each value into the observation's and the action's advantage.")
    td_lambda: kinds.Fraction | None = setting(
        None,
        "Above 0, targets are TD(lambda) returns to the end of the sequence. Default: 0.6, or 0 with "
        "`n_step`.",
    )
    correct_traces: bool = setting(True, "Those returns make up for what exploring actions have cost.")
    advantage_learning: Annotated[kinds.Fraction, Field(lt=1)] = setting(
        0.8, "Targets of worse actions are lowered by this share of their gap to the best."
    )

    @model_validator(mode="after")
    def _one_target(self) -> Self:
        if self.n_step > 1 and self.td_lambda:
            raise ValueError("n_step and td_lambda are two kinds of target; set n_step=1 or td_lambda=0")
        return self

    @property
    def trace_decay(self) -> float:
        """`td_lambda`, or its default."""
        return (0.6 if self.n_step == 1 else 0.0) if self.td_lambda is None else self.td_lambda

    @property
    def chosen_mixer(self) -> Any:
        """What mixes the agents' values, as the `mixer` of QMIX would name it."""
        return "vdn"

    def architecture(self) -> Architecture:
        return super().architecture() | {"dueling": self.dueling}


class DQNSettings(QSettings, _OwnRewards):
    """The settings of independent Q-learning."""

    @property
    def chosen_mixer(self) -> None:
        return None


class QMIXSettings(QSettings):
    """The settings of QMIX."""

    mixer: kinds.Mixer = setting(
        "qmix",
        "`qmix`, `vdn`, [your own](extending.md#a-mixer) as `module:callable`, or `null` for independent "
        "learners, each with its own reward.",
    )
    mixing_embed_dim: kinds.PositiveCount = setting(32, "The width of the `qmix` mixer.")

    @property
    def chosen_mixer(self) -> Any:
        return self.mixer

    @property
    def pays_agents(self) -> bool:
        return self.mixer is None

    def architecture(self) -> Architecture:
        # None for QMIX's own, as in the checkpoints that lack the key.
        other = {"qmix": None, "vdn": "vdn", None: "none"}.get(self.mixer, "own")
        return super().architecture() | {"mixing_embed_dim": self.mixing_embed_dim, "other_mixer": other}


class PPOSettings(_OwnRewards):
    """The settings of PPO and MAPPO."""

    train_batch_size_per_learner: kinds.PositiveCount = setting(
        1024, "Env steps sampled for one round of updates."
    )
    fill_train_batch: bool = setting(
        False,
        "With a `rollout_fragment_length`, samples fragments until the batch is full, and not just one.",
    )
    minibatch_size: kinds.PositiveCount = setting(256, "Env steps in one update.")
    num_epochs: kinds.PositiveCount = setting(6, "Passes over each batch; 2 under `self_play`.")
    lambda_: kinds.Fraction = setting(0.9, "GAE's lambda; 0.6 under `self_play`. Also read as `lambda`.")
    clip_param: kinds.PositiveAmount = setting(0.2, "How far the probability ratio may move.")
    entropy_coeff: kinds.Schedule | None = setting(
        None,
        "The entropy bonus, or a schedule. Default: 0.01, or 0.15 for discrete actions under `self_play`.",
    )
    advantage_floor: kinds.Amount = setting(
        0.05,
        "Advantages are divided by their spread, or by this share of a reward if that is more.",
    )
    vf_loss_coeff: kinds.Amount = setting(1.0, "The weight of the critic's loss.")
    teacher_share: kinds.ChanceSchedule | None = setting(
        None,
        "The share of the policy's loss that is [a teacher's](envs.md#a-teacher), or a schedule. "
        "Default: 0.5 where the env has one.",
    )
    normalize_values: bool = setting(True, "The critic predicts returns standardised by running statistics.")

    @classmethod
    def self_play_defaults(cls) -> Values:
        """`SELF_PLAY`, less the settings that a subclass declares with a default of its own."""
        subclasses = cls.__mro__[: cls.__mro__.index(PPOSettings)]
        names = {name for each in subclasses for name in inspect.get_annotations(each)}
        declared = {field.alias or name for name, field in cls.model_fields.items() if name in names}
        return {key: value for key, value in SELF_PLAY.items() if key not in declared}

    def entropy_bonus(self, discrete: bool = True) -> kinds.ScheduleValue:
        """`entropy_coeff`, or its default.

        Opponents that are nearly deterministic teach each other only a few lines of play (Rudolph et al.
        2025). A Gaussian's entropy has no upper bound, so it gets no more.
        """
        if self.entropy_coeff is not None:
            return self.entropy_coeff
        return 0.15 if self.self_play and discrete else 0.01

    @property
    def fragment_length(self) -> int:
        # A sequence cannot span two fragments.
        shortest = self.unroll_length if self.recurrent and not self.rollout_fragment_length else 1
        return max(super().fragment_length, shortest)

    def warnings(self) -> list[str]:
        if not self.recurrent or self.fragment_length >= self.unroll_length:
            return super().warnings()
        return [
            *super().warnings(),
            f"The GRU learns over {self.fragment_length} steps, not the sequence_length of "
            f"{self.unroll_length}, since a sequence ends with its fragment. Raise rollout_fragment_length.",
        ]

    def architecture(self) -> Architecture:
        return super().architecture() | {"normalize_values": self.normalize_values}

    @property
    def steps_per_round(self) -> int:
        return self.train_batch_size_per_learner * max(self.num_learners, 1)

    @property
    def fragments_per_round(self) -> int:
        """The fragments that each env samples between weight updates."""
        if not self.fill_train_batch:
            return 1
        return -(-self.steps_per_round // (self.fragment_length * self.total_envs))


class SACSettings(ReplaySettings):
    """The settings of MASAC."""

    network: WideNetwork = setting({}, "", alias="model_config", validate_default=True)
    train_batch_size_per_learner: kinds.CountSchedule = setting(
        256, "Replayed env steps in one update, or a schedule."
    )
    training_intensity: kinds.PositiveAmount = setting(64, "Env steps replayed for each one sampled.")
    replay_capacity: kinds.PositiveCount = setting(250_000, "The most that a group's replay holds.")
    choice_entropy: kinds.Fraction = setting(
        0.4, "The entropy at which each choice is held, as a share of that of a random legal one."
    )
    value_entropy: Annotated[float, Field(ge=-3.5, le=0.5)] = setting(
        -1.0, "The entropy at which each continuous value is held, on a range from -1 to 1."
    )
    critic_encoder: Literal["policy", "default"] = setting(
        "policy",
        "The critic reads observations with an encoder of the `policy`'s kind, such as your own, or with the "
        "`default` one.",
    )

    @model_validator(mode="after")
    def _single_steps(self) -> Self:
        if self.recurrent or self.unroll_length > 1:
            raise ValueError(
                "masac learns from single steps, with no `recurrent` or `sequence_length`; frame_stack "
                "gives a short memory"
            )
        return self

    @property
    def unroll_length(self) -> int:
        return self.sequence_length or 1

    def architecture(self) -> Architecture:
        # None for the default encoder, as in the checkpoints that lack the key.
        is_own = self.critic_encoder == "policy" and (self.network.encoder or self.network.attention_dim)
        return super().architecture() | {"critic_encoder": "policy" if is_own else None}


SETTINGS: dict[str, type[Settings]] = {
    "qmix": QMIXSettings,
    "vdn": QSettings,
    "dqn": DQNSettings,
    "ppo": PPOSettings,
    "mappo": PPOSettings,
    "masac": SACSettings,
}

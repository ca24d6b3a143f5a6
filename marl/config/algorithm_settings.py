"""Each algorithm's own settings, with their defaults."""

import inspect
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from marl.config.architecture import Architecture
from marl.config.settings import IMAGE_LAYER_NORM, Network, Settings
from marl.schema import values as kinds
from marl.schema.section import Values, setting

# The target network follows closely at first, while Q-values are far from their final size.
TAU = [[0, 0.1], [4000, 0.05], [12_000, 0.025], [36_000, 0.01]]
# Many small updates learn soonest. Later, larger ones have less noise, and take less time for each step.
BATCH_SIZES = [[2**15, 128], [2**15, 256], [2**18, 256], [2**18, 512]]
EPSILON = [[0, 1.0], [10_000, 0.05]]
EPSILON_AFTER_INPUT = [[0, 0.2], [10_000, 0.05]]  # random play would waste what `input` has taught
TEMPERATURE = 0.001  # far below a typical reward, so it matters only until the values tell actions apart
COPY_INTERVAL = 200  # env steps between hard target updates
TD_LAMBDA, ENTROPY, TEACHER_SHARE = 0.6, 0.01, 0.5
ALPHA_LR_SCALE = 3
FEW_INPUTS = 32  # of a critic, which then gains nothing from `min_critic_width`
OWN_MIXERS_ADVANTAGE = 0.8  # at more, a mixer that is not monotonic can hold on to a wrong joint action
NO_INPUT = "bc clones recorded play, so it needs `input`: a recording, as from `marl record`, or a run."
# PPO's defaults under `self_play`.
SELF_PLAY: Values = {
    "num_epochs": 2,  # samples go stale sooner, since opponents change
    "lambda_": 0.6,  # and long returns are noisier
    "entropy_coeff": 0.15,  # near-deterministic opponents explore few lines of play (Rudolph et al. 2025)
    "model_config": {"fcnet_hiddens": [256, 128]},
}


def _has_input(given: Values) -> bool:
    return bool(given.get("input")) and given["input"] != "sampler"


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
        BATCH_SIZES, "Env steps from replay in one update, or a schedule."
    )
    training_intensity: kinds.PositiveAmount = setting(
        16, "The replay ratio: env steps replayed for each one sampled."
    )
    replay_capacity: kinds.PositiveCount = setting(
        100_000, "The size of each group's replay, in `replay_capacity_unit`."
    )
    replay_capacity_unit: Literal["timesteps", "episodes"] = setting(
        "timesteps", "`timesteps`, or `episodes`, which are counted at their mean length so far."
    )
    replay_memory_mb: kinds.PositiveAmount = setting(
        2048, "The replay's memory limit. A warning says if it is reached before `replay_capacity`."
    )
    num_steps_sampled_before_learning_starts: kinds.Count = setting(500, "Env steps before the first update.")
    target_network_update_freq: kinds.Count | None = setting(
        None,
        "Sampled env steps between target network updates. 0 means after every gradient step. Default: 0, "
        f"or {COPY_INTERVAL} if `tau` is 1.",
    )
    tau: kinds.ChanceSchedule | None = setting(
        None,
        "How far each update moves the target network towards the online one, or a schedule. Default: "
        f"`{TAU}`, or 1 if `target_network_update_freq` is above 0.",
    )
    n_step: kinds.PositiveCount = setting(1, "The number of rewards that a target sums before it bootstraps.")
    image_layer_norm: bool = setting(True, IMAGE_LAYER_NORM)
    center_values: bool = setting(
        True, "Learns a scalar offset for all Q-values, so that the networks fit only the remainder."
    )
    weight_averaging: kinds.Count = setting(
        200, "The policy acts with a Polyak average of its weights, over about this many updates. 0 is off."
    )

    offline: bool = setting(
        False, "Learns [from `input` alone](recordings.md#offline), as a run with no `env` does."
    )
    input_share: kinds.Fraction = setting(
        0.5, "The share of each batch that comes from `input`, once the env steps have begun."
    )
    conservative_coeff: kinds.Amount = setting(
        0.02, "The weight of a loss that holds down the values of actions which `input` does not show."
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
    def is_offline(self) -> bool:
        return bool(self.input) and (self.offline or self.env is None)

    @property
    def replays_rewards(self) -> bool:
        return True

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
        in_use = {"target_network_update_freq": self.target_interval, "tau": self.target_step}
        return super().to_json() | in_use

    @property
    def window(self) -> int:
        """The rows of one replayed sequence: the steps that are trained on, and those their targets need."""
        return self.unroll_length + self.n_step

    @property
    def overlaps(self) -> bool:
        # Replay is off-policy anyway, so weights that lag by a round do no harm.
        return bool(self.num_env_runners if self.max_weights_lag is None else self.max_weights_lag)

    @property
    def steps_per_round(self) -> int:
        # At least 16 steps an env, since each fragment stores one extra row.
        return max(128, 16 * self.total_envs)


class QSettings(ReplaySettings):
    """The settings of VDN, which all Q-learning shares."""

    lr: kinds.Schedule = setting(2e-3, "The learning rate, or a schedule.")
    opt_type: Literal["adam", "rmsprop"] = setting(
        "adam", "The optimiser: `adam`, or `rmsprop` as in PyMARL, with a decay of 0.99 and no momentum."
    )
    epsilon: kinds.ChanceSchedule = setting(
        EPSILON,
        "Each agent's chance of a random action, or a schedule. With `input`, the default starts at "
        f"{EPSILON_AFTER_INPUT[0][1]}.",
    )
    temperature: kinds.Schedule | None = setting(
        None,
        "Above 0, an exploring agent's non-random actions come from a softmax of its Q-values at this "
        f"temperature. May be a schedule. Default: {TEMPERATURE}, or 0 if you change `epsilon`.",
    )
    double_q: bool = setting(
        True, "Double Q-learning: the online network picks the next action, and the target network values it."
    )
    dueling: bool = setting(
        False, "Uses a dueling head, which splits Q-values into a value and an advantage."
    )
    td_lambda: kinds.Fraction | None = setting(
        None,
        "The lambda of TD(lambda) targets, which run to the end of the sequence. 0 is off. Default: "
        f"{TD_LAMBDA}, or 0 if `n_step` is above 1.",
    )
    correct_traces: bool = setting(
        True, "Corrects TD(lambda) returns for exploratory actions, as in Q*(lambda)."
    )
    advantage_learning: Annotated[kinds.Fraction, Field(lt=1)] = setting(
        0.95,
        "Lowers the target of a non-greedy action by this fraction of its gap to the best action's value. "
        f"0 is off. With a mixer of your own, the default is {OWN_MIXERS_ADVANTAGE}.",
    )
    advantage_clip: kinds.PositiveAmount | None = setting(
        1.0, "The largest gap that `advantage_learning` counts, in typical rewards. `null` is no limit."
    )
    truncation_shrinkage: kinds.Fraction = setting(
        0.5,
        "After a truncation, the bootstrapped value is [moved this fraction of the way to the batch's mean "
        "value](algorithms/dqn.md#time-limits). 0 is off.",
    )

    @classmethod
    def with_defaults(cls, given: Values) -> Values:
        return ({"epsilon": EPSILON_AFTER_INPUT} if _has_input(given) else {}) | super().with_defaults(given)

    @model_validator(mode="after")
    def _one_target(self) -> Self:
        if self.n_step > 1 and self.td_lambda:
            raise ValueError("n_step and td_lambda are two kinds of target; set n_step=1 or td_lambda=0")
        return self

    @property
    def trace_decay(self) -> float:
        """`td_lambda`, or its default."""
        return (TD_LAMBDA if self.n_step == 1 else 0.0) if self.td_lambda is None else self.td_lambda

    @property
    def softmax_temperature(self) -> kinds.ScheduleValue:
        """`temperature`, or its default. Whoever sets `epsilon` gets plain epsilon-greedy exploration."""
        if self.temperature is not None:
            return self.temperature
        usual = EPSILON_AFTER_INPUT if self.input else EPSILON
        return TEMPERATURE if kinds.points_of(self.epsilon) == kinds.points_of(usual) else 0.0

    def to_json(self) -> Values:
        return super().to_json() | {"temperature": self.softmax_temperature}

    @property
    def chosen_mixer(self) -> Any:
        """The algorithm's mixer, as a value of QMIX's `mixer` setting."""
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
        "The mixer: `qmix`, `vdn`, [your own](extending.md#a-mixer) as `module:callable`, or `null` for "
        "independent learners, each with its own reward.",
    )
    mixing_embed_dim: kinds.PositiveCount = setting(
        32, "The width of the `qmix` mixer, and of its encoding of any state images."
    )
    mixer_skip: bool = setting(
        True,
        "Gives the `qmix` mixer a skip connection, which adds the sum of the agents' values. Loaded weights "
        "keep their own setting.",
    )

    @classmethod
    def with_defaults(cls, given: Values) -> Values:
        is_own = not kinds.is_built_in_mixer(given.get("mixer"))
        return ({"advantage_learning": OWN_MIXERS_ADVANTAGE} if is_own else {}) | super().with_defaults(given)

    @property
    def chosen_mixer(self) -> Any:
        return self.mixer

    @property
    def pays_agents(self) -> bool:
        return self.mixer is None

    def architecture(self) -> Architecture:
        # None for QMIX's own, as in the checkpoints that lack the key.
        other = {"qmix": None, "vdn": "vdn", None: "none"}.get(self.mixer, "own")
        return super().architecture() | {
            "mixing_embed_dim": self.mixing_embed_dim,
            "mixer_skip": self.mixer_skip,
            "other_mixer": other,
        }


class PPOSettings(_OwnRewards):
    """The settings of PPO and MAPPO."""

    train_batch_size_per_learner: kinds.PositiveCount = setting(
        1024, "Env steps sampled for one round of updates."
    )
    fill_train_batch: bool = setting(
        False,
        "With a `rollout_fragment_length`, samples as many fragments as fill the batch. Otherwise each env "
        "samples one.",
    )
    minibatch_size: kinds.PositiveCount = setting(256, "Env steps in one update.")
    num_epochs: kinds.PositiveCount = setting(
        6, f"Passes over each batch. Under `self_play`, the default is {SELF_PLAY['num_epochs']}."
    )
    lambda_: kinds.Fraction = setting(
        0.9, f"GAE's lambda, also written `lambda`. Under `self_play`, the default is {SELF_PLAY['lambda_']}."
    )
    clip_param: kinds.PositiveAmount = setting(
        0.2, "The probability ratio is clipped to 1 plus or minus this."
    )
    entropy_coeff: kinds.Schedule | None = setting(
        None,
        f"The weight of the entropy bonus, or a schedule. Default: {ENTROPY}, or "
        f"{SELF_PLAY['entropy_coeff']} for discrete actions under `self_play`.",
    )
    advantage_floor: kinds.Amount = setting(
        0.15,
        "Advantages are divided by their standard deviation, but by no less than this fraction of a "
        "typical reward. It keeps noise small in a batch with no reward.",
    )
    min_critic_width: kinds.Count = setting(
        128,
        "The critic's layers are those of `fcnet_hiddens`, but at least this wide if it reads more than "
        f"{FEW_INPUTS} numbers or a `Sequence`, counting the observation and any state. 0 is off. A loaded "
        "critic keeps its own width.",
    )
    vf_loss_coeff: kinds.Amount = setting(1.0, "The weight of the critic's loss.")
    teacher_share: kinds.ChanceSchedule | None = setting(
        None,
        "The share of the policy loss that comes from [the env's teacher](envs.md#a-teacher), or a schedule. "
        f"Default: {TEACHER_SHARE} if the env has a teacher.",
    )
    normalize_values: bool = setting(True, "The critic predicts returns standardised by running statistics.")
    clip_value_loss: bool = setting(
        False,
        "Uses the MAPPO paper's critic loss: a Huber loss, which gains nothing from moving a value more than "
        "`clip_param` in one round.",
    )

    critic_warmup: kinds.Count = setting(
        4000, "With `input`, the env steps in which the critic catches up, and the policy only clones."
    )
    cloning_coeff: kinds.Schedule = setting(
        [[0, 0.5], [50_000, 0.0]], "The weight of cloning `input` beside PPO's loss, or a schedule."
    )

    @classmethod
    def self_play_defaults(cls) -> Values:
        """`SELF_PLAY`, less the settings that a subclass declares anew, and what `entropy_bonus` chooses."""
        subclasses = cls.__mro__[: cls.__mro__.index(PPOSettings)]
        names = {name for each in subclasses for name in inspect.get_annotations(each)}
        declared = {field.alias or name for name, field in cls.model_fields.items() if name in names}
        return {key: value for key, value in SELF_PLAY.items() if key not in {*declared, "entropy_coeff"}}

    def entropy_bonus(self, discrete: bool = True) -> kinds.ScheduleValue:
        """`entropy_coeff`, or its default. Self-play does not raise a Gaussian's, which has no bound."""
        if self.entropy_coeff is not None:
            return self.entropy_coeff
        return SELF_PLAY["entropy_coeff"] if self.self_play and discrete else ENTROPY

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
        return super().architecture() | {
            "normalize_values": self.normalize_values,
            "min_critic_width": self.min_critic_width,
        }

    @property
    def steps_per_round(self) -> int:
        return self.train_batch_size_per_learner * max(self.num_learners, 1)

    @property
    def fragments_per_round(self) -> int:
        if not self.fill_train_batch:
            return 1
        return -(-self.steps_per_round // (self.fragment_length * self.total_envs))


class SACSettings(ReplaySettings):
    """The settings of MASAC."""

    network: WideNetwork = setting({}, "", alias="model_config", validate_default=True)
    train_batch_size_per_learner: kinds.CountSchedule = setting(
        256, "Env steps from replay in one update, or a schedule."
    )
    training_intensity: kinds.PositiveAmount = setting(
        64, "The replay ratio: env steps replayed for each one sampled."
    )
    replay_capacity: kinds.PositiveCount = setting(
        250_000, "The size of each group's replay, in `replay_capacity_unit`."
    )
    n_step: kinds.PositiveCount = setting(
        2, "The number of rewards that a target sums before it bootstraps. With `input`, the default is 1."
    )
    choice_entropy: kinds.Fraction = setting(
        0.4,
        "The target entropy of each discrete action, as a fraction of the maximum over its legal options.",
    )
    value_entropy: Annotated[float, Field(ge=-3.5, le=0.5)] = setting(
        -1.0, "The target entropy of each continuous action dimension, scaled to [-1, 1]."
    )
    entropy_in_target: bool = setting(
        False, "Adds the policy's entropy, times the temperature, to the critics' target, as SAC does."
    )
    initial_alpha: kinds.PositiveAmount = setting(0.1, "The temperatures' first value.")
    alpha_lr: kinds.Schedule | None = setting(
        None, f"The temperatures' learning rate, or a schedule. Default: {ALPHA_LR_SCALE} times `lr`."
    )
    choice_critic: Literal["first", "min"] = setting(
        "first",
        "What the actor's discrete actions learn from: the `first` critic, or the `min` of both, which "
        "takes longer.",
    )
    critic_encoder: Literal["policy", "default"] = setting(
        "policy",
        "`policy` gives the critic its own copy of the policy's encoder, and `default` the built-in one.",
    )

    conservative_coeff: kinds.Amount = setting(
        0.3, "The weight of a loss that keeps the policy's values from rising above those of `input`."
    )
    cloning_coeff: kinds.Amount = setting(1.0, "The weight of a loss that keeps the policy near `input`.")

    @classmethod
    def with_defaults(cls, given: Values) -> Values:
        # A second reward would value the recorded player's next action, and not the policy's.
        return ({"n_step": 1} if _has_input(given) else {}) | super().with_defaults(given)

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


class BCSettings(Settings):
    """The settings of behaviour cloning."""

    train_batch_size_per_learner: kinds.CountSchedule = setting(
        256, "Recorded steps in one update, or a schedule."
    )

    @property
    def is_offline(self) -> bool:
        return bool(self.input)

    @property
    def steps_per_round(self) -> int:
        return self.total_envs  # it has no such rounds


SETTINGS: dict[str, type[Settings]] = {
    "qmix": QMIXSettings,
    "vdn": QSettings,
    "dqn": DQNSettings,
    "ppo": PPOSettings,
    "mappo": PPOSettings,
    "masac": SACSettings,
    "bc": BCSettings,
}

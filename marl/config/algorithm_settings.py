"""Each algorithm's own settings, with their defaults."""

import copy
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from marl.config.architecture import Architecture
from marl.config.old_values import EPSILON
from marl.config.settings import Network, Settings
from marl.schema import values as kinds
from marl.schema.section import Values, setting

SHORTEST_HORIZON, LONGEST_HORIZON = 20, 100  # of the default discount, in steps
SHORTEST_GAME_HORIZON = 5  # likewise, under self-play


def _half_episode_discount(ends_per_step: float, shortest_horizon: int) -> float:
    return 1 - min(max(2 * ends_per_step, 1 / LONGEST_HORIZON), 1 / shortest_horizon)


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

    gamma: kinds.Fraction | None = setting(  # type: ignore[assignment]
        None, "The discount. Default: 0.99, or down to 0.95 where a time limit cuts episodes short."
    )
    train_batch_size_per_learner: kinds.PositiveCount | None = setting(
        None, "Replayed env steps in one update. Default: 128, growing to 512 where steps are small."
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
        "Sampled env steps between target updates. Default: 0, for each update; or 200 if `tau` is given.",
    )
    tau: Annotated[kinds.Fraction, Field(gt=0)] | None = setting(
        None,
        "How far a target update moves the targets. Default: 0.1 falling to 0.01; or 1 if their frequency "
        "is given.",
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

    def discount(self, cuts_per_step: float = 0) -> float:
        """`gamma`, or its default where time limits cut this many episodes for each env step.

        A cut is bootstrapped, so values would sum a future far longer than the half episode that the average
        step has left, and their errors would grow with it.
        """
        if self.gamma is not None:
            return self.gamma
        return _half_episode_discount(cuts_per_step, SHORTEST_HORIZON)

    def chosen_defaults(self) -> Values:
        every, tau = self.target_updates()
        own = {
            "target_network_update_freq": every,
            "tau": tau,
            "train_batch_size_per_learner": self.batch_size(),
        }
        return super().chosen_defaults() | own

    def batch_size(self, env_steps: int = 0) -> int:
        """`train_batch_size_per_learner`, or its default: many small updates at first, then quieter ones."""
        return self.train_batch_size_per_learner or (
            128 if env_steps < 2**15 else 256 if env_steps < 2**18 else 512
        )

    @property
    def window(self) -> int:
        """The rows of one replayed sequence: those that are fitted, and those that their targets look at."""
        return self.unroll_length + self.n_step

    def target_updates(self, env_steps: int = 0) -> tuple[int, float]:
        """`target_network_update_freq` and `tau`. By default targets follow closely at first."""
        every = self.target_network_update_freq
        if every is None and self.tau is None:
            return 0, max(0.01, 0.1 / (1 + env_steps / 4000))
        return 200 if every is None else every, self.tau or 1.0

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
    epsilon: kinds.ChanceSchedule | None = setting(
        None,
        f"Each agent's chance of a random action, or a schedule. Default: `{EPSILON}`, and more while "
        "rewards are rare.",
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

    def chosen_defaults(self) -> Values:
        return super().chosen_defaults() | {"epsilon": copy.deepcopy(EPSILON), "td_lambda": self.trace_decay}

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

    # Changing opponents age samples sooner, make long returns noisier, and leave more to learn.
    self_play_defaults: ClassVar[Values] = {
        "gamma": None,
        "num_epochs": 2,
        "lambda_": 0.6,
        "model_config": {"fcnet_hiddens": [256, 128]},
    }

    gamma: kinds.Fraction | None = setting(  # type: ignore[assignment]
        0.99, "The discount. Under `self_play` it looks half an episode ahead, from 0.8 to 0.99."
    )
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
    vf_loss_coeff: kinds.Amount = setting(1.0, "The weight of the critic's loss.")
    teacher_share: kinds.ChanceSchedule | None = setting(
        None,
        "The share of the policy's loss that is [a teacher's](envs.md#a-teacher), or a schedule. "
        "Default: 0.5 where the env has one.",
    )
    normalize_values: bool = setting(True, "The critic predicts returns standardised by running statistics.")

    def discount(self, cuts_per_step: float = 0, episodes_per_step: float = 0) -> float:
        """`gamma`, or its default where this many episodes end for each env step.

        To a side that expects to lose, a late loss must be better than one at once, or it learns no defence.
        """
        if self.gamma is not None:
            return self.gamma
        return _half_episode_discount(episodes_per_step, SHORTEST_GAME_HORIZON)

    def entropy_bonus(self, discrete: bool = True) -> kinds.ScheduleValue:
        """`entropy_coeff`, or its default.

        Opponents that are nearly deterministic teach each other only a few lines of play (Rudolph et al.
        2025). A Gaussian's entropy has no upper bound, so it gets no more.
        """
        if self.entropy_coeff is not None:
            return self.entropy_coeff
        return 0.15 if self.self_play and discrete else 0.01

    def chosen_defaults(self) -> Values:
        return super().chosen_defaults() | {"entropy_coeff": self.entropy_bonus()}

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
    train_batch_size_per_learner: kinds.PositiveCount = setting(256, "Replayed env steps in one update.")
    training_intensity: kinds.PositiveAmount = setting(64, "Env steps replayed for each one sampled.")
    replay_capacity: kinds.PositiveCount = setting(250_000, "The most that a group's replay holds.")
    choice_entropy: kinds.Fraction = setting(
        0.4, "The entropy at which each choice is held, as a share of that of a random legal one."
    )
    value_entropy: Annotated[float, Field(ge=-3.5, le=0.5)] = setting(
        -1.0, "The entropy at which each continuous value is held, on a range from -1 to 1."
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


SETTINGS: dict[str, type[Settings]] = {
    "qmix": QMIXSettings,
    "vdn": QSettings,
    "dqn": DQNSettings,
    "ppo": PPOSettings,
    "mappo": PPOSettings,
    "masac": SACSettings,
}

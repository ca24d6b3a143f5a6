"""Each algorithm's own settings, with their defaults."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from marl.config.architecture import Architecture
from marl.config.settings import Settings
from marl.schema import values as kinds
from marl.schema.section import setting


class _OwnRewards(Settings):
    """The settings of algorithms that fit a value to each agent."""

    individual_rewards: bool = setting(False, "Each agent learns from its own reward, not from its group's.")

    @property
    def pays_agents(self) -> bool:
        return self.individual_rewards


class QSettings(Settings):
    """The settings of VDN, which all Q-learning shares."""

    train_batch_size_per_learner: kinds.PositiveCount = setting(128, "Replayed env steps in one update.")
    training_intensity: kinds.PositiveAmount = setting(16, "Env steps replayed for each one sampled.")
    epsilon: kinds.ChanceSchedule = setting(
        [[0, 1.0], [10_000, 0.05]], "Each agent's chance of a random action, or a schedule."
    )
    temperature: kinds.Schedule = setting(
        0.0, "Above 0, the other exploring actions are drawn from a softmax of the values. Or a schedule."
    )
    normalize_rewards: bool = setting(
        True, "As above, but on: Q-learning has no other guard against their scale."
    )
    replay_capacity: kinds.PositiveCount = setting(100_000, "The most that a group's replay holds.")
    replay_capacity_unit: Literal["timesteps", "episodes"] = setting(
        "timesteps", "`timesteps` of the env, or `episodes` of the mean length so far."
    )
    replay_memory_mb: kinds.PositiveAmount = setting(
        2048, "The most memory that it takes. If this is the tighter limit, a warning says so."
    )
    num_steps_sampled_before_learning_starts: kinds.Count = setting(500, "Env steps before the first update.")
    target_network_update_freq: kinds.Count = setting(200, "Sampled env steps between target updates.")
    tau: Annotated[kinds.Fraction, Field(gt=0)] = setting(1.0, "How far a target update moves the targets.")
    double_q: bool = setting(True, "The online network chooses the next action, and the target values it.")
    dueling: bool = setting(False, "Splits each value into the observation's and the action's advantage.")
    n_step: kinds.PositiveCount = setting(1, "The rewards that a target sums before it bootstraps.")
    td_lambda: kinds.Fraction = setting(
        0.0, "Above 0, targets are TD(lambda) returns to the end of the sequence, in place of `n_step`."
    )

    @model_validator(mode="after")
    def _targets_fit(self) -> Self:
        if self.n_step > 1 and self.td_lambda:
            raise ValueError("n_step and td_lambda are two kinds of target; set n_step=1 or td_lambda=0")
        if self.replay_capacity_unit == "timesteps" and self.replay_capacity < self.window:
            raise ValueError(f"replay_capacity must be at least sequence_length + n_step ({self.window})")
        return self

    @property
    def window(self) -> int:
        """The rows of one replayed sequence: those that are fitted, and those that their targets look at."""
        return min(self.sequence_length, self.train_batch_size_per_learner) + self.n_step

    def architecture(self) -> Architecture:
        return super().architecture() | {"dueling": self.dueling}

    @property
    def overlaps(self) -> bool:
        # Replay is older than one round anyway.
        return bool(self.num_env_runners if self.max_weights_lag is None else self.max_weights_lag)

    @property
    def steps_per_round(self) -> int:
        # At least 16 steps an env, since each fragment stores one extra row.
        return max(128, 16 * self.total_envs)


class DQNSettings(QSettings, _OwnRewards):
    """The settings of independent Q-learning."""


class QMIXSettings(QSettings):
    """The settings of QMIX."""

    mixer: Literal["qmix", "vdn"] | None = setting(
        "qmix", "`qmix`, `vdn`, or `null` for independent learners, each with its own reward."
    )
    mixing_embed_dim: kinds.PositiveCount = setting(32, "The width of the `qmix` mixer.")

    @property
    def pays_agents(self) -> bool:
        return self.mixer is None

    def architecture(self) -> Architecture:
        # None for QMIX's own, as in the checkpoints that lack the key.
        other = None if self.mixer == "qmix" else self.mixer or "none"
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
    num_epochs: kinds.PositiveCount = setting(6, "Passes over each batch.")
    lambda_: kinds.Fraction = setting(0.9, "GAE's lambda. Also read as `lambda`.")
    clip_param: kinds.PositiveAmount = setting(0.2, "How far the probability ratio may move.")
    entropy_coeff: kinds.Schedule = setting(0.01, "The entropy bonus, or a schedule.")
    vf_loss_coeff: kinds.Amount = setting(1.0, "The weight of the critic's loss.")
    normalize_values: bool = setting(True, "The critic predicts returns standardised by running statistics.")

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


SETTINGS: dict[str, type[Settings]] = {
    "qmix": QMIXSettings,
    "vdn": QSettings,
    "dqn": DQNSettings,
    "ppo": PPOSettings,
    "mappo": PPOSettings,
}

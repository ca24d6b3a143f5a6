"""Each algorithm's own settings, with their defaults."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from marl.rllib import values as kinds
from marl.rllib.settings import Settings, setting


class QSettings(Settings):
    train_batch_size_per_learner: kinds.PositiveCount = setting(128, "Replayed env steps in one update.")
    training_intensity: kinds.PositiveAmount = setting(16, "Env steps replayed for each one sampled.")
    epsilon: kinds.ChanceSchedule = setting(
        [[0, 1.0], [10_000, 0.05]], "Each agent's chance of a random action, or a schedule."
    )
    replay_capacity: kinds.PositiveCount = setting(100_000, "The env steps that replay holds.")
    num_steps_sampled_before_learning_starts: kinds.Count = setting(500, "Env steps before the first update.")
    target_network_update_freq: kinds.Count = setting(200, "Sampled env steps between target updates.")
    tau: Annotated[kinds.Fraction, Field(gt=0)] = setting(1.0, "How far a target update moves the targets.")
    double_q: bool = setting(True, "The online network chooses the next action, and the target values it.")
    td_lambda: kinds.Fraction = setting(
        0.0, "0 gives one-step targets; more looks further along the sequence."
    )

    @model_validator(mode="after")
    def _replay_holds_a_sequence(self) -> Self:
        if self.replay_capacity <= self.sequence_length:
            raise ValueError(f"replay_capacity must be above sequence_length ({self.sequence_length})")
        return self

    @property
    def steps_per_round(self) -> int:
        # At least 16 steps an env, since each fragment stores one extra row.
        return max(128, 16 * self.total_envs)


class QMIXSettings(QSettings):
    mixing_embed_dim: kinds.PositiveCount = setting(32, "The width of the mixer.")

    def architecture(self) -> dict[str, Any]:
        return super().architecture() | {"mixing_embed_dim": self.mixing_embed_dim}


class PPOSettings(Settings):
    train_batch_size_per_learner: kinds.PositiveCount = setting(
        1024, "Env steps sampled for one round of updates."
    )
    minibatch_size: kinds.PositiveCount = setting(256, "Env steps in one update.")
    num_epochs: kinds.PositiveCount = setting(6, "Passes over each batch.")
    lambda_: kinds.Fraction = setting(0.9, "GAE's lambda. Also read as `lambda`.")
    clip_param: kinds.PositiveAmount = setting(0.2, "How far the probability ratio may move.")
    entropy_coeff: kinds.Schedule = setting(0.01, "The entropy bonus, or a schedule.")
    vf_loss_coeff: kinds.Amount = setting(1.0, "The weight of the critic's loss.")

    @property
    def steps_per_round(self) -> int:
        return self.train_batch_size_per_learner * max(self.num_learners, 1)


SETTINGS: dict[str, type[Settings]] = {
    "qmix": QMIXSettings,
    "vdn": QSettings,
    "dqn": QSettings,
    "ppo": PPOSettings,
    "mappo": PPOSettings,
}

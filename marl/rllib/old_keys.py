"""The keys of older RLlib, and what they are called here."""

from collections.abc import Mapping
from typing import Any, Self

from marl.errors import Refused
from marl.schema.section import Section

ALIASES = {
    "num_workers": "num_env_runners",
    "num_envs_per_worker": "num_envs_per_env_runner",
    "num_gpus_per_worker": "num_gpus_per_env_runner",
    "num_cpus_per_worker": "num_cpus_per_env_runner",
    "evaluation_num_workers": "evaluation_num_env_runners",
    "lambda": "lambda_",
}
# RLlib settings whose counterpart here is not the nearest by spelling.
COUNTERPARTS = {
    "num_gpus": "num_gpus_per_learner",
    "train_batch_size": "train_batch_size_per_learner",
    "learning_rate": "lr",
    "model": "model_config",
    "use_lstm": "recurrent",
    "policies": "groups",
    "policy_mapping_fn": "groups",
    "exploration_config": "epsilon",
    "replay_buffer_config": "replay_capacity",
    "num_sgd_iter": "num_epochs",
    "local_mode": "local",
    "policies_to_train": "fixed_groups",
    "horizon": "max_episode_steps",
    "custom_model": "encoder",
    "rl_module_spec": "model_config.encoder",
    "restart_failed_env_runners": "max_restarts",
    "restart_failed_sub_environments": "max_restarts",
    "max_num_env_runner_restarts": "max_restarts",
    "sample_timeout_s": "step_timeout_s",
    "observation_filter": "normalize_observations",
}


class RLlibSection(Section):
    counterparts = COUNTERPARTS

    @classmethod
    def check(cls, values: Mapping[str, Any], prefix: str = "") -> Self:
        return super().check(canonical(values), prefix)


def canonical(values: Mapping[str, Any]) -> dict[str, Any]:
    """With RLlib's older names replaced."""
    for old, new in ALIASES.items():
        if old in values and new in values:
            raise Refused({f"{old} and {new} are one setting; give it once.": (new,)})
    return {ALIASES.get(key, key): value for key, value in values.items()}

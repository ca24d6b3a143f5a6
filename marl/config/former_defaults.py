"""What stored runs and sweeps did without being told, where today's defaults differ."""

from marl.config.algorithm_settings import SETTINGS
from marl.schema.section import Values

# By the last version of the checkpoint and sweep formats that had them.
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
    5: {"observed_state": "global", "pin_factories": False},
}


def with_former_defaults(stored: Values, algorithm: str, version: int = 1) -> Values:
    """Settings that were stored in this `version` or later, completed so that they go on as they began."""
    former = {
        key: value for last, each in FORMER_DEFAULTS.items() if last >= version for key, value in each.items()
    }
    if version <= 2:
        is_ppo = algorithm in ("ppo", "mappo")
        former |= {"normalize_rewards": False} if is_ppo else {"train_batch_size_per_learner": 128}
    fields = SETTINGS[algorithm].fields() if algorithm in SETTINGS else {}
    return stored | {key: value for key, value in former.items() if key in fields and key not in stored}

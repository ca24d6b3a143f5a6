"""Prints a digest of what seeded runs learn, to show that a change leaves behaviour as it was.

    python benchmarks/digests.py [CASE ...] > digests.txt

Run it on two commits, on one machine, and compare the files. A digest covers every bit of the weights, the
optimiser's moments, the replay, the training metrics and an evaluation.
"""

import hashlib
import logging
import sys
import tempfile
from pathlib import Path

import numpy as np
from gymnasium import spaces

import marl
import marl.algorithms

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
from fakes import Reshaped

HYBRID = spaces.Tuple([spaces.Box(10, 20, (1,)), spaces.Discrete(2)])
marl.register_env("hybrid", lambda _: Reshaped(acted=HYBRID, read=lambda a: 2 * (a[0][0] > 15) + a[1]))
marl.register_env("branches", lambda _: Reshaped(acted=spaces.MultiDiscrete([3, 2]), read=sum))
ANSWER = {"answer": {"size": 4}}
TARGETS = {"env_config": {"targets": ANSWER}, "model_config": {"attention_dim": 16}}
SIDES = {"groups": {"a": ["agent_0"], "b": ["agent_1"]}}
KEYPOINTS = {"tier": "keypoints", "calibration_views": 200}
CASES = {
    **{name: (name, "cue-matching", {}) for name in ("qmix", "vdn", "dqn", "ppo", "mappo")},
    "qmix-recurrent": ("qmix", "fakes:Recall", {"recurrent": True, "td_lambda": 0.5, "temperature": 0.5}),
    "mappo-recurrent": ("mappo", "fakes:Recall", {"recurrent": True, "normalize_rewards": True}),
    "dqn-apart": ("dqn", "fakes:Masked", {"share_weights": False, "dueling": True, "n_step": 3, "tau": 0.5}),
    "ppo-masked": ("ppo", "fakes:Masked", {"individual_rewards": True, "max_episode_steps": 7}),
    "qmix-images": ("qmix", "fakes:Pictured", {"training_intensity": 4, "frame_stack": 2}),
    "ppo-own-encoder": ("ppo", "fakes:Pictured", {"model_config": {"encoder": "fakes:Glance"}}),
    "ppo-continuous": ("ppo", "fakes:Pointing", {"max_weights_lag": 1}),
    "mappo-hybrid": ("mappo", "hybrid", {}),
    "qmix-branches": ("qmix", "branches", {"replay_capacity": 20, "replay_capacity_unit": "episodes"}),
    "ppo-branches": ("ppo", "branches", {}),
    "vdn-auxiliary": ("vdn", "fakes:Spotting", TARGETS),
    "mappo-auxiliary": ("mappo", "fakes:Spotting", TARGETS),
    "dqn-fixed": ("dqn", "fakes:Duel", SIDES | {"fixed_groups": {"b": {"script": "fakes:next_cue"}}}),
    "vdn-two-runners": ("vdn", "fakes:Endless", {"num_env_runners": 2, "local": True}),
    "qmix-spread": ("qmix", "mpe2.simple_spread_v4:parallel_env", {"training_intensity": 4}),
    "mappo-batched": ("mappo", "vmas", {"env_config": {"scenario": "simple_spread", "max_steps": 20}}),
    "mappo-active-pose": (
        "mappo",
        "active-pose",
        {"env_config": KEYPOINTS},
    ),
}
KEPT = ("episode_return_mean", "episode_len_mean", "module_episode_returns_mean", "metrics")


def feed(digest, value):
    if isinstance(value, dict):
        for key in sorted(value):
            digest.update(key.encode())
            feed(digest, value[key])
    else:
        digest.update(value.tobytes() if isinstance(value, np.ndarray) else repr(value).encode())


def digest_of(algorithm, env, settings):
    config = getattr(marl.algorithms, f"{algorithm.upper()}Config")()
    config.update_from_dict({"env": env, "seed": 5, "num_envs_per_env_runner": 3, **settings})
    digest = hashlib.sha256()
    with tempfile.TemporaryDirectory() as config._log_dir:
        trained = config.build_algo()
        try:
            for _ in range(2):
                result = trained.train()
                feed(digest, {key: result["env_runners"][key] for key in KEPT} | result["learners"])
            feed(digest, trained.get_state()["learner_group"])
            feed(digest, trained.evaluate()["env_runners"])
        finally:
            trained.stop()
    return digest.hexdigest()[:16]


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    for name in sys.argv[1:] or CASES:
        print(name, digest_of(*CASES[name]), flush=True)

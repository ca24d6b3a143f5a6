"""Against BenchMARL, on VMAS's spread. Batch sizes and updates per sample are BenchMARL's defaults."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version

from races.peers import peer
from races.track import Contender, Race, Turn, at_its_best, training

# A third of its 6,000 steps a round, to keep turns short. Its 1,000 Q updates a round shrink with them.
SHARED = {"envs": 10, "steps": 2000, "epochs": 45, "minibatch": 400, "updates": 333, "replayed": 128}


def theirs(algorithm: str) -> Contender:
    @contextmanager
    def contender() -> Iterator[Turn]:
        torch = f"torch=={version('torch').partition('+')[0]}"
        installs = [[torch], [torch, "benchmarl==1.5.2", f"vmas=={version('vmas')}"]]
        with peer("benchmarl", installs, SHARED, algorithm) as turn:
            yield at_its_best(lambda threads: lambda: turn(threads))

    return contender


COMMON = {
    "env": "vmas",
    "env_config": {"scenario": "simple_spread", "n_agents": 3, "max_steps": 100},
    "num_envs_per_env_runner": SHARED["envs"],
    "rollout_fragment_length": SHARED["steps"] // SHARED["envs"],
}
MAPPO = {"num_epochs": SHARED["epochs"], "minibatch_size": SHARED["minibatch"]}
QMIX = {
    "train_batch_size_per_learner": SHARED["replayed"],
    "training_intensity": SHARED["updates"] * SHARED["replayed"] / SHARED["steps"],
    "target_network_update_freq": 0,  # after every update, as BenchMARL does
    "tau": 0.005,
}
RACES = [
    Race(f"vmas-{name}{suffix}", training(name, **COMMON, **own, **placed), theirs(name), 3)
    for name, own in (("qmix", QMIX), ("mappo", MAPPO))
    for suffix, placed in (("", {}), ("-overlap", {"num_env_runners": 1, "max_weights_lag": 1}))
]

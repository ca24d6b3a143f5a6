"""Trains, resumes and evaluates on the pretend GPU, and prints each case's waits for it as JSON.

It is a script, since the GPU cannot be taken out of a process again.
"""

import json
import os
import sys
from collections import Counter

import numpy as np
import pretend_gpu

pretend_gpu.install()

from fakes import Reshaped  # noqa: E402
from gymnasium import spaces  # noqa: E402
from harness import built, config_for, greedy_return  # noqa: E402

from marl.algorithms.module import GroupModule  # noqa: E402
from marl.algorithms.off_policy import OffPolicyLearner  # noqa: E402
from marl.algorithms.on_policy import OnPolicyLearner  # noqa: E402
from marl.sampling.acting import TeamActor  # noqa: E402


class Steering(Reshaped):
    def __init__(self):
        image = spaces.Box(0, 255, (6, 6, 1), "u1")
        super().__init__(
            spaces.Dict(cue=spaces.Box(0, 1, (5,)), image=image),
            lambda cue, _: {"cue": np.eye(5)[cue], "image": image.low},
            spaces.Box(-1, 1, (4,)),
            lambda action: int(action.argmax()),
        )


APART = {"groups": {"first": ["agent_0"], "rest": ["agent_1", "agent_2"]}}
CASES = {
    "qmix": {"recurrent": True},
    "vdn": {"share_weights": False, "target_network_update_freq": 50},
    "dqn": APART,
    "ppo": {"env": Steering},
    "mappo": {"recurrent": True, **APART},
    "masac": {"env": Steering},
}
# Few updates, since each operation on the pretend GPU goes through Python.
REPLAYING = {
    "num_steps_sampled_before_learning_starts": 1,
    "training_intensity": 2,
    "rollout_fragment_length": 12,
}
FRESH = {"train_batch_size_per_learner": 96, "minibatch_size": 48, "num_epochs": 1}
USUAL = {"num_envs_per_env_runner": 8, "num_gpus_per_learner": 0.5, "num_gpus_per_env_runner": 0.5}
USUAL |= {"devices": {"policy": "auto"}, "min_sample_timesteps_per_iteration": 1, "evaluation_duration": 1}


def waits():
    return sum(count for (kind, _), count in pretend_gpu.counts.items() if kind.startswith("wait"))


def transfers():
    return pretend_gpu.counts.total()


def watch(process):
    """Has this process note the most waits or transfers in one call of each of these."""
    most = pretend_gpu.most = Counter()

    def counted(owner, method, name, count):
        original = getattr(owner, method)

        def wrapper(*arguments, **keywords):
            before, result = count(), original(*arguments, **keywords)
            most[name] = max(most[name], count() - before)
            return result

        setattr(owner, method, wrapper)

    def batches(owner):
        original = owner._batches

        def wrapper(*arguments):  # so that all between two updates counts too
            before = waits()
            yield from original(*arguments)
            most["update"] = max(most["update"], waits() - before)

        owner._batches = wrapper

    for owner in (OffPolicyLearner, OnPolicyLearner):
        batches(owner)
    counted(TeamActor, "act", "acting", waits)
    counted(GroupModule, "get_state", "sending weights", transfers)
    if process:
        counted(GroupModule, "set_state", "taking weights", transfers)
        process.make_env()  # its sampler holds the former `act`


def main(remote):
    watch(None)
    for name, settings in CASES.items():
        more = (FRESH if "ppo" in name else REPLAYING) | {"num_env_runners": int(remote)}
        pretend_gpu.most.clear()
        with built(config_for(name, **USUAL | settings | more)) as trained:
            runners = trained.env_runner_group
            if remote:
                runners.foreach_env_runner(watch)
            trained.train(), trained.train()
            found = dict(pretend_gpu.most)
            trained.restore_from_path(trained.save_to_path(os.path.abspath(name)))
            found["has_learned"] = "total_loss" in next(iter(trained.train()["learners"].values()))
            if remote:
                found |= runners.foreach_env_runner(lambda _: dict(sys.modules["pretend_gpu"].most))[0]
            found["return"] = greedy_return(trained)
            devices = [each["devices"] for each in trained.placement()["processes"]]
            found["devices"] = {use: device for each in devices for use, device in each.items()}
        print(json.dumps({name: found}))


if __name__ == "__main__":
    main(remote="remote" in sys.argv)

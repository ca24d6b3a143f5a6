"""Runs in BenchMARL's venv. Each line of input, a thread count, is answered after one round of training."""

import json
import os
import sys
import time
from typing import Any

import torch
from benchmarl.algorithms import MappoConfig, QmixConfig
from benchmarl.environments import VmasTask
from benchmarl.experiment import Experiment, ExperimentConfig
from benchmarl.experiment.callback import Callback
from benchmarl.models.mlp import MlpConfig

algorithm, shared = sys.argv[1], json.loads(sys.argv[2])


class Turns(Callback):
    start = 0.0

    def on_train_end(self, *_: Any) -> None:
        if self.start:
            print("rate", shared["steps"] / (time.perf_counter() - self.start), flush=True)
        if not (line := sys.stdin.readline()):
            os._exit(0)
        torch.set_num_threads(int(line))
        self.start = time.perf_counter()


config = ExperimentConfig.get_from_yaml()
config.evaluation = config.render = config.create_json = config.prefer_continuous_actions = False
config.loggers, config.save_folder = [], "."
config.on_policy_n_envs_per_worker = config.off_policy_n_envs_per_worker = shared["envs"]
config.on_policy_collected_frames_per_batch = config.off_policy_collected_frames_per_batch = shared["steps"]
config.on_policy_n_minibatch_iters, config.on_policy_minibatch_size = shared["epochs"], shared["minibatch"]
config.off_policy_n_optimizer_steps = shared["updates"]
config.off_policy_train_batch_size, config.off_policy_memory_size = shared["replayed"], 100_000
network = MlpConfig(num_cells=[64, 64], layer_class=torch.nn.Linear, activation_class=torch.nn.ReLU)
Experiment(
    task=VmasTask.SIMPLE_SPREAD.get_from_yaml(),
    algorithm_config={"mappo": MappoConfig, "qmix": QmixConfig}[algorithm].get_from_yaml(),
    model_config=network,
    critic_model_config=network,
    seed=0,
    config=config,
    callbacks=[Turns()],
).run()

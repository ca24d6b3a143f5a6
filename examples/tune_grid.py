"""QMIX under Ray Tune: a grid over the learning rate, with half a GPU for each of two runners.

python examples/tune_grid.py                      # with a GPU
python examples/tune_grid.py --simulated-gpus 1   # the same placement without one
"""

import argparse
import os

from ray import tune

import marl
from marl.algorithms import QMIX, QMIXConfig
from marl.envs.games import CueMatching

parser = argparse.ArgumentParser()
parser.add_argument("--simulated-gpus", type=int, default=0)
parser.add_argument("--out", default="runs")
options = parser.parse_args()

marl.register_env("cues", lambda config: CueMatching(**config))
config = (
    QMIXConfig()
    .environment("cues", env_config={"agents": 2})
    .env_runners(num_env_runners=2, num_envs_per_env_runner=4, num_gpus_per_env_runner=0.5)
    .resources(simulated_gpus=options.simulated_gpus)
    .training(lr=tune.grid_search([3e-4, 1e-3]), epsilon=[[0, 1.0], [3000, 0.05]])
    .debugging(seed=0)
)
run = tune.RunConfig(stop={"num_env_steps_sampled_lifetime": 5000}, storage_path=os.path.abspath(options.out))
results = tune.Tuner(QMIX, param_space=config, run_config=run).fit()

for result in results:
    print(
        f"lr {result.config['lr']}: return {result.metrics['env_runners']['episode_return_mean']:.2f} of 10"
    )

policy = marl.load_policy(results.get_best_result("env_runners/episode_return_mean", "max").path)
observations, _ = CueMatching(agents=2).reset(seed=0)
print("The best policy answers", policy.act(observations))

"""Runners, evaluation and the training loop, driven as plain Python. The policy is a table of answers."""

import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch

from marl.config.algorithm_settings import PPOSettings
from marl.devices.assignment import DeviceAssignment
from marl.devices.inventory import take_stock
from marl.devices.plan import make_plan
from marl.envs.games import CueMatching
from marl.envs.vector.worker import WorkerOptions
from marl.runs.event_log import EventLog
from marl.sampling import evaluation
from marl.sampling.acting import Decision, Policy, TeamActor
from marl.sampling.runner import Runner
from marl.sampling.runner_pool import LocalRunnerPool
from marl.sampling.spec import RunnerSpec
from marl.training.loop import STEPS, VERSION, Loop

GROUP = "default_policy"


@pytest.fixture(autouse=True)
def _ray_blocked(monkeypatch):
    for name in ["ray", *(name for name in sys.modules if name.startswith("ray."))]:
        monkeypatch.setitem(sys.modules, name, None)


class Table(Policy):
    answers = np.zeros(4, int)

    def act(self, obs, memory, generator):
        actions = torch.tensor(self.answers)[obs["obs"][..., :4].argmax(-1)]
        if generator:
            actions = (4 * generator.uniform(actions)).long()
        return Decision(actions[..., None], memory)


class TableRunner(Runner):
    table = None

    def _worker_options(self):
        return WorkerOptions(lambda here: CueMatching())

    def _build_actor(self, team, seed):
        self.table = self.table or Table(team.groups[0], {})
        return TeamActor(team, {GROUP: self.table}, {}, seed)

    def _load_weights(self, weights):
        self.table.answers = weights[GROUP]["answers"]


@contextmanager
def two_runners(learn, **values):
    sizes = {"num_env_runners": 2, "num_envs_per_env_runner": 2, "train_batch_size_per_learner": 200}
    settings = PPOSettings.check({"seed": 0, "local": True, **sizes, **values})
    assignment, log = DeviceAssignment("trainer", 0, 0, [], False), EventLog(Path())
    spec = RunnerSpec(settings, make_plan(settings.request(), take_stock("")), Path(), assignment=assignment)
    pool = LocalRunnerPool(2, lambda index: TableRunner(spec, index, assignment, lambda: False), log)
    try:
        pool.build_envs()
        yield pool, Loop(settings, pool, learn, log)
    finally:
        pool.stop()
        assignment.release()


def test_what_is_learned_from_rollouts_reaches_the_runners_and_is_scored():
    paid = np.zeros((4, 4))  # by cue and answer

    def learn(rollout, progress):
        rows = rollout.streams[GROUP]
        acted = rows["acted"][:, 0]
        cues, answers = rows["obs"][acted, :, :4].argmax(-1), rows["action"][acted, :, 0]
        np.add.at(paid, (cues, answers), rows["reward"][acted] - 0.25)
        return {}

    with two_runners(learn) as (pool, loop):
        for _ in range(3):
            loop.run_round()
        pool.share({"weights": {"rl_module": {GROUP: {"answers": paid.argmax(1)}}}})
        scores = evaluation.compare(pool, seeds := evaluation.unseen_seeds(0, 7), "all")
    assert (loop.summary()[STEPS], loop.summary()["num_episodes_lifetime"]) == (600, 60)
    assert [episode["seed"] for episode in scores["by_episode"]] == seeds
    assert scores["episode_return"] == 10 and 1.5 < scores["baselines"]["random"]["episode_return"] < 3.5


@pytest.mark.parametrize(("lag", "sampled"), [(0, [200, 400, 600]), (1, [200, 400, 600, 800])])
def test_with_overlap_each_round_learns_from_the_one_before(lag, sampled):
    seen = []

    def learn(rollout, progress):
        seen.append((rollout.steps, progress[STEPS], progress["weights_lag"]))
        return {}

    with two_runners(learn, max_weights_lag=lag) as (pool, loop):
        for _ in range(3):
            loop.run_round()
            pool.share({"weights": {"version": loop.counts[VERSION]}})
    assert seen == [(200, 200, 0), (200, 400, lag), (200, 600, lag)]
    assert loop.counts[STEPS] == sampled[-1] and ("unlearned" in loop.get_state()) == bool(lag)

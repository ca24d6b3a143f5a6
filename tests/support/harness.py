"""Ways to drive marl from a test."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
from typer.testing import CliRunner

import marl.algorithms
from marl.cli import app
from marl.devices.context import Context, entered
from marl.envs.specs.actions import Actions
from marl.envs.specs.groups import Agent, form_team
from marl.envs.specs.options import EnvOptions
from marl.envs.specs.spaces import NOTHING
from marl.envs.vector.launch import open_envs
from marl.envs.vector.worker import WorkerOptions

ROOT = Path(__file__).parents[2]
MARL = [sys.executable, "-m", "marl"]


def environment(**changes):
    folders = [Path(__file__).parent, Path(__file__).with_name("startup"), ROOT]
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))} | changes


def run(*command, status=0, input="", **variables):
    words = list(map(str, command))
    done = subprocess.run(
        words, input=input, capture_output=True, text=True, env=environment(**variables), timeout=380
    )
    assert done.returncode == status, done.stdout[-3000:] + done.stderr[-5000:]
    return done


def command(*arguments, **options):
    return run(*MARL, *arguments, **options)


def marl_here(*words, status=0):
    """A command's `stdout`, `stderr` and `output`, from this process, which has its imports already."""
    with mock.patch("signal.signal"):
        result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def marl_says(*words, status=0):
    return marl_here(*words, status=status).output


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def config_for(algorithm, env="cue-matching", **settings):
    config = getattr(marl.algorithms, f"{algorithm.upper()}Config")()
    return config.update_from_dict({"env": env, "seed": 0, **settings})


@contextmanager
def built(config):
    algorithm = config.build_algo()
    try:
        yield algorithm
    finally:
        algorithm.stop()


@contextmanager
def trainer_for(algorithm, env="cue-matching", **settings):
    """A plain Trainer, which logs to the working folder. Its processes start faster: they import no RLlib."""
    from marl.algorithms.parts import BUILT_IN
    from marl.training.deployment import Recipe
    from marl.training.trainer import Trainer

    parts = BUILT_IN[algorithm]
    checked = parts.settings.check({"env": env, "seed": 0, **settings})
    trainer = Trainer(Recipe(algorithm, parts), checked, Path.cwd())
    try:
        yield trainer
    finally:
        trainer.stop()


def greedy_return(algorithm):
    return algorithm.evaluate()["env_runners"]["episode_return_mean"]


def learn(algorithm, goal, steps=5000):
    """Trains for `steps` env steps, and fails unless greedy play then reaches `goal`."""
    while algorithm.train()["num_env_steps_sampled_lifetime"] < steps:
        pass
    assert (score := greedy_return(algorithm)) >= goal, f"ended at {score}, not {goal}"


def batch_of(make, count=1, threaded=False, together=True, retries=0, **options):
    return open_envs(
        WorkerOptions(lambda here: make(), threaded),
        [Context(env_index=i, num_envs=count) for i in range(count)],
        EnvOptions(**options),
        together,
        retries,
    )


def play(batch, steps, action=1):
    obs_batch = batch.reset(np.arange(batch.num_envs), [0] * batch.num_envs)
    actions = np.full((*obs_batch.present.shape, batch.team.everyone.action_width), action)
    return obs_batch, [batch.step(actions) for _ in range(steps)]


def played_by(policy, env, episodes=5):
    total = 0
    for seed in range(episodes):
        policy.reset()
        observations, infos = env.reset(seed=seed)
        while env.agents:
            observations, rewards, _, _, infos = env.step(policy.act(observations, infos))
            total += rewards["agent_0"]
    return total / episodes


def survivors(pids, patience_s=10):
    def alive(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + patience_s
    while (left := list(filter(alive, pids))) and time.monotonic() < deadline:
        time.sleep(0.1)
    return left


def processes_marked(mark):
    """Those that inherited the variable MARK."""
    return [p.pid for p in psutil.process_iter(["environ"]) if (p.info["environ"] or {}).get("MARK") == mark]


def group_of(action_space, agents=3, obs_size=4, state_size=5, image=(), targets=None):
    seen = {"entries": [[0, {"shape": [obs_size]}], *[[1, {"image": list(image)}]] * bool(image)]}
    if obs_size == 10:  # with a set of three
        seen = {"entries": [[0, {"shape": [4]}], [1, {"shape": [3, 2]}]]}
    members = [Agent(str(i), seen, Actions.of(action_space)) for i in range(agents)]
    return form_team(members, None, {"shape": [state_size]} if state_size else NOTHING, targets).groups[0]


def random_stream(group, rows=40, memory_size=0, seed=0, individual=False):
    random, shape = np.random.default_rng(seed), (rows, len(group.agents))

    def normal(*size):
        return random.normal(size=size).astype(np.float32)

    paid = shape if individual else (rows, 1)
    acted = (random.random(paid) < 0.8) & (np.arange(rows) < rows - 1)[:, None]
    width = (*shape, group.action_width)
    return {
        "obs": normal(*shape, group.obs_size),
        "pixels": random.integers(256, size=(*shape, group.image_bytes), dtype=np.uint8),
        "state": normal(rows, *group.state.get("shape", [0])),
        "state_pixels": np.zeros((rows, 0), np.uint8),
        "present": random.random(shape) < 0.8,
        "action_mask": group.real_actions[None].repeat(rows, 0),
        "action": random.integers(2, size=width).astype(np.int64 if group.is_discrete else np.float32)
        if group.choices
        else normal(*width),
        "log_prob": -np.abs(normal(*shape)),
        "memory": normal(*shape, memory_size),
        "reward": normal(*paid),
        "terminated": acted & (random.random(paid) < 0.2),
        "acted": acted,
        "fresh": random.random(rows) < 0.2,
        **(
            {"targets": normal(*shape, sum(each["size"] for each in group.targets.values()))}
            if group.targets
            else {}
        ),
    }


def active_pose(envs, evaluation=False, **config):
    from marl.envs.active_pose import ActivePose

    with entered(Context(num_envs=envs, evaluation=evaluation)):
        return ActivePose(**config)


def flown(env, player, steps):
    """Steps of a BatchedEnv under one of its baselines, or under a constant action."""
    seen, taken = env.reset(np.arange(env.num_envs), range(1, env.num_envs + 1)), []
    shape = (env.num_envs, len(env.possible_agents), *env.action_space.shape)
    act = env.baselines()[player] if isinstance(player, str) else lambda _: np.full(shape, player)
    for _ in range(steps):
        taken.append(env.step(act(seen)))
        seen = taken[-1].observation
    return taken


def mean_error(steps, metric="mpjpe_mm"):
    return np.mean([step.metrics[metric] for step in steps])


def troubled(*faults, algorithm="ppo", env_config=None, rllib=True, **settings):
    settings = {"env": "troubles:Troubled", "num_envs_per_env_runner": 3, "step_timeout_s": 1, **settings}
    settings |= {"env_config": {"faults": faults, **(env_config or {})}}
    if not rllib:
        return trainer_for(algorithm, **settings)
    config = config_for(algorithm, **settings)
    config._log_dir = os.getcwd()
    return built(config)


def events(kind=None):
    found = lines("events.jsonl") if Path("events.jsonl").exists() else []
    return [event for event in found if kind in (None, event["kind"])]


def until(condition, patience_s=120):
    deadline = time.monotonic() + patience_s
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.1)
    return found

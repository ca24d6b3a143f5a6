"""Trains `doom-team`, and scores it beside random play and blind scripts.

    python benchmarks/doom_team.py [PART ...] [--seeds 1 2 3] [--out runs/doom-team]

The parts are:
  scripts    random play, and scripts that ignore the screen
  qmix       the preset `doom-team`
  mappo      the preset `doom-team-mappo`, which records its steps. They take 0.7 GB
  recording  QMIX from that recording, in a fifth of the env steps
  sampling   the speed of sampling through `perception`, beside that with the env's own features

The same command goes on where it stopped.
"""

import itertools
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
from kept_runs import KeptRun, trained
from parts import run_parts
from scipy.stats import sem

from marl.envs.doom_team import DoomTeam

EPISODES = 50
SCORED = [f"final_evaluation_episodes={EPISODES}", "stop.seconds=null"]
LEFT, RIGHT, SHOOT = range(3)
PERIODS = (4, 6, 7, 8, 9, 10, 12)
SAMPLED_STEPS = 4000


def summary(returns: list[float]) -> str:
    return f"{np.mean(returns):.2f} ± {sem(returns):.2f}"


def result(run: KeptRun) -> str:
    returns, last = [each["episode_return"] for each in run.scores["by_episode"]], run.metrics[-1]
    return f"{summary(returns)} after {last['env_steps']:,} env steps and {run.minutes:.1f} minutes"


def turning_apart(period: int) -> Iterator[tuple[int, int]]:
    """The players turn in opposite directions, and shoot once in `period` steps."""
    return itertools.cycle([(LEFT, RIGHT)] * (period - 1) + [(SHOOT, SHOOT)])


def scripted_return(env: DoomTeam, script: Iterator[tuple[int, int]]) -> float:
    env.reset()
    total = 0.0
    while env.agents:
        actions = dict(zip(env.possible_agents, next(script), strict=True))
        total += np.mean(list(env.step({agent: actions[agent] for agent in env.agents})[1].values()))
    return total


def scripts(out: Path, seed: int) -> str:
    random = np.random.default_rng(seed)
    at_random = (tuple(random.integers(3, size=2)) for _ in itertools.count())
    players = {"random play": lambda: at_random}
    players |= {f"a shot in {period} steps": partial(turning_apart, period) for period in PERIODS}
    with closing(DoomTeam(frames=True)) as env:
        returns = {
            name: [scripted_return(env, new()) for _ in range(EPISODES)] for name, new in players.items()
        }
    return "; ".join(f"{name} {summary(each)}" for name, each in returns.items())


def qmix(out: Path, seed: int) -> str:
    return result(trained("doom-team", SCORED, seed, out / "qmix"))


def recorded_mappo(out: Path, seed: int) -> KeptRun:
    return trained("doom-team-mappo", [*SCORED, f"output={out}/steps-{seed}"], seed, out / "mappo")


def mappo(out: Path, seed: int) -> str:
    return result(recorded_mappo(out, seed))


def recording(out: Path, seed: int) -> str:
    given = [f"input={recorded_mappo(out, seed).path}", "stop.env_steps=12000"]
    return result(trained("doom-team", [*SCORED, *given], seed, out / "qmix-from-recording"))


def sampling(out: Path, seed: int) -> str:
    # No update is made, so both sides play at random, and only sampling is timed.
    brief = [f"stop.env_steps={SAMPLED_STEPS}", "num_steps_sampled_before_learning_starts=50000"]
    brief += ["epsilon=1.0", "final_evaluation_episodes=1"]
    sides = {"perception": [], "features": ["env_config.frames=false", "perception=none"]}
    ours, own = (
        trained("doom-team", brief + sides[name], seed, out / name).steps_per_second for name in sides
    )
    return f"{ours:.0f} steps/s through `perception` and {own:.0f} with features, a ratio of {ours / own:.2f}"


if __name__ == "__main__":
    parts = scripts, qmix, mappo, recording, sampling
    run_parts(__doc__, {part.__name__: part for part in parts}, "runs/doom-team")

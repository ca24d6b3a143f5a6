"""Trains `doom-team`, and scores it beside random play and blind scripts.

    python benchmarks/doom_team.py OUT

A run that OUT already holds is not trained again.
"""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np

from marl.envs.doom_team import DoomTeam

# The presets were chosen on seed 100.
RUNS = [("doom-team", 1), ("doom-team", 2), ("doom-team", 3), ("doom-team-mappo", 1)]
EPISODES = 50
LEFT, RIGHT, SHOOT = range(3)
# What each player does in turn, whatever it sees.
SCRIPTS = {
    f"turn apart, shooting once in {period}": (
        [LEFT] * (period - 1) + [SHOOT],
        [RIGHT] * (period - 1) + [SHOOT],
    )
    for period in (4, 6, 7, 8, 9, 10, 12)
}


def marl(*words):
    command = [sys.executable, "-m", "marl", *map(str, words)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def mean_and_error(returns):
    return np.mean(returns), np.std(returns, ddof=1) / len(returns) ** 0.5


def score(run, preset, seed):
    if not run.exists():
        marl("train", preset, f"seed={seed}", "--out", run)
    last = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    scores = json.loads(marl("eval", run, "--episodes", EPISODES, "--json"))
    (policy, error), (chance, chance_error) = (
        mean_and_error([episode["episode_return"] for episode in each["by_episode"]])
        for each in (scores, scores["baselines"]["random"])
    )
    print(
        f"{preset}, seed {seed}: {policy:.2f} +/- {error:.2f}; random {chance:.2f} +/- {chance_error:.2f}; "
        f"{(policy - chance) / np.hypot(error, chance_error):.1f} standard errors apart; "
        f"{last['env_steps']:,} steps in {last['seconds'] / 60:.1f} min; events {last['events']}",
        flush=True,
    )


def scripted_return(env, cycles):
    env.reset()
    total, step, by_agent = 0.0, 0, dict(zip(env.possible_agents, cycles, strict=True))
    while env.agents:
        rewards = env.step({agent: by_agent[agent][step % len(by_agent[agent])] for agent in env.agents})[1]
        total, step = total + np.mean(list(rewards.values())), step + 1
    return total


def main(out):
    for preset, seed in RUNS:
        score(out / f"{preset}-{seed}", preset, seed)
    env = DoomTeam(frames=True)
    try:
        for name, cycles in SCRIPTS.items():
            mean, error = mean_and_error([scripted_return(env, cycles) for _ in range(EPISODES)])
            print(f"{name}: {mean:.2f} +/- {error:.2f}", flush=True)
    finally:
        env.close()


if __name__ == "__main__":
    main(Path(sys.argv[1]))

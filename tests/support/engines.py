"""Stand-ins for the builds of game engines, and a way to play them."""

import shlex
import sys
from pathlib import Path

import numpy as np
from harness import lines

from marl.envs.specs.encoding import ObsBatch


def build(engine, python=None):
    """The path of a program that plays the engine's part."""
    script, program = Path(__file__).with_name(f"{engine}_standin.py"), Path(f"{engine}.x86_64").absolute()
    words = [python, str(script)] if python else [sys.executable, "-IS", str(script)]
    program.write_text(f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n')
    program.chmod(0o755)
    return str(program)


def launches():
    return lines("launches.jsonl")


def episodes(envs, count, answer=lambda seen: seen[..., 0], limit=None):
    """The first `count` episodes of each env: `[start, step, step, ...]`, each a Transition of one row.

    `answer` gives each agent's first choice. Episodes are given up after `limit` steps.
    """
    seen, open_ones = ObsBatch.empty(envs.team, envs.num_envs), {}
    whole = [[] for _ in range(envs.num_envs)]
    envs.drop_episodes()
    for _ in range(1000):
        if len(idle := envs.resettable(())):
            envs.send_resets(idle, idle.tolist())
        else:
            actions = np.zeros((*seen.present.shape, envs.team.everyone.action_width))
            actions[..., 0] = answer(seen.obs)
            envs.send(ready := envs.ready(), actions[ready])
        starts, steps = envs.recv("all")
        for each in filter(None, (starts, steps)):
            seen.put(each.envs, each.obs_batch)
            for env in each.envs.tolist():
                row = each.rows(each.envs == env)
                open_ones[env] = [row] if each is starts else [*open_ones[env], row]
                if row.terminated[0] or row.truncated[0] or len(open_ones[env]) - 1 == limit:
                    whole[env].append(open_ones[env])
                    envs.idle.add(env)
        if min(map(len, whole)) >= count:
            return [each[:count] for each in whole]
    raise AssertionError("the episodes never ended")


def returns(episode):
    """Each agent's."""
    return sum(step.reward[0] for step in episode).tolist()

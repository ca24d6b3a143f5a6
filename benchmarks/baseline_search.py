"""Searches the parameters of active-pose's baselines, on training seeds, and prints them as `env_config`.

    python benchmarks/baseline_search.py EXPERIMENT [KEY=VALUE ...] [--effort 1] [--keep]

The cross-entropy method runs on the keypoint tier. Radius, height and stagger are then refined on pixels.
"""

import argparse
import itertools
import json
from contextlib import closing
from functools import cache, partial
from typing import Any

import numpy as np

from marl.config.experiment import load_experiment
from marl.devices.context import Context, entered
from marl.envs.active_pose import ActivePose, baselines, flight
from marl.envs.active_pose.options import Formation, Greedy, Options
from marl.perception.threads import threads_held_to

GENERATIONS, POPULATION, ELITE = 6, 16, 5
SETTLING = 20  # steps in which the cameras reach their places; over a whole episode they count for little
# The least, the most, and the first spread.
RANGES = {
    "radius": (60, 500, 50), "height": (90, 1000, 30), "stagger": (0, 150, 25), "lead": (0, 8, 1.5),
    "spread": (0.2, 1, 0.2), "spacing": (0.01, 5, 0.4), "front": (-2, 2, 0.15),
    "dodge": (0, 10, 0.6), "width": (10, 150, 20), "foresight": (0, 8, 1.5),
}  # fmt: skip


def built(config: dict[str, Any], envs: int, **changes: Any) -> closing[ActivePose]:
    with entered(Context(num_envs=envs)):
        return closing(ActivePose(**config | {"ctcr": False, "world_dynamics": False} | changes))


def error(env: ActivePose, options: Options, rule: Formation | None, steps: int, seed: int = 0) -> float:
    seeds, controls, errors = range(1000 * seed, 1000 * seed + env.num_envs), flight.Controls(options), []
    seen = env.reset(np.arange(env.num_envs), seeds)
    for _ in range(SETTLING + steps):
        step = env.step(baselines.play(rule, options, controls, seen))
        seen = step.observation
        errors.append(step.metrics["mpjpe_mm"])
    return float(np.mean(errors[SETTLING:]))


def cross_entropy(env: ActivePose, options: Options, start: Formation, steps: int) -> Formation:
    kind, names, random = type(start), list(start.to_json()), np.random.default_rng(0)
    low, high, spread = np.array([RANGES[name] for name in names], float).T
    high[names.index("height")] = options.highest
    mean = np.array(list(start.to_json().values()))

    def rule(values: np.ndarray) -> Formation:
        return kind(**dict(zip(names, values.round(2).tolist(), strict=True)))

    for generation in range(GENERATIONS):  # each on new episodes, so that none is overfitted
        tried = random.normal(mean, spread, (POPULATION, len(names))).clip(low, high)
        elite = tried[
            np.argsort([error(env, options, rule(each), steps, generation) for each in tried])[:ELITE]
        ]
        mean, spread = elite.mean(0), (elite.std(0) + spread) / 2
    return rule(mean)


def refined(env: ActivePose, options: Options, rule: Formation, steps: int) -> Formation:
    """Goes along each parameter for as long as that helps."""
    score = cache(lambda rule: error(env, options, rule, steps))
    for name, step in (("height", -25), ("height", 25), ("radius", -25), ("radius", 25), ("stagger", 40)):
        low, high = RANGES[name][0], options.highest if name == "height" else RANGES[name][1]
        while True:
            nearby = rule.model_copy(update={name: round(min(max(getattr(rule, name) + step, low), high), 2)})
            if score(nearby) >= score(rule):
                break
            rule = nearby
    print(
        f"{type(rule).__name__}: {score(rule):.1f} mm on pixels, after {score.cache_info().misses} tries",
        flush=True,
    )
    return rule


def best_ring(config: dict[str, Any], options: Options, effort: int) -> dict[str, float]:
    """The best few of a grid on keypoints are played on pixels."""

    def tried(tier: str, envs: int, steps: int, ring: dict[str, float]) -> float:
        with built(config, envs, tier=tier, **ring) as env:
            return error(env, options, None, steps)

    heights = {options.highest, max(options.highest - 40, options.lowest)}
    grid = itertools.product(np.linspace(0.3, 0.75, 7) * options.reach // 25 * 25, heights)
    rings = [{"ring_radius": float(radius), "ring_height": height} for radius, height in grid]
    finalists = sorted(rings, key=partial(tried, "keypoints", 64, 100))[:4]
    return min(finalists, key=partial(tried, "pixels", 8, 250 * effort))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("experiment", nargs="+", help="and any overrides")
    parser.add_argument("--effort", type=int, default=1, help="multiplies the episodes of each trial")
    parser.add_argument("--ring", action="store_true", help="also search the ring of `fixed`")
    parser.add_argument(
        "--keep", action="store_true", help="make the rules the defaults for this scene and team"
    )
    given = parser.parse_args()
    config = load_experiment(given.experiment[0], given.experiment[1:]).settings.env_config
    options = Options.check(config)
    ring = best_ring(config, options, given.effort) if given.ring else {}
    with built(config, 32 * given.effort, tier="keypoints") as env:
        formation = cross_entropy(
            env, options, Formation(height=options.highest - 20, spread=0.8, spacing=0.5), 60
        )
        greedy = cross_entropy(env, options, Greedy(**formation.to_json(), dodge=0.5), 60)
    with built(config, 8, tier="pixels") as env:
        rules = {"formation": formation, "greedy": greedy}
        found = {
            name: refined(env, options, rule, 150 * given.effort).to_json() for name, rule in rules.items()
        }
    print("env_config:", json.dumps(ring | {"baselines": found}))
    if given.keep:
        searched = json.loads(baselines.SEARCHED.read_text())
        searched[options.scene][str(options.cameras)] = found
        baselines.SEARCHED.write_text(json.dumps(searched, indent=1, sort_keys=True) + "\n")


if __name__ == "__main__":
    with threads_held_to(1, own_process=True):
        main()

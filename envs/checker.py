"""The env checker: plays at random, raises on API violations, and warns of likely mistakes and slowness."""

import copy
import resource
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import numpy as np
from gymnasium import spaces

from marl.devices.context import TRAINING_SEEDS
from marl.envs.specs.encoding import ObsBatch, random_team_actions
from marl.envs.specs.rewards import rivalry
from marl.envs.specs.spaces import EnvValue, bytes_of, is_grid, is_image_shape, observed_parts, plain_array
from marl.envs.specs.still_images import ADVICE
from marl.envs.vector.pool import EnvPool, Transition

STEPS, SECONDS = 3000, 15  # whichever comes first
REPEATED_STEPS = 10


@dataclass
class Timing:
    """The time that a number of calls took."""

    calls: int = 0
    seconds: float = 0.0
    busy: float = 0.0  # CPU time of this process
    sleeps: int = 0  # voluntary context switches

    @contextmanager
    def measure(self, calls: int) -> Iterator[None]:
        """Times a block, and counts it as `calls` calls."""
        start, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF)
        yield
        after = resource.getrusage(resource.RUSAGE_SELF)
        self.calls += calls
        self.seconds += time.perf_counter() - start
        self.busy += after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
        self.sleeps += after.ru_nvcsw - before.ru_nvcsw

    @property
    def milliseconds(self) -> float:
        """The mean time of a call."""
        return 1000 * self.seconds / max(self.calls, 1)

    @property
    def waiting(self) -> float:
        """The fraction of time spent blocked. It is 0 if the process rarely slept, and only lacked a core."""
        return 1 - self.busy / self.seconds if self.sleeps >= self.calls / 4 and self.seconds else 0.0


@dataclass
class Findings:
    """The checker's measurements and warnings."""

    steps: Timing = field(default_factory=Timing)
    resets: Timing = field(default_factory=Timing)
    episodes: Counter[tuple[int, bool]] = field(default_factory=Counter)  # by length, and whether terminated
    warnings: list[str] = field(default_factory=list)
    stepping: str = ""  # the recommended `env_stepping`, and why
    picture: np.ndarray | None = None  # the first frame, if the env can render


def examine(envs: EnvPool, pays_agents: bool, stepping: str) -> Findings:
    """Plays `envs` at random, and returns the findings. `pays_agents` means that rewards are per agent."""
    play = _RandomPlay(envs)
    play.run()
    found = play.found
    found.warnings += [*play.space_errors.values(), *play.warnings(), *play.reward_warnings(pays_agents)]
    if found.picture is None and not envs.is_batched:  # a BatchedEnv has no render mode to switch
        with suppress(Exception):  # an env that was not built to draw may fail to
            envs.reset(np.arange(envs.num_envs), list(range(envs.num_envs)))
            found.picture = copy.copy(envs.render(0, insist=True))  # last, since it may slow the env down
    is_batched = envs.is_batched
    if not envs.workers[0].num_arenas:  # a game's time is its own process's, and its resets are launches
        found.warnings += _speed_warnings(found, is_batched, stepping)
    if arenas := envs.workers[0].num_arenas:
        found.stepping = (
            f"each game steps its {arenas} arenas at once. With several games on a runner, use "
            "`env_stepping: threads`."
        )
    elif is_batched and envs.restarts_alone:
        found.stepping = (
            "one batch. If its simulators vary in speed, use `sampling: async` with `env_shard_size: 1`."
        )
    elif is_batched:
        found.stepping = "one batch, since it is a BatchedEnv."
    return found


class _RandomPlay:
    """Random play in a pool of envs, and a record of it."""

    def __init__(self, envs: EnvPool) -> None:
        self._envs, self._all = envs, np.arange(envs.num_envs)
        self.found = Findings()
        self.space_errors: dict[int, str] = {}  # by slot: the first observation outside its space
        self._rewards: list[np.ndarray] = []
        self._hashes: dict[int, set[int]] = {}  # by slot: hashes of its observations

    def run(self) -> None:
        """Plays for STEPS steps, or for SECONDS. A step of all a game's arenas counts as one."""
        self._begin()
        self.found.picture = copy.copy(self._envs.render(0, insist=False))
        steps = STEPS * min(self._envs.workers[0].num_arenas or 1, len(self._all))
        rng, deadline = np.random.default_rng(0), time.monotonic() + SECONDS
        while self.found.steps.calls < steps and time.monotonic() < deadline:
            if len(idle := self._envs.resettable(())):
                self._reset(idle, rng.integers(TRAINING_SEEDS, size=len(idle)).tolist())
                continue
            with self.found.steps.measure(len(self._envs.ready())):
                step = self._step(rng)
            if step:
                self._note(step)

    def warnings(self) -> Iterator[str]:
        """Warnings about episode ends, seeding and observations."""
        team, episodes = self._envs.team, self.found.episodes
        length, terminated = max(episodes, default=(0, False))
        if not episodes:
            yield (
                f"No episode ended in {len(self._rewards)} steps. If none ever does, training still works, "
                "but set max_episode_steps to get returns."
            )
        elif terminated and length > 5 and episodes[length, True] >= max(3, episodes.total() / 2):
            yield (
                f"Most episodes terminate at step {length}, which looks like a time limit. Unless the "
                f"observations include the time, report it as a truncation or set env_time_limit={length}, "
                "so that values are bootstrapped."
            )
        if self._first_steps() != self._first_steps():
            is_game = self._envs.workers[0].num_arenas
            where = "from the engine's own seed" if is_game else "in reset()"
            yield f"The same seed and actions gave different episodes. Seed all randomness {where}."
        for slot, agent in enumerate(team.agents):
            if slot not in self._hashes:
                yield f"The agent {agent.name} never acted."
            elif len(self._hashes[slot]) == 1:
                advice = f" It has images. {ADVICE}" if bytes_of(agent.observation) else ""
                yield f"The observation of {agent.name} never changed.{advice}"
        convolved = any(is_grid(leaf) or "shape" in leaf.get("frame", ()) for leaf in team.leaves)
        boxes = dict(leaf for space in self._envs.observation_spaces for leaf in _boxes(space))
        for key, box in boxes.items():
            if not convolved and box.dtype != np.uint8 and len(box.shape) > 2 and is_image_shape(box.shape):
                yield (
                    f"The observation{key} is {box.dtype} {box.shape}, and will be flattened. If it is an "
                    "image, make it uint8: it then goes through a CNN, and takes less memory. For a grid of "
                    "floats, set conv_grids=true."
                )

    def reward_warnings(self, pays_agents: bool) -> Iterator[str]:
        """Warnings about groups whose rewards leave nothing to learn from, or the wrong thing."""
        rewards = np.concatenate(self._rewards or [np.zeros((1, len(self._envs.team.agents)))])
        for group in self._envs.team.groups:
            own = rewards[:, group.index]
            if not own.any():
                yield (
                    f"Random play earned the group {group.name!r} no reward. Unless rewards are sparse, "
                    "check that they are keyed by the agents' ids."
                )
            elif not pays_agents and (warning := rivalry(group, own)):
                yield warning

    def _first_steps(self) -> bytes:
        """The observations and rewards of a few steps from fixed seeds, as bytes."""
        self._begin()
        rng, seen = np.random.default_rng(1), [self._obs.obs.tobytes(), self._obs.pixels.tobytes()]
        for _ in range(REPEATED_STEPS):
            if step := self._step(rng):
                seen += [each.tobytes() for each in (step.obs_batch.obs, step.obs_batch.pixels, step.reward)]
            if self._envs.idle:
                break
        return b"".join(seen)

    def _begin(self) -> None:
        self._envs.drop_episodes()
        self._obs = ObsBatch.empty(self._envs.team, len(self._all))
        self._reset(self._all, self._all.tolist())

    def _reset(self, indices: np.ndarray, seeds: list[int]) -> None:
        with self.found.resets.measure(len(indices)):
            self._envs.send_resets(indices, seeds)
            step = self._receive()
        if step:
            self._note(step)

    def _step(self, rng: np.random.Generator) -> Transition | None:
        ready = self._envs.ready()
        seen = self._obs if len(ready) == len(self._all) else self._obs.rows(ready)
        self._envs.send(ready, random_team_actions(self._envs.team, seen, rng))
        return self._receive()

    def _receive(self) -> Transition | None:
        """Takes in what the envs have answered, and returns any step. A game's arenas may answer later."""
        starts, step = self._envs.recv("all")
        if starts:
            self._inspect(starts.obs_batch, starts.envs, np.zeros(0))
            self._obs.put(starts.envs, starts.obs_batch)
        if step:
            step.replace_bad_ends(self._obs.rows(step.envs))
            self._obs.put(step.envs, step.obs_batch)
            self._envs.idle.update(step.envs[step.terminated | step.truncated].tolist())
        return step

    def _note(self, step: Transition) -> None:
        self._rewards.append(step.reward)
        self._inspect(step.obs_batch, step.envs, step.reward)
        ended = step.terminated | step.truncated
        lengths = self._envs.lengths[step.envs[ended]].tolist()
        self.found.episodes.update(zip(lengths, step.terminated[ended].tolist(), strict=True))

    def _inspect(self, obs_batch: ObsBatch, indices: np.ndarray, reward: np.ndarray) -> None:
        envs = self._envs
        for fault in envs.non_finite(obs_batch, indices, reward):
            raise fault.error
        for row, env in enumerate(indices.tolist()):
            for slot, value in envs.observed(env).items():
                seen = obs_batch.obs[row, slot].tobytes() + obs_batch.pixels[row, slot].tobytes()
                self._hashes.setdefault(slot, set()).add(hash(seen))
                errors = _space_errors(envs.observation_spaces[slot], value)
                if slot not in self.space_errors and (error := next(errors, "")):
                    self.space_errors[slot] = f"The observation of {envs.team.agents[slot].name}{error}."


def _boxes(space: spaces.Space, path: str = "") -> Iterator[tuple[str, spaces.Box]]:
    if isinstance(space, spaces.Box):
        yield path, space
    for key, inner in observed_parts(space):
        yield from _boxes(inner, f"{path}[{key!r}]")


def _space_errors(space: spaces.Space, value: EnvValue, path: str = "") -> Iterator[str]:
    """Describes where `value` is outside `space`. Gymnasium's `contains` also rejects a harmless float64."""
    if isinstance(space, spaces.Box):
        array = plain_array(value)
        if array.squeeze().shape != space.low.squeeze().shape:
            yield f"{path} has shape {array.shape}, but its space has {space.shape}"
            return
        array = array.reshape(space.shape).astype(space.dtype)
        if (outside := (array < space.low) | (array > space.high)).any():
            low, high = space.low[outside][0], space.high[outside][0]
            # Every digit, since a value may be outside by only a rounding error.
            held, low, high = (str(each).removesuffix(".0") for each in (array[outside][0], low, high))
            yield f"{path} holds {held}, outside its space's bounds, {low} to {high}"
    for key, inner in observed_parts(space):
        yield from _space_errors(inner, value[key], f"{path}[{key!r}]")


def _speed_warnings(found: Findings, batched: bool, stepping: str) -> Iterator[str]:
    steps, resets = found.steps, found.resets
    if steps.waiting > 0.5 and steps.milliseconds > 0.5 and stepping == "serial" and not batched:
        yield (
            f"Steps spend {steps.waiting:.0%} of their time waiting. Set `env_stepping: threads`, with "
            "several envs on each runner, so that their waits overlap."
        )
    elif steps.waiting <= 0.5 and steps.milliseconds > 2 and stepping != "processes":
        yield f"A step computes for {steps.milliseconds:.1f} ms. Raise num_env_runners to use more cores."
    if found.episodes and resets.seconds > steps.seconds and resets.milliseconds > 10:
        yield (
            f"Resets take more time in total than steps, at {resets.milliseconds:.0f} ms each. Start "
            "simulators and load models in the constructor, not in reset()."
        )

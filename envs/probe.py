"""Works out which `env_stepping` an env needs, by testing it in a disposable process."""

import statistics
import time
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from marl.envs.adapters.base import Adapter
from marl.envs.adapters.results import Outcome
from marl.envs.checker import Timing
from marl.envs.hosting.commands import SingleEnvCommands
from marl.envs.hosting.hosted import HostedEnv
from marl.envs.hosting.server import seed_globals
from marl.envs.specs.encoding import Encoder, ObsBatch, Slots, random_team_actions
from marl.envs.specs.groups import Team
from marl.envs.vector.pool import EnvPool
from marl.envs.vector.process_worker import ProcessWorker
from marl.processes import events

STEPS, LEAST_STEPS, SECONDS = 40, 5, 1.5
MIN_TIMEOUT_S = 10.0


class Probe(NamedTuple):
    """How an env behaves alone, and with a second copy in the same process."""

    steps: Timing
    spread: float  # standard deviation of the step times, divided by their mean
    reset_ms: float
    conflict: str  # what went wrong with two in one process, if anything

    def advice(self) -> str:
        """The recommended `env_stepping`, and why."""
        ms, waits = self.steps.milliseconds, self.steps.waiting > 0.5
        if self.conflict:
            text = (
                f"`env_stepping: processes`, since the env allows one simulation per process: {self.conflict}"
            )
        elif waits and ms > 0.5:
            text = f"`env_stepping: threads`, since a step waits for most of its {ms:.1f} ms."
        elif ms > 0.5:
            text = (
                f"`env_stepping: processes`, since a step computes for {ms:.1f} ms, and threads share a core."
            )
        else:
            return "`env_stepping: serial`, since its steps are too fast to gain from threads or processes."
        if ms > 5 and self.spread > 0.25:
            return f"{text} Add `sampling: async`, since step times vary by {self.spread:.0%}."
        if self.reset_ms > max(5 * ms, 50):
            return f"{text} Add `sampling: async`, since a reset takes {self.reset_ms:.0f} ms."
        return text


def probe(envs: EnvPool) -> Probe | None:
    """Probes a pool's first env, which must run in its own process. Returns None for a BatchedEnv."""
    worker = envs.workers[0]
    assert isinstance(worker, ProcessWorker) and worker.process
    if envs.is_batched or worker.hosted is None:
        return None
    call, start = worker.process.call, time.monotonic()
    timing, spread, reset_ms, steps, seen = worker.call(
        "random play", call, f"{__name__}:play_alone", worker.hosted, envs.raw_team
    )
    timeout_s = MIN_TIMEOUT_S + 3 * (worker.build_s + time.monotonic() - start)
    beside = worker.start("random play", call, f"{__name__}:play_beside", worker.hosted, envs.raw_team, steps)
    try:
        seen_beside = beside.result(timeout_s)
        conflict = "a second one changes its episodes." if seen and seen_beside != seen else ""
    except Exception as error:
        failed = beside.done()
        conflict = f"a second one fails. {events.cause_of(error)}" if failed else "two of them hang."
        worker.abandon(error)
    return Probe(Timing(*timing), spread, reset_ms, conflict)


def play_alone(hosted: HostedEnv, team: Team) -> tuple[tuple[float, ...], float, float, int, bytes]:
    """Runs in the env's process. Returns step timing, its spread, reset time, step count and trajectory.

    The trajectory is empty if the same seed does not reproduce it.
    """
    timing, durations = Timing(), list[float]()
    start = time.perf_counter()
    player = _Player(adapter := _adapter_of(hosted), team, 0)
    reset_ms = 1000 * (time.perf_counter() - start)
    while not player.is_over and len(durations) < (STEPS if timing.seconds < SECONDS else LEAST_STEPS):
        before = timing.seconds
        player.step(timing)
        durations.append(timing.seconds - before)
    again = _Player(adapter, team, 0)
    for _ in durations:
        again.step(Timing())
    spread = statistics.pstdev(durations) / statistics.mean(durations)
    seen = b"".join(player.seen) if player.seen == again.seen else b""
    return tuple(vars(timing).values()), spread, reset_ms, len(durations), seen


def play_beside(hosted: HostedEnv, team: Team, steps: int) -> bytes:
    """Runs in the env's process. Returns the trajectory when a second env plays another episode alongside."""
    other = hosted.neighbour()
    player, neighbour = _Player(_adapter_of(hosted), team, 0), _Player(other, team, 1)
    for _ in range(steps):
        neighbour.step(Timing())
        player.step(Timing())
    return b"".join(player.seen)


def _adapter_of(hosted: HostedEnv) -> Adapter:
    assert isinstance(hosted.commands, SingleEnvCommands)
    return hosted.commands.adapter


class _Player:
    """Plays one episode at random, and records its observations and rewards."""

    def __init__(self, adapter: Adapter, team: Team, seed: int) -> None:
        self._adapter, self._team, self._encoder = adapter, team, Encoder(team)
        self._rng = np.random.default_rng(seed)
        self.seen: list[bytes] = []
        self._seed_globals()
        first = adapter.reset(seed)
        ids: Sequence[Hashable] = adapter.agents(first)
        self._slots = Slots(team, ids)
        self._note(first)

    def step(self, timing: Timing) -> None:
        """Takes a step, unless the episode is over."""
        if self.is_over:
            return
        (row,) = self._encoder.decode(random_team_actions(self._team, self._shown, self._rng))
        chosen = {agent: row[self._slots[agent]] for agent in self._outcome.observations}
        self._seed_globals()
        with timing.measure(1):
            outcome = self._adapter.step(chosen)
        self._note(outcome)

    def _seed_globals(self) -> None:
        """Reseeds the global generators, so that merely using them does not count as a conflict."""
        seed_globals(int(self._rng.integers(2**30)))

    def _note(self, outcome: Outcome) -> None:
        self._outcome, self.is_over = outcome, outcome.terminated or outcome.truncated
        self._shown = shown = ObsBatch.empty(self._team, 1)
        self._encoder.write(shown, 0, self._slots, outcome.observations, outcome.infos, self.is_over)
        self.seen.append(
            shown.obs.tobytes() + shown.pixels.tobytes() + repr(list(outcome.rewards.values())).encode()
        )

"""The sampling loop: it sends actions to the envs that are ready, and records what comes back."""

import threading
import time
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from marl.config.migrations import upgrade_runner_random
from marl.config.settings import Settings
from marl.devices.context import TRAINING_SEEDS
from marl.envs.specs.encoding import ObsBatch
from marl.envs.specs.rewards import RivalryWatch, TeamRewards
from marl.envs.specs.still_images import StillImageWatch
from marl.envs.vector.absences import Absences
from marl.envs.vector.pool import EnvPool, Transition, Wait
from marl.envs.vector.supervisor import Supervisor
from marl.processes import events
from marl.recordings.tap import EpisodeTap
from marl.sampling.acting import Exploration, TeamActor
from marl.sampling.batch import Batch, map_columns
from marl.sampling.episode_stats import EpisodeStats, Listeners
from marl.sampling.monitor import RunnerMonitor
from marl.sampling.opponents import LineUps
from marl.sampling.rollout import Episode, Rollout
from marl.sampling.rollout_buffer import Columns, RolloutBuffer, group_stream
from marl.sampling.spec import NextEpisodes
from marl.sampling.timing import RolloutClock

RngState = Mapping[str, Any]  # a NumPy bit generator's
RANDOM = "random"  # the baseline that every env has
EVALUATION_TRIES = 3


class PlayOptions(NamedTuple):
    """Who plays whole episodes, and how. By default it is the greedy policy."""

    baseline: str | None = None
    explore_at: int | None = None  # the policy explores as after this many env steps
    watch: Callable[[EnvPool, int], None] | None = None  # gets each env that plays one, before each step
    hides_episodes: bool = False  # from the callbacks
    records: bool = False  # gives the sampler's `tap` each episode that ends


@dataclass
class Task:
    """What a sampler's steps are for, and how they are taken."""

    seeds_for: Callable[[np.ndarray], list[int]]  # takes the envs that are about to be reset
    exploration: Exploration | None
    step_limit: int | None  # episodes are truncated at this length
    wait_for: Wait
    reported: Container[int]  # the envs whose episodes the callbacks are told of
    buffer: RolloutBuffer | None = None
    is_training: bool = False  # if not, episodes get a curriculum's last stage and no past opponents
    baseline: str | None = None  # acts in place of the policy
    before_step: Callable[[np.ndarray], None] | None = None  # takes the envs that are about to step
    records: bool = False  # the `reported` envs' episodes go to any tap
    version: int = 0  # of the weights that act
    paused: Collection[int] = ()  # envs that get no action for now
    clock: RolloutClock = field(default_factory=lambda: RolloutClock([]))


class Sampler:
    """Steps a pool of envs with an actor, for rollouts or for whole episodes."""

    def __init__(
        self,
        envs: EnvPool,
        actor: TeamActor,
        settings: Settings,
        listeners: Listeners,
        monitor: RunnerMonitor,
        weights_lock: threading.RLock,
        next_episodes: NextEpisodes,
    ) -> None:
        self.envs, self._actor, self._settings, self._monitor = envs, actor, settings, monitor
        self._weights_lock, self._next_episodes = weights_lock, next_episodes
        team, count, self._context = envs.team, envs.num_envs, envs.workers[0].context
        rewards = TeamRewards(team, actor.learning, count, settings.team_reward)
        self._stats, self._absences = EpisodeStats(team, count, rewards, listeners), Absences(team, count)
        self.supervisor = Supervisor(envs, None if settings.local else settings.max_restarts)
        seed = self._context.seed
        self.rng = np.random.default_rng([seed, 1])
        self._first_seeds = list(range(seed, seed + count))
        teams = [each for each in team.groups if each.name in actor.learning and len(each.agents) > 1]
        watches = not (self._context.evaluation or settings.pays_agents or settings.allow_competition)
        self._rivalries = [RivalryWatch(each, bool(settings.groups)) for each in teams if watches]
        self._still_images = {each.name: StillImageWatch(each) for each in team.groups}
        self._line_ups = settings.self_play and LineUps(team, count, settings.self_play.past_share)
        self.tap: EpisodeTap | None = None
        self._own_buffer = self.new_buffer()  # `collect`'s
        self._buffer: RolloutBuffer | None = None  # the one that holds the episodes under way
        # Each of these has a row for every env.
        self._obs, self._memory = ObsBatch.empty(team, count), actor.blank_memory(count)
        self._chosen: Columns = {}  # what the policy chose for the latest step
        self.versions = np.zeros(count, int)  # of the weights that chose it
        self._resets = [(0, 0)] * count  # the seed and the curriculum's stage of the latest reset
        self._cut = np.zeros(0, int)  # the envs whose episodes the step limit has just ended

    @property
    def awaits_restart(self) -> bool:
        """Whether its envs need a long restart, which other runners should not have to wait for."""
        has_peers = self._monitor.replaceable and self._settings.num_env_runners > 1
        return has_peers and self.supervisor.awaits_long_restart

    def collect(self, steps: int, env_steps: int, explore: bool = True) -> Rollout:
        """A rollout of about `steps * num_envs` env steps in lockstep, exploring as after `env_steps`.

        Episodes continue across calls. While an env resets or restarts, the others take extra steps, at most
        `2 * steps` each.
        """
        envs, buffer = self.envs, self._own_buffer
        if buffer.steps.any():  # an interrupt has cut the last call short
            self.restart()
            buffer.clear()
        # Threads let a slow reset sit out, at the price of a seed that does not repeat.
        wait_for: Wait = "quick" if self._settings.stepping == "threads" and not envs.is_batched else "all"
        task = self.rollout_task(buffer, Exploration(self.rng, env_steps) if explore else None, wait_for)
        taken = rounds = 0
        while taken <= (steps - 1) * envs.num_envs and rounds < 2 * steps:
            if taken and (self._monitor.recycle_reason or (envs.idle and self.awaits_restart)):
                break
            if stepped := self.advance(task)[0]:
                taken, rounds = taken + stepped, rounds + 1
        return self.take(task, taken)

    def play(self, seeds: Sequence[int], options: PlayOptions) -> list[Episode]:
        """One whole episode for each seed, so that long episodes count as much as short ones.

        One that fails is returned as far as it came. It is first tried again, unless the env gave a bad
        sample: playing on until such an episode passes would keep only the lucky ones.
        """
        rng, baseline = np.random.default_rng([3, *seeds]), options.baseline
        exploration = None if options.explore_at is None else Exploration(rng, options.explore_at)
        if baseline == RANDOM:
            exploration, baseline = Exploration(rng, 0, uniform=True), None
        waiting, episodes = [(seed, 1) for seed in seeds], []
        scored: dict[int, tuple[int, int]] = {}  # by env: its seed, and the number of this try

        def seeds_for(envs: np.ndarray) -> list[int]:
            """The envs that are left over play episodes that only fill the batch."""
            scored.update((env, waiting.pop(0)) for env in envs.tolist()[: len(waiting)])
            spares = zip(envs.tolist(), self.draw_seeds(len(envs)), strict=True)
            return [scored[env][0] if env in scored else spare for env, spare in spares]

        def watch(envs: np.ndarray) -> None:
            for env in scored.keys() & envs.tolist() if options.watch else ():
                options.watch(self.envs, env)  # type: ignore[misc]

        limit = self._settings.evaluation_limit
        task = Task(seeds_for, exploration, limit, "all", () if options.hides_episodes else scored)
        task.baseline, task.before_step, task.records = baseline, watch, options.records
        self.restart()
        while scored or waiting:
            _, ended, lost = self.advance(task)
            for env, episode in ended.items():
                if scored.pop(env, None) is not None:
                    episode.is_cut = env in self._cut and limit != self._settings.max_episode_steps
                    episodes.append(episode)
            for env in sorted(self.envs.idle & scored.keys()):
                seed, tries = scored.pop(env)
                if tries < EVALUATION_TRIES and not self.supervisor.gave_bad_sample[env]:
                    waiting.append((seed, tries + 1))
                    continue
                episodes.append(lost[env] if env in lost else self._stats.never_begun(seed))
                message = f"The episode of seed {seed} failed. It scores no more than the worst that ended."
                events.report("episode_failed", message)
        return episodes

    def advance(self, task: Task) -> tuple[int, dict[int, Episode], dict[int, Episode]]:
        """Sends a reset or an action to each env that is ready for one, and takes in what comes back.

        Returns the number of env steps, and by env the episodes that have ended and those lost to a fault.
        """
        envs, seconds, start = self.envs, task.clock.seconds, time.perf_counter()
        try:
            if task.buffer is not self._buffer:
                self.restart()
                self._buffer = task.buffer
            is_resetting = bool(envs.idle) and self._send_resets(task)
            # In lockstep the others wait for the resets, so that all take their next step together.
            ready = () if is_resetting and task.wait_for != "first" else envs.ready(task.paused)
            acting_s = self._send_actions(task, np.asarray(ready)) if len(ready) else 0.0
            starts, step = envs.recv(task.wait_for)
            received = time.perf_counter()
            if starts and (starts := envs.screen(starts)):
                self._begin_episodes(task, starts)
            stepped, ended = self._record(task, step) if step else (0, {})
            lost = self._stats.drop(envs.idle) if envs.idle else {}
        except BaseException:  # the envs, the statistics and the buffer may now disagree
            self.restart()
            if task.buffer:
                task.buffer.clear()
            raise
        if task.buffer:
            task.buffer.episodes += ended.values()
            # A crash is no fault of the policy's, but a state that gives a NaN may be.
            task.buffer.failed += [each for env, each in lost.items() if self.supervisor.gave_bad_sample[env]]
        seconds["policy"] += acting_s
        seconds["simulator"] += (received - start - acting_s) * (1 - len(task.paused) / envs.num_envs)
        seconds["transfer"] += time.perf_counter() - received
        return stepped, ended, lost

    def record_with(self, tap: EpisodeTap) -> None:
        """From now on, gives the episodes of tasks that record to this tap."""
        self.tap, self.envs.on_raw = tap, tap.see
        self.envs.scripts = tap.watching(self.envs.scripts)

    def new_buffer(self) -> RolloutBuffer:
        """An empty buffer for its envs."""
        return RolloutBuffer(self.envs.num_envs, self._context.seed)

    def rollout_task(self, buffer: RolloutBuffer, exploration: Exploration | None, wait_for: Wait) -> Task:
        """The task of filling this buffer."""
        limit, all_envs = self._settings.max_episode_steps, range(self.envs.num_envs)
        return Task(
            self._training_seeds,
            exploration,
            limit,
            wait_for,
            all_envs,
            buffer,
            is_training=not self._context.evaluation,
            records=not self._context.evaluation,
            clock=RolloutClock(self._task_ids()),
        )

    def take(self, task: Task, steps: int, up_to_version: int = -1) -> Rollout:
        """Takes the first `steps` out of the task's buffer, and all of the weights `up_to_version`."""
        buffer, start = task.buffer, time.perf_counter()
        assert buffer is not None
        if not (rows := buffer.take(self._inputs(self.envs.all_envs), steps, up_to_version)):
            return Rollout({}, [], 0)
        acted, reward = rows["acted"], float(rows["team_rewards"][:, -1].sum())
        rollout = Rollout(
            self._streams(rows), buffer.episodes, int(acted.sum()), reward, failed=buffer.failed
        )
        rollout.version, buffer.episodes, buffer.failed = int(rows["version"][acted].min()), [], []
        task.clock.seconds["transfer"] += time.perf_counter() - start
        rollout.seconds = task.clock.totals(self._task_ids())
        return rollout

    def finish_restarts(self) -> None:
        """Returns once no long restart keeps its envs from stepping."""
        while self.supervisor.awaits_long_restart:
            self.supervisor.resettable()
            time.sleep(0.01)

    def restart(self) -> None:
        """Gives up the episodes under way."""
        if self._buffer:
            self._close_rows(self._buffer, self.envs.all_envs)
        self.envs.drop_episodes()
        self._stats.drop(range(self.envs.num_envs))

    def set_rng(self, state: RngState) -> None:
        """Goes on from a saved generator, with new episodes."""
        self.rng.bit_generator.state, self._first_seeds = state, []
        self._actor.rng.bit_generator.state = upgrade_runner_random(state)["random_play"]
        self.restart()

    def rng_state(self) -> RngState:
        """A state for `set_rng`."""
        return {**self.rng.bit_generator.state, "random_play": self._actor.rng.bit_generator.state}

    def draw_seeds(self, count: int) -> list[int]:
        """Seeds for training episodes."""
        return self.rng.integers(TRAINING_SEEDS, size=count).tolist()

    def _training_seeds(self, envs: np.ndarray) -> list[int]:
        first, self._first_seeds = self._first_seeds[: len(envs)], []
        return first or self.draw_seeds(len(envs))

    def _task_ids(self) -> list[int]:
        return [id for worker in self.envs.workers for id in worker.task_ids()]

    def _inputs(self, envs: np.ndarray) -> Columns:
        """These envs' columns that are known before a step. For all the envs, they are not copied."""
        waits = {"waited": self._absences.waited, "last_action": self._absences.last_action}
        learns = {"learns": self._line_ups.learns} if self._line_ups else {}
        inputs = vars(self._obs) | waits | learns | {"memory": self._memory}
        return (
            inputs if len(envs) == self.envs.num_envs else {name: each[envs] for name, each in inputs.items()}
        )

    def _close_rows(self, buffer: RolloutBuffer, envs: np.ndarray) -> None:
        """Adds a row to bootstrap from, for each of these envs whose last step did not terminate."""
        if len(envs := envs[buffer.is_open[envs]]):
            buffer.close(envs, {name: each[envs] for name, each in self._inputs(self.envs.all_envs).items()})

    def _send_resets(self, task: Task) -> bool:
        """Returns whether any env could be reset."""
        if not len(envs := self.supervisor.resettable()):
            return False
        if task.buffer:
            self._close_rows(task.buffer, envs)
        stage = self._next_episodes.stage if task.is_training else self._settings.last_stage
        seeds, self.envs.reset_options = task.seeds_for(envs), self._settings.reset_options(stage)
        for env, seed in zip(envs.tolist(), seeds, strict=True):
            self._resets[env] = seed, stage  # a slow reset may end in a later stage
        self.envs.send_resets(envs, seeds)
        return True

    def _begin_episodes(self, task: Task, starts: Transition) -> None:
        self._obs.put(starts.envs, starts.obs_batch)
        self._memory[starts.envs] = 0
        self._absences.begin(starts.envs)
        episodes, opponents = [], self._next_episodes.opponents if task.is_training else {}
        for env in starts.envs.tolist():
            (seed, stage), place = self._resets[env], (self._context.runner_index, env)
            past = self._line_ups.begin(env, opponents, self.rng) if self._line_ups else {}
            episodes.append(Episode(f"{seed:08x}", seed, stage=stage, past_groups=past, env=place))
            if self.tap:
                self.tap.begin(env, task.records and env in task.reported, keeps_unfinished=task.is_training)
        self._stats.begin(starts.envs, episodes, task.reported)

    def _send_actions(self, task: Task, envs: np.ndarray) -> float:
        """Returns the seconds that the policy took."""
        if task.before_step:
            task.before_step(envs)
        if task.baseline:
            self.envs.send_baseline(envs, task.baseline)
            return 0.0
        start, is_all, timer = time.perf_counter(), len(envs) == self.envs.num_envs, self._monitor.timer
        obs_batch, memory = (
            (self._obs, self._memory) if is_all else (self._obs.rows(envs), self._memory[envs])
        )
        with self._weights_lock:
            timer.start("the policy", self._monitor.watchdog.step_s)
            try:
                chosen = self._actor.act(obs_batch, memory, task.exploration)
                if self._line_ups:
                    self._line_ups.act(envs, obs_batch, memory, task.exploration, chosen)
            finally:
                timer.stop()
        self.versions[envs] = task.version
        for name, rows in chosen.items():
            if is_all:
                self._chosen[name] = rows
            else:  # into a copy, since the buffer may hold the array before
                shape = (self.envs.num_envs, *rows.shape[1:])
                self._chosen[name] = (
                    self._chosen[name].copy() if name in self._chosen else np.zeros(shape, rows.dtype)
                )
                self._chosen[name][envs] = rows
        seconds = time.perf_counter() - start
        self.envs.send(envs, chosen["action"])
        return seconds

    def _record(self, task: Task, step: Transition) -> tuple[int, dict[int, Episode]]:
        """Takes in a step. Returns the number of envs that took it, and the episodes that it has ended."""
        count = self.envs.num_envs
        if task.step_limit is not None:
            at_limit = (self.envs.lengths[step.envs] >= task.step_limit) & ~step.terminated
            self._cut = step.envs[at_limit & ~step.truncated]
            step = step._replace(truncated=step.truncated | at_limit)
        before = self._obs if len(step.envs) == count else self._obs.rows(step.envs)
        step.replace_bad_ends(before)
        if (screened := self.envs.screen(step)) is None:
            return 0, {}
        if screened is not step:
            step, before = screened, self._obs.rows(screened.envs)
        envs, is_all = step.envs, len(step.envs) == count
        team_rewards = self._stats.add(before.present, step)
        if not task.baseline:
            chosen = (
                dict(self._chosen) if is_all else {name: each[envs] for name, each in self._chosen.items()}
            )
            memory = chosen.pop("memory")
            if self.tap:
                self.tap.add(step, chosen["action"])
            if task.buffer:
                results = {"reward": step.reward, "team_rewards": team_rewards, "targets": step.targets}
                ends = {"terminated": step.terminated, "truncated": step.truncated}
                task.buffer.append(envs, self.versions[envs], self._inputs(envs) | chosen | results | ends)
            if self._absences.has_any or not (step.obs_batch.present | step.terminated[:, None]).all():
                self._absences.advance(before, chosen["action"], step)
            if is_all:
                self._memory = memory
            else:
                self._memory[envs] = memory
        if is_all:
            self._obs = step.obs_batch
        else:
            self._obs.put(envs, step.obs_batch)
        if len(ended := envs[step.terminated | step.truncated]):
            self.supervisor.finish(ended)
        return len(envs), {env: self._stats.finish(env) for env in ended.tolist()}

    def _streams(self, rows: Columns) -> dict[str, Batch[np.ndarray]]:
        paid_apart, streams = self._settings.pays_agents, {}
        for watch in self._rivalries:
            watch.add(rows["reward"][rows["acted"]])
        for column, group in enumerate(self.envs.team.groups):
            if (actor := self._actor.learning.get(group.name)) is not None:
                team_reward = None if paid_apart else rows["team_rewards"][:, column]
                stream = group_stream(rows, group, team_reward, actor.memory_size)
                acting = stream["acted"] & stream["present"]
                self._still_images[group.name].add(stream["pixels"], stream["obs"], acting)
                if self._line_ups:  # a fragment's last row never acted, and marks its end
                    stream = map_columns(itemgetter(rows["learns"][:, column] | (rows["seam"] > 0)), stream)
                streams[group.name] = stream
        return streams

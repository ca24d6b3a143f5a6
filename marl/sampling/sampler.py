"""The sampling loop: policy, groups and a pool of envs, all as arrays."""

import time
from collections.abc import Callable, Container, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from marl.config.settings import Settings
from marl.envs.specs.encoding import ObsBatch
from marl.envs.specs.rewards import RivalryWatch, TeamRewards
from marl.envs.vector.absences import Absences
from marl.envs.vector.pool import EnvPool
from marl.envs.vector.supervisor import Supervisor
from marl.processes import events
from marl.sampling.acting import Act, Exploration, TeamActor
from marl.sampling.batch import Batch, map_columns
from marl.sampling.episode_stats import EpisodeStats, Listeners
from marl.sampling.monitor import RunnerMonitor
from marl.sampling.opponents import LineUps
from marl.sampling.rollout import Episode, Rollout
from marl.sampling.rollout_buffer import Columns, RolloutBuffer, group_stream
from marl.sampling.spec import NextEpisodes
from marl.sampling.timing import Laps

RngState = Mapping[str, Any]  # a NumPy bit generator's
RANDOM = "random"  # the baseline that every env has
EVALUATION_TRIES = 3


class Way(NamedTuple):
    """Who plays whole episodes, and how. By default it is the greedy policy."""

    baseline: str | None = None
    explore_at: int | None = None  # the policy explores as after this many env steps
    watch: Callable[[EnvPool, int], None] | None = None  # gets each env that plays one, before each step
    unheard: bool = False  # by the callbacks


class Sampler:
    """Steps one pool of envs with an actor, for rollouts or for whole episodes."""

    def __init__(
        self,
        envs: EnvPool,
        actor: TeamActor,
        settings: Settings,
        listeners: Listeners,
        monitor: RunnerMonitor,
        act: Act,
        next_episodes: NextEpisodes,
    ) -> None:
        """`act` is how to reach the actor."""
        self.envs, self._actor, self._settings, self._monitor = envs, actor, settings, monitor
        self.pools, self._act, self._next_episodes = [envs], act, next_episodes
        team, count = envs.team, envs.num_envs
        rewards = TeamRewards(team, actor.learning, count, settings.team_reward)
        self._stats, self._absences = EpisodeStats(team, count, rewards, listeners), Absences(team, count)
        self.supervisor = Supervisor(envs, None if settings.local else settings.max_restarts)
        seed = envs.workers[0].context.seed
        self.rng = np.random.default_rng([seed, 1])
        self._first_seeds = list(range(seed, seed + envs.num_envs))
        teams = [each for each in team.groups if each.name in actor.learning and len(each.agents) > 1]
        here = envs.workers[0].context
        is_first = not here.env_index  # of its runner's shards
        watches = is_first and not (here.evaluation or settings.pays_agents or settings.allow_competition)
        self._rivalries = [RivalryWatch(each, bool(settings.groups)) for each in teams if watches]
        self._lost: dict[int, Episode] = {}  # by env: those that a fault has cut in the latest step
        self._cut = np.zeros(0, int)  # the envs whose episodes a limit of ours has ended in it
        # Names the place between two fragments of an env. Its seed tells it from the other runners' envs.
        self._seams = np.arange(seed, seed + count) + 1
        self._obs = ObsBatch.empty(envs.team, envs.num_envs)
        self._memory = actor.blank_memory(envs.num_envs)
        self._stages = np.zeros(count, int)  # of each env's latest reset
        self._line_ups = settings.self_play and LineUps(team, count, settings.self_play.past_share)
        self._laps = Laps([])
        self._interrupted = False  # by an exception, which leaves the envs out of step

    @property
    def held_up(self) -> bool:
        """Whether a long restart is due, which other runners should not have to wait for."""
        return self._monitor.replaceable and self._settings.num_env_runners > 1 and self.supervisor.held_up

    def collect(
        self,
        steps: int,
        env_steps: int,
        explore: bool = True,
        is_due: Callable[[int], bool] = lambda taken: False,
    ) -> Rollout:
        """Returns a rollout of about `steps * num_envs` env steps, exploring as is due after `env_steps`.

        Episodes continue across calls. While an env resets or restarts, the others take extra steps, at most
        `2 * steps` each. It ends early once it `is_due`, given the steps taken, and may then be empty.
        """
        exploration = Exploration(self.rng, env_steps) if explore else None
        buffer, episodes, failed = RolloutBuffer(), list[Episode](), list[Episode]()
        supervisor, count, all_envs = self.supervisor, self.envs.num_envs, np.arange(self.envs.num_envs)
        fresh = np.ones(count, bool)
        needs_bootstrap = np.zeros(count, bool)  # the env's last row needs one after it
        seams, is_training = self._seams, not self.envs.workers[0].context.evaluation
        self._seams = seams + 2**31
        if self._interrupted:
            self._drop_episodes()
        self._interrupted, self._laps = (
            True,
            Laps([id for each in self.envs.workers for id in each.task_ids()]),
        )
        taken = rounds = 0
        while taken <= (steps - 1) * count and rounds < 2 * steps:
            if is_due(taken) or (taken and (self._monitor.recycle_reason or self.held_up)):
                break
            if supervisor.idle:
                idle = np.array(sorted(supervisor.idle))
                if len(cut := idle[needs_bootstrap[idle]]):
                    buffer.append(cut, {name: column[cut] for name, column in self._inputs().items()})
                fresh, seams = fresh.copy(), seams.copy()  # the buffer may hold them
                needs_bootstrap[idle], fresh[idle], seams[idle] = False, True, 0
                # Threads let a slow reset sit out, at the price of a seed that does not repeat.
                is_patient = self._settings.stepping != "threads"
                self._begin_episodes(self._training_seeds, range(count), is_patient, is_training)
                if not supervisor.can_step:
                    continue
            waiting = list(supervisor.idle)
            row = self._step(exploration, self._settings.max_episode_steps) | {"fresh": fresh, "seam": -seams}
            row["acted"] = acted = np.ones(count, bool)
            acted[list(supervisor.idle)] = False  # also those that have just failed
            stepping = {name: np.delete(each, waiting, 0) for name, each in row.items()} if waiting else row
            buffer.append(np.delete(all_envs, waiting) if waiting else all_envs, stepping)
            fresh, needs_bootstrap = np.zeros(count, bool), acted & ~row["terminated"]
            seams = np.zeros(count, int)
            if stepped := count - len(supervisor.idle):
                taken, rounds = taken + stepped, rounds + 1
            episodes += self._finish_episodes(row).values()
            # A crash is no fault of the policy's, but a state that gives a NaN may be.
            failed += [episode for env, episode in self._lost.items() if supervisor.gave_bad_sample[env]]
        self._interrupted = False
        if not taken:
            return Rollout({}, [], 0)
        buffer.append(all_envs, self._inputs() | {"fresh": fresh, "seam": self._seams})
        rows = buffer.rows()
        rollout = Rollout(self._streams(rows), episodes, taken, float(rows["team_rewards"][:, -1].sum()))
        self._laps.end("transfer")
        rollout.seconds, rollout.failed = self._laps.totals(), failed
        return rollout

    def play(self, seeds: Sequence[int], way: Way) -> list[Episode]:
        """Returns one episode for each seed, so that long episodes count as much as short ones.

        One that fails is returned as far as it came. It is first tried again, unless the env gave a bad
        sample: playing on until such an episode passes would keep only the lucky ones.
        """
        rng, baseline = np.random.default_rng([3, *seeds]), way.baseline
        exploration = None if way.explore_at is None else Exploration(rng, way.explore_at)
        if baseline == RANDOM:
            exploration, baseline = Exploration(rng, 0, uniform=True), None
        limit, supervisor = self._settings.evaluation_limit, self.supervisor
        waiting, episodes = [(seed, 1) for seed in seeds], []
        scored: dict[int, tuple[int, int]] = {}  # by env: its seed, and the number of this try

        def next_seeds(ready: np.ndarray) -> list[int]:
            scored.update((env, waiting.pop(0)) for env in ready.tolist()[: len(waiting)])
            spares = zip(ready.tolist(), self.draw_seeds(len(ready)), strict=True)
            return [scored[env][0] if env in scored else spare for env, spare in spares]

        self.restart()
        self._drop_episodes()
        while scored or waiting:
            self._lost = {}
            if supervisor.idle:  # the envs that are not scored only fill the batch
                self._begin_episodes(next_seeds, () if way.unheard else scored, patient=True, training=False)
            if supervisor.can_step:
                if way.watch:
                    for env in scored.keys() - supervisor.idle:
                        way.watch(self.envs, env)
                for env, episode in self._finish_episodes(self._step(exploration, limit, baseline)).items():
                    if scored.pop(env, None) is not None:
                        episode.is_cut = env in self._cut and limit != self._settings.max_episode_steps
                        episodes.append(episode)
            for env in sorted(supervisor.idle & scored.keys()):
                seed, tries = scored.pop(env)
                if tries < EVALUATION_TRIES and not supervisor.gave_bad_sample[env]:
                    waiting.append((seed, tries + 1))
                    continue
                lost = self._lost.get(env)
                episodes.append(
                    lost if lost is not None and lost.seed == seed else self._stats.never_begun(seed)
                )
                message = f"The episode of seed {seed} failed. It scores no more than the worst that ended."
                events.report("episode_failed", message)
        return episodes

    def restart(self) -> None:
        """Makes the next `collect` begin with new episodes."""
        self._interrupted = True

    def set_rng(self, state: RngState) -> None:
        """Goes on from a saved generator, with new episodes."""
        self.rng.bit_generator.state, self._first_seeds = state, []
        # Before format 5 it was not saved, and must at least not begin again.
        self._actor.rng.bit_generator.state = (
            state.get("random_play") or np.random.default_rng(state["state"]["state"]).bit_generator.state
        )
        self.restart()

    def rng_state(self) -> RngState:
        """A state for `set_rng`."""
        return {**self.rng.bit_generator.state, "random_play": self._actor.rng.bit_generator.state}

    def settle(self) -> None:
        """Returns once no env is at work, so that its models may change."""
        self.supervisor.resets.wait()

    def draw_seeds(self, count: int) -> list[int]:
        """Seeds for training episodes."""
        return self.rng.integers(2**30, size=count).tolist()

    def _drop_episodes(self) -> None:
        self.supervisor.drop_episodes()
        self._stats.drop(range(self.envs.num_envs))

    def _training_seeds(self, ready: np.ndarray) -> list[int]:
        first, self._first_seeds = self._first_seeds[: len(ready)], []
        return first or self.draw_seeds(len(ready))

    def _inputs(self) -> Columns:
        """The columns that are known before a step."""
        waits = {"waited": self._absences.waited, "last_action": self._absences.last_action}
        learns = {"learns": self._line_ups.learns} if self._line_ups else {}
        return vars(self._obs) | waits | learns | {"memory": self._memory}

    def _step(
        self, exploration: Exploration | None, limit: int | None, baseline: str | None = None
    ) -> Columns:
        """Steps the envs that are not idle, and returns a row for each env. Episodes are cut at `limit`."""
        row = self._inputs()
        self._laps.end("transfer")
        if baseline is None:
            chosen = self._act(self._obs, self._memory, exploration)
            if self._line_ups:
                self._line_ups.act(self._obs, self._memory, exploration, chosen)
            row["action"], row["log_prob"], self._memory = chosen
            self._laps.end("policy")
            step = self.envs.step(row["action"])
        else:
            step = self.envs.step_baseline(baseline, self._obs)
        self._laps.end("simulator")
        if limit is not None:
            at_limit = (self._stats.lengths + 1 >= limit) & ~step.terminated
            self._cut = np.flatnonzero(at_limit & ~step.truncated)
            step = step._replace(truncated=step.truncated | at_limit)
        step.replace_bad_ends(self._obs)
        step = self.supervisor.screen(step)
        self._lost = self._stats.drop(self.supervisor.idle)
        row["team_rewards"] = self._stats.add(self._obs.present, step)
        row["reward"], row["targets"] = step.reward, step.targets
        row["terminated"], row["truncated"] = step.terminated, step.truncated
        if baseline is None:
            self._absences.advance(self._obs, row["action"], step)
        self._obs = step.obs_batch
        return row

    def _begin_episodes(
        self,
        seeds_for: Callable[[np.ndarray], list[int]],
        reported: Container[int],
        patient: bool,
        training: bool,
    ) -> None:
        """Resets idle envs. Other than in `training`, they get the last stage and no past opponents."""
        plan = self._next_episodes if training else NextEpisodes(self._settings.last_stage)
        stage = plan.stage
        self.envs.reset_options = self._settings.reset_options(stage)

        def staged_seeds(ready: np.ndarray) -> list[int]:
            self._stages[ready] = stage  # a slow reset may end in a later one
            return seeds_for(ready)

        self._laps.end("transfer")
        if begun := self.supervisor.reset(staged_seeds, patient):
            self._obs.put(begun.envs, begun.obs_batch)
            self._memory[begun.envs] = 0
            self._absences.begin(begun.envs)
            episodes, here = [], self.envs.workers[0].context
            for env, seed in zip(begun.envs.tolist(), begun.seeds, strict=True):
                past = self._line_ups.begin(env, plan.opponents, self.rng) if self._line_ups else {}
                episodes.append(Episode(f"{seed:08x}", seed, stage=int(self._stages[env]), past_groups=past))
                episodes[-1].env = (here.runner_index, here.env_index + env)
            self._stats.begin(begun.envs, episodes, reported)
        elif not self.supervisor.can_step:
            time.sleep(0.01)
        self._laps.end("simulator")

    def _finish_episodes(self, row: Columns) -> dict[int, Episode]:
        """The episodes that this step has ended, by env."""
        if not len(ended := np.flatnonzero(row["terminated"] | row["truncated"])):
            return {}
        self.supervisor.finish(ended)
        return {env: self._stats.finish(env) for env in ended.tolist()}

    def _streams(self, rows: Columns) -> dict[str, Batch[np.ndarray]]:
        paid_apart, streams = self._settings.pays_agents, {}
        for watch in self._rivalries:
            watch.add(rows["reward"][rows["acted"]])
        for column, group in enumerate(self.envs.team.groups):
            if (actor := self._actor.learning.get(group.name)) is not None:
                team_reward = None if paid_apart else rows["team_rewards"][:, column]
                stream = group_stream(rows, group, team_reward, actor.memory_size)
                if self._line_ups:  # a fragment's last row never acted, and marks its end
                    stream = map_columns(itemgetter(rows["learns"][:, column] | (rows["seam"] > 0)), stream)
                streams[group.name] = stream
        return streams

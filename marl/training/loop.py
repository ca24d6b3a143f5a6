"""The training loop: each round takes a batch of rollouts, counts it and learns from it."""

import time
from collections.abc import Callable, Mapping, Sequence
from operator import methodcaller
from typing import Any, Final

from marl.config.settings import Settings
from marl.envs.specs.groups import module_id
from marl.learning.learner import LAST_STEPS, Statistics
from marl.runs.event_log import EventLog
from marl.runs.results import SamplingSummary
from marl.sampling.rollout import Rollout, summarise
from marl.sampling.rollout_buffer import stitched
from marl.sampling.runner_pool import RunnerPool
from marl.sampling.sampler import RngState
from marl.sampling.timing import TimeSplit
from marl.training.curriculum import FEWEST_EPISODES, check_goals, reached_goal
from marl.training.opponent_pool import OpponentPool
from marl.training.recent_episodes import RecentEpisodes
from marl.training.rollout_source import RunnerRollouts

STEPS: Final = "num_env_steps_sampled_lifetime"
EPISODES: Final = "num_episodes_lifetime"
VERSION: Final = "weights_version"  # the rounds of learning behind the weights
UPDATES: Final = "input_updates"  # on `input` alone; only a run that has one counts them
DROPPED: Final = "num_env_steps_dropped"
QUIET_STEPS = 20_000  # with no reward, after which a run says so
Learn = Callable[[Rollout, dict[str, int]], Statistics]  # takes a rollout and the run's counters


class Loop:
    """Samples and learns in rounds.

    In lockstep a round ends with both done, even where they overlap. So which weights sampled what never
    depends on timing, and nothing runs between calls to `run_round`.
    """

    def __init__(self, settings: Settings, runners: RunnerPool, learn: Learn, log: EventLog) -> None:
        self._settings, self._runners, self._update = settings, runners, learn
        self._log = log
        self.statistics: Statistics = {}  # of each group's latest update
        self.logged: list[Mapping[str, object]] = []  # by callbacks on the runners, in the latest round
        self._source, self._is_async = RunnerRollouts(settings, runners), settings.sampling == "async"
        self._unlearned: Rollout | None = None  # counted, and not yet learned from
        self.counts: dict[str, int] = {STEPS: 0, EPISODES: 0, VERSION: 0} | (
            {UPDATES: 0} if settings.input else {}
        )
        self.on_recorded: Callable[[int, Sequence[bytes]], None] = lambda runner, episodes: None
        self._rngs: dict[str, RngState] = {}  # each runner's, after its latest rollout
        self._recent = RecentEpisodes(settings.metrics_num_episodes_for_smoothing)
        self.stage, self._checked_stage, self._is_restored = 0, -1, False  # for any curriculum
        self.opponents: OpponentPool | None = None  # given for self-play
        self.last_steps: int | None = None  # the env steps at which the run will stop, where that is known
        self._reported_values: dict[str, float] = {}
        self._unpaid_steps: int | None = 0  # of this launch; None once a reward has come
        self.begin_iteration()

    @property
    def position(self) -> int:
        """The env steps plus any updates on `input` alone. It always grows, and names checkpoints."""
        return self.counts[STEPS] + self.counts.get(UPDATES, 0)

    @property
    def owes_updates(self) -> bool:
        """Whether updates on `input` are due before the first env step."""
        return not self.counts[STEPS] and self.counts.get(UPDATES, 0) < self._settings.updates_on_input

    def count_updates(self, updates: int, results: Statistics) -> None:
        """Counts a round of updates on `input` alone."""
        self.counts[UPDATES] += updates
        self._take_results(results)

    def begin_iteration(self) -> None:
        """Starts the figures that cover one iteration afresh."""
        self.split, self._earned, self._steps_before = TimeSplit(), 0.0, self.counts[STEPS]
        self._episodes_before, self._dropped, self._largest_lag = self.counts[EPISODES], 0, 0
        self.statistics = {name: each | {"skipped_updates": 0} for name, each in self.statistics.items()}

    def summary(self) -> SamplingSummary:
        """The latest episodes' statistics, and the counters."""
        steps = self.counts[STEPS] - self._steps_before
        summary: SamplingSummary = {
            **summarise(self._recent.episodes()),
            STEPS: self.counts[STEPS],
            EPISODES: self.counts[EPISODES],
            VERSION: self.counts[VERSION],
            "num_env_steps_sampled": steps,
            "num_episodes": self.counts[EPISODES] - self._episodes_before,
            "weights_lag": self._largest_lag,
            "reward_per_step": self._earned / max(steps, 1),
            **self.split.cpu_use(),
        }
        return summary | {DROPPED: self._dropped} if self._is_async else summary

    def advance_stage(self) -> bool:
        """Moves a curriculum on, if its stage has met a goal. Returns whether it has."""
        if not (stages := self._settings.curriculum):
            return False
        fewest = min(FEWEST_EPISODES, self._settings.metrics_num_episodes_for_smoothing)
        recent = self._recent.episodes()
        stage, judged = stages[self.stage], recent if len(recent) >= fewest else ()
        if judged and self._checked_stage != self.stage:
            self._checked_stage = self.stage
            # Later on, a refusal would end a run that may be hours old.
            is_start = not self.stage and not self._is_restored
            check_goals(stage, judged, refuse=is_start and len(stage.until) == 1)
        if goal := reached_goal(stage, judged, self.counts[STEPS]):
            self.stage += 1
            self._recent.clear()
            self._log.note("curriculum_stage", f"Stage {self.stage} of the curriculum begins: {goal}.")
        return bool(goal)

    def run_round(self) -> None:
        """Learns from one batch. Where sampling overlaps learning, it samples the next one meanwhile."""
        overlaps = self._settings.overlaps and not self._is_async
        self.logged = []
        if self._unlearned is None or not (overlaps or self._is_async):
            self._sample()
        if overlaps:
            self._sample(meanwhile=self._learn)
        elif self._is_async:
            start = time.perf_counter()
            self._learn()
            self.split.add_learning(time.perf_counter() - start)
        else:
            with self.split.timing("learner"):
                self._learn()

    def note_no_reward(self) -> None:
        """Reports it if this launch has sampled steps, and no learning agent has had a reward in them."""
        if self._unpaid_steps:
            self._log.note(
                "no_reward",
                f"No reward has arrived in {self._unpaid_steps:,} env steps, so there is nothing to learn "
                "from. Check that the env returns its rewards from step(), under its agents' ids, and not "
                "only in its infos. If they are just rare, add shaping or a `curriculum`.",
            )

    def get_state(self) -> dict[str, Any]:
        """The counters and the runners' generators, and any stage, past policies and unlearned rollout."""
        state = {"progress": dict(self.counts), "runner_random": dict(self._rngs), "stage": self.stage}
        if left := self._unlearned:
            state["unlearned"] = {"streams": left.streams, "steps": left.steps, "version": left.version}
        return state | ({"self_play": self.opponents.get_state()} if self.opponents else {})

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Goes on from what `get_state` returned."""
        self._source.clear()
        self._unlearned = self._left_over(state)
        self._rngs = dict(state.get("runner_random", {}))
        ready = [index for index in self._runners.ready() if str(index) in self._rngs]
        self._runners.call({index: methodcaller("set_rng", self._rngs[str(index)]) for index in ready})
        if progress := state.get("progress"):
            keys = [*self.counts, *progress.keys() & {UPDATES}]  # `position` must not fall if `input` goes
            self.counts = {key: progress.get(key, 0) for key in keys}
            self._recent.clear()
            self._is_restored = True
            self.stage = min(state.get("stage", 0), self._settings.last_stage)
            if self.opponents:
                self.opponents.set_state(state.get("self_play", {}))

    def _left_over(self, state: Mapping[str, Any]) -> Rollout | None:
        """The rollout in a state that was counted, but not yet learned from."""
        if not (left := state.get("unlearned")):
            return None
        fixed = set(map(module_id, self._settings.fixed_groups))  # a group that learned may be fixed now
        streams = {name: stream for name, stream in left["streams"].items() if name not in fixed}
        return Rollout(streams, [], left["steps"], version=left["version"])

    def _sample(self, meanwhile: Callable[[], None] = lambda: None) -> None:
        """Counts a new batch, and adds it to what awaits learning."""
        received = self._source.next_batch(self.counts[VERSION], self.split, meanwhile)
        self.logged += [each.sample.metrics for each in received]
        parts = [self._unlearned] if self._unlearned else []
        for runner, (rollout, _, rng, _, recorded), is_stale in received:
            self.on_recorded(runner, recorded)
            self._rngs[str(runner)] = rng
            self._count(rollout)
            if is_stale:
                self._dropped += rollout.steps
            elif rollout.steps:
                parts.append(rollout)
        self._unlearned = stitched(parts) if self._is_async else Rollout.join(parts)

    def _count(self, rollout: Rollout) -> None:
        self._recent.add([each for each in (*rollout.failed, *rollout.episodes) if each.stage == self.stage])
        if self.opponents:
            for episode in rollout.episodes:
                self.opponents.record(episode)
        self._earned += rollout.reward
        self.counts[STEPS] += rollout.steps
        self.counts[EPISODES] += len(rollout.episodes)
        if (before := self._unpaid_steps) is not None:
            is_paid = any(stream["reward"].any() for stream in rollout.streams.values())
            self._unpaid_steps = None if is_paid else before + rollout.steps
            if before < QUIET_STEPS <= before + rollout.steps:
                self.note_no_reward()

    def _learn(self) -> None:
        rollout, self._unlearned = self._unlearned, None
        assert rollout is not None
        lag = self.counts[VERSION] - rollout.version
        self._largest_lag = max(self._largest_lag, lag)
        progress = {key: self.counts[key] for key in (STEPS, EPISODES)}
        progress |= {"weights_lag": lag, LAST_STEPS: self.last_steps or 0}
        self._take_results(self._update(Rollout(rollout.streams, [], rollout.steps), progress))

    def _take_results(self, results: Statistics) -> None:
        self.counts[VERSION] += 1
        for name, statistics in results.items():
            skipped = int(statistics.pop("skipped_updates"))
            kept = self.statistics.setdefault(name, {"skipped_updates": 0})
            kept["skipped_updates"] += skipped
            if skipped:
                message = f"Skipped {skipped} of the updates of {name!r}: the loss or its gradient"
                self._log.note("update_skipped", f"{message} was not finite.", group=name, count=skipped)
            self._note_values(name, statistics)
            kept |= statistics

    def _note_values(self, name: str, statistics: dict[str, float]) -> None:
        """Reports values that a learner has found out of range, and again each time that they double."""
        if "impossible_value" not in statistics:
            return
        value, low, high = (statistics.pop(f"{key}_value") for key in ("impossible", "lowest", "highest"))
        if abs(value) > 2 * self._reported_values.get(name, 0):
            self._reported_values[name] = abs(value)
            message = (
                f"The values of {name!r} average {value:.3g}, but its rewards allow only {low:.3g} to "
                f"{high:.3g}, so learning is diverging. Try a lower `lr` or `gamma`."
            )
            self._log.note("values_out_of_range", message, group=name)

"""The training loop's rounds of sampling and learning, and their books."""

import time
from collections import deque
from operator import methodcaller
from typing import Any

from marl.config.settings import Settings
from marl.envs.specs.groups import module_id
from marl.rllib.deployment import Deployment
from marl.sampling.rollout import Episode, Rollout, summarise
from marl.sampling.timing import TimeSplit

STEPS, EPISODES = "num_env_steps_sampled_lifetime", "num_episodes_lifetime"
VERSION = "weights_version"  # the rounds of learning behind the weights


class SyncLoop:
    """Where learning overlaps sampling, a round still ends with both done.

    So which weights sampled what never depends on timing, and nothing runs between calls to `train`.
    """

    def __init__(self, settings: Settings, deployment: Deployment, metrics: Any, fragments: int) -> None:
        """A round samples `fragments` times from each env."""
        self._settings, self._deployment, self._metrics = settings, deployment, metrics
        self._fragments = fragments
        self.counts = {STEPS: 0, EPISODES: 0, VERSION: 0}
        self._rng: dict[str, Any] = {}  # each runner's, after its latest rollout
        self._recent: deque[Episode] = deque(maxlen=settings.metrics_num_episodes_for_smoothing)
        self._unlearned: Rollout | None = None
        self.begin_iteration()

    def begin_iteration(self) -> None:
        self.split, self._earned, self._steps_before = TimeSplit(), 0.0, self.counts[STEPS]

    def summary(self) -> dict[str, Any]:
        pace = self._earned / max(self.counts[STEPS] - self._steps_before, 1)  # for endless episodes
        own = {"reward_per_step": pace, "cpu_seconds": self.split.cpu_seconds}
        return summarise(self._recent) | self.counts | own

    def play(self) -> None:
        if not self._settings.overlaps:
            self._sample_round(learning=False)
            with self.split.timing("learner"):
                self._learn()
            return
        if self._unlearned is None:
            self._sample_round(learning=False)
        self._sample_round(learning=True)

    def get_state(self) -> dict[str, Any]:
        state: dict[str, Any] = {"progress": dict(self.counts), "runner_random": dict(self._rng)}
        if left := self._unlearned:
            state["unlearned"] = {"streams": left.streams, "steps": left.steps, "version": left.version}
        return state

    def set_state(self, state: dict[str, Any]) -> None:
        runners = self._deployment.runners
        self._rng = saved = dict(state.get("runner_random", {}))
        ready = [index for index in runners.ready() if str(index) in saved]
        runners.call({index: methodcaller("set_rng", saved[str(index)]) for index in ready})
        self._unlearned = None
        if left := state.get("unlearned"):
            fixed = set(map(module_id, self._settings.fixed_groups))  # a group that learned may be fixed now
            streams = {name: stream for name, stream in left["streams"].items() if name not in fixed}
            self._unlearned = Rollout(streams, [], left["steps"], version=left["version"])
        if progress := state.get("progress"):
            self.counts = {key: progress[key] for key in self.counts}
            self._recent.clear()

    def _sample_round(self, learning: bool) -> None:
        self._sample(learning)
        for _ in range(self._fragments - 1):
            self._sample(learning=False)

    def _sample(self, learning: bool) -> None:
        """From the runners that are up. They make up for any that is not, so that a batch keeps its size."""
        runners, settings, learning_s = self._deployment.runners, self._settings, 0.0

        def meanwhile() -> None:
            nonlocal learning_s
            if learning and self._unlearned:
                self._learn()
                learning_s = time.perf_counter() - start

        answers: dict[int, Any] = {}
        while not answers:
            ready = runners.ready(patient=False)
            length = settings.rollout_fragment_length or -(
                -settings.fragment_length * runners.size // len(ready)
            )
            start = time.perf_counter()
            with self._metrics.log_time(("timers", "env_runner_sampling_timer")):
                answers = runners.call(dict.fromkeys(ready, methodcaller("collect", length)), None, meanwhile)
        parts = [rollout for rollout, _, _ in answers.values()]
        self._rng |= {str(index): rng for index, (_, _, rng) in answers.items()}
        self._metrics.aggregate([metrics for _, metrics, _ in answers.values()], key="env_runners")
        for part in parts:
            self._count(part)
        self._unlearned = Rollout.join([self._unlearned, *parts] if self._unlearned else parts)
        seconds = [part.seconds for part in parts]
        self.split.add_round(
            seconds, runners.size * runners.is_remote, time.perf_counter() - start, learning_s
        )

    def _count(self, rollout: Rollout) -> None:
        self._recent.extend(rollout.episodes)
        self._earned += rollout.reward
        self.counts[STEPS] += rollout.steps
        self.counts[EPISODES] += len(rollout.episodes)
        log = self._metrics.log_value
        log(
            ("env_runners", STEPS), rollout.steps, reduce="lifetime_sum"
        )  # tells RLlib when to end an iteration
        log(("env_runners", "num_env_steps_sampled"), rollout.steps, reduce="sum")
        log(("env_runners", "num_episodes"), len(rollout.episodes), reduce="sum")

    def _learn(self) -> None:
        rollout, self._unlearned, metrics = self._unlearned, None, self._metrics
        assert rollout is not None
        lag = self.counts[VERSION] - rollout.version
        metrics.log_value(("env_runners", "weights_lag"), lag, reduce="max")
        with metrics.log_time(("timers", "learner_update_timer")):
            batch = Rollout(rollout.streams, [], rollout.steps)
            progress = {STEPS: self.counts[STEPS], EPISODES: self.counts[EPISODES], "weights_lag": lag}
            results = self._deployment.learners.update(batch, progress)
        self.counts[VERSION] += 1
        for name, statistics in results.items():
            skipped = int(statistics.pop("skipped_updates"))
            metrics.log_value(("learners", name, "skipped_updates"), skipped, reduce="sum")
            if skipped:
                message = (
                    f"Skipped {skipped} of the updates of {name!r}: the loss or its gradient was not finite."
                )
                self._deployment.event_log.note("update_skipped", message, group=name, count=skipped)
        metrics.log_dict(results, key="learners", window=1)

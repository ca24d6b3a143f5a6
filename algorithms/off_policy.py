"""The learner of the algorithms that reuse their samples."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from marl.algorithms.replay import EpisodeReplay, Replay, check_memory, least_row_bytes
from marl.algorithms.replay_snapshot import ColumnSnapshot, PiecesSnapshot
from marl.config.algorithm_settings import ReplaySettings
from marl.errors import ConfigError
from marl.learning.compiling.tracing import Number, is_tracing
from marl.learning.learner import GATHERED_BYTES, Components, Layouts, State, TeamLearner, is_wanted, split
from marl.processes.signals import uninterrupted
from marl.sampling.batch import Batch, columns
from marl.schema.values import scheduled
from marl.training.loop import EPISODES


class OffPolicyLearner(TeamLearner):
    """Adds each rollout to its group's replay, and trains on windows sampled from that."""

    settings: ReplaySettings
    settings_base = ReplaySettings
    adam_epsilon = 1e-8  # where rewards are rare, gradients are too small for the usual one

    def build(self) -> None:
        super().build()
        sharing = Counter(each.node for each in self.spec.plan.processes if each.demand.learns)
        sizes = [least_row_bytes(each.group, each.actor.memory_size) for each in self.module.values()]
        check_memory(self.settings, sizes, max(sharing.values()))
        self._replays = {name: self._new_replay(name) for name in self.module.keys()}  # noqa: SIM118
        # By key, group and column.
        self._snapshots: dict[str, dict[str, dict[str, ColumnSnapshot | PiecesSnapshot]]] = {}
        # In sampled env steps: when replay began, how far updates have caught up, when targets last moved.
        self._clocks = {name: {"began": 0.0, "trained": 0.0, "targets": 0.0} for name in self._replays}

    def learn(self, name: str, stream: Batch[np.ndarray]) -> None:
        settings, env_steps = self.settings, self.env_steps
        module, replay, clock = self.module[name], self._replays[name], self._clocks[name]
        module.objective.is_offline = False
        self.statistics |= module.objective.begin_round(module.actor, env_steps)
        if not len(replay):  # at the start, and for a learner that was lost
            clock["began"] = clock["trained"] = max(0, env_steps - int(stream["acted"].any(1).sum()))
        with uninterrupted():  # the checkpoint that follows a Ctrl-C must not hold half a row
            if isinstance(replay, EpisodeReplay) and self.timesteps.get(EPISODES):
                replay.episode_length = env_steps / self.timesteps[EPISODES]
            replay.add(stream)
            module.objective.update_normalizers(module.actor, self.tensors(stream))
        self.statistics |= {"replay_rows": len(replay), "reuse": 0, "gamma": module.objective.gamma}

        warming_up = env_steps - clock["began"] < settings.num_steps_sampled_before_learning_starts
        if warming_up or len(replay) < settings.window:
            clock["trained"] = env_steps
            module.objective.reset_copies()  # they need the normalisers too
            return

        # As many updates as replay `training_intensity` steps for each one sampled.
        length = settings.unroll_length
        count, steps_per_update = self._batch_plan(env_steps)
        updates = int((env_steps - clock["trained"]) / steps_per_update + 1e-9)
        self.statistics["reuse"] = (
            updates * self.peers * count * length / max(stream["acted"].any(1).sum(), 1)
        )
        every, tau = settings.target_interval, scheduled(settings.target_step, env_steps)
        for batch in self._batches(name, count, updates):
            clock["trained"] += steps_per_update
            if targets_move := clock["trained"] - clock["targets"] >= every:
                clock["targets"] = clock["trained"]
            averaging = module.objective.averaging_rate(clock["trained"] / steps_per_update)
            self.run_update(name, batch, tau * targets_move, averaging)

    def recorded_clock(self, updates: int) -> int:
        return int(updates * self._batch_plan(0)[1])

    def learn_recorded(self, name: str, done: int, updates: int) -> None:
        settings, module = self.settings, self.module[name]
        module.objective.is_offline = True
        self.statistics |= module.objective.begin_round(module.actor, self.env_steps)
        self.statistics.pop("epsilon", None)  # nobody explores
        if not done:
            module.objective.reset_copies()  # they need the normalisers too
        every, tau = settings.target_interval, scheduled(settings.target_step, self.env_steps)
        batches = self._batches(name, self._batch_plan(self.env_steps)[0], updates, only_recorded=True)
        for update, batch in enumerate(batches, done + 1):
            before, now = self.recorded_clock(update - 1), self.recorded_clock(update)
            targets_move = not every or now // every > before // every
            self.eager_update(name, batch, tau * targets_move, module.objective.averaging_rate(update))
            if settings.conservative_coeff and "conservative_loss" not in self.statistics:
                raise ConfigError(
                    f"{type(module.objective).__name__}.loss reports no conservative_loss, so it would "
                    "ignore conservative_coeff. Set conservative_coeff=0, or remove `input`."
                )

    def eager_update(self, name: str, batch: Batch[Tensor], *rates: Number) -> None:
        """The gradient step, and then the value offset, the averaged actor and the target networks."""
        module, (tau, averaging) = self.module[name], rates
        self.optimizer_step(name, batch)
        td_error = self.mean_over_learners(torch.as_tensor(self.statistics.pop("td_error", 0.0)))
        module.objective.after_update(module.actor, td_error, averaging)
        if is_tracing() or tau:
            module.objective.update_targets(tau)

    def last_steps(self) -> int | None:
        # A batch size that is still changing will not last until the run stops.
        sizes = self.settings.train_batch_size_per_learner
        return None if isinstance(sizes, list) and self.env_steps < sizes[-1][0] else super().last_steps()

    def get_state(
        self,
        components: Components = None,
        *,
        not_components: Components = None,
        inference_only: bool = False,
    ) -> State:
        state = super().get_state(components, not_components=not_components, inference_only=inference_only)
        if is_wanted("replay", components, not_components):
            state["replay"] = {name: replay.contents() for name, replay in self._replays.items()}
            state["clocks"] = {name: dict(clock) for name, clock in self._clocks.items()}
        return state

    def snapshot(self, key: str) -> tuple[State, Layouts]:
        state = self.get_state(not_components="replay")
        state["clocks"] = {name: dict(clock) for name, clock in self._clocks.items()}
        self._snapshots[key] = held = {name: replay.snapshot() for name, replay in self._replays.items()}
        layouts = {
            group: {name: (column.shape, column.dtype) for name, column in each.items()}
            for group, each in held.items()
        }
        return state, layouts

    def read_snapshot(self, key: str, group: str, column: str) -> np.ndarray | None:
        return self._snapshots[key][group][column].read()

    def drop_snapshot(self, key: str) -> None:
        self._snapshots.pop(key, None)

    def drop_replay(self) -> bool:
        self._replays = {name: self._new_replay(name) for name in self._replays}
        return True

    def set_state(self, state: State) -> None:
        super().set_state(state)
        for name, contents in self._trained_groups(state, "replay").items():
            self._replays[name] = self._new_replay(name)
            if contents:
                self._replays[name].add(contents)
            self._clocks[name] = dict(state["clocks"][name])

    def _batch_plan(self, env_steps: int) -> tuple[int, float]:
        """The windows in a batch, and the sampled env steps that one update is worth."""
        settings, length = self.settings, self.settings.unroll_length
        count = max(int(scheduled(settings.train_batch_size_per_learner, env_steps)) // length, 1)
        return count, self.peers * count * length / settings.training_intensity

    def _windows(self, name: str, count: int, only_recorded: bool) -> Batch[np.ndarray]:
        """Windows of the replay. With `input`, some come from that, and are marked as `recorded`."""
        settings, window = self.settings, self.settings.window
        if name not in self.recorded:
            return self._replays[name].sample(count, window, self.rng)
        chosen = self.rng.random(count) < (1 if only_recorded else settings.input_share)
        rows = recorded = self.recorded[name].sample(
            int(chosen.sum()), window, self.rng, settings.unroll_length
        )
        if not only_recorded:
            rows = self._replays[name].sample(count, window, self.rng)
            if own := sorted(rows.keys() - recorded.keys() - {"skip"}):
                raise ConfigError(
                    f"The policy stores a column {own[0]!r}, which `input` lacks. Remove `input`."
                )
            for key, column in columns(recorded).items():
                columns(rows)[key][chosen] = column
        return rows | {"recorded": chosen[:, None, None].repeat(window, 1)}

    def _batches(
        self, name: str, count: int, updates: int, only_recorded: bool = False
    ) -> Iterator[Batch[Tensor]]:
        replay, objective, window = self._replays[name], self.module[name].objective, self.settings.window
        row_bytes = self.recorded[name].row_bytes if only_recorded else replay.row_bytes
        at_once = max(1, GATHERED_BYTES // (self.peers * count * window * row_bytes))
        for done in range(0, updates, at_once):
            rows = self._windows(name, self.peers * count * min(at_once, updates - done), only_recorded)
            if not rows["waited"].any():
                del rows["waited"]  # which spares the loss that part
            yield from split(self.tensors(objective.complete(rows, self.rng)), count)[self.rank :: self.peers]

    def _new_replay(self, name: str) -> Replay:
        settings = self.settings
        kind = EpisodeReplay if settings.replay_capacity_unit == "episodes" else Replay
        return kind(
            settings.replay_capacity, settings.replay_memory_mb, settings.window, self.module[name].group
        )

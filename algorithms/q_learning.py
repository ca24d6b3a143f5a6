"""QMIX, VDN and DQN: one Q-learner with three mixers."""

from collections.abc import Iterator

import numpy as np
from ray.rllib.utils.typing import StateDict
from torch import Tensor

from marl.algorithms.module import GroupModule
from marl.algorithms.nn.actors import QActor
from marl.algorithms.nn.mixers import Mixer, MonotonicMixer, SumMixer
from marl.algorithms.objectives.q_learning import QObjective
from marl.algorithms.replay import EpisodeReplay, Replay
from marl.cluster.compat import Components
from marl.config.algorithm_settings import DQNSettings, QMIXSettings, QSettings
from marl.processes.signals import uninterrupted
from marl.rllib.algorithm import TeamAlgorithm
from marl.rllib.config import TeamConfig
from marl.rllib.learner import GATHERED_BYTES, TeamLearner, split
from marl.sampling.batch import Batch
from marl.schema.values import scheduled
from marl.training.sync_loop import EPISODES


class QLearner(TeamLearner):
    """Adds each rollout to its group's replay, and trains on windows sampled from that."""

    settings: QSettings
    adam_epsilon = 1e-8  # where rewards are rare, gradients are too small for the usual one

    def build(self) -> None:
        super().build()
        self._replays = {name: self._new_replay() for name in self.module.keys()}  # noqa: SIM118
        # In sampled env steps: when replay began, how far updates have caught up, when targets last moved.
        self._clocks = {name: {"began": 0.0, "trained": 0.0, "targets": 0.0} for name in self._replays}

    def learn(self, name: str, stream: Batch[np.ndarray]) -> None:
        settings, env_steps = self.settings, self.env_steps
        module, replay, clock = self.module[name], self._replays[name], self._clocks[name]
        if not len(replay):  # at the start, and for a learner that was lost
            clock["began"] = clock["trained"] = max(0, env_steps - int(stream["acted"].any(1).sum()))
        with uninterrupted():  # the checkpoint that follows a Ctrl-C must not hold half a row
            if isinstance(replay, EpisodeReplay) and self.timesteps.get(EPISODES):
                replay.episode_length = env_steps / self.timesteps[EPISODES]
            replay.add(stream)
            module.objective.update_normalizers(module.actor, self.tensors(stream))
        self.statistics |= {"epsilon": scheduled(settings.epsilon, env_steps), "replay_rows": len(replay)}

        warming_up = env_steps - clock["began"] < settings.num_steps_sampled_before_learning_starts
        if warming_up or len(replay) < settings.window:
            clock["trained"] = env_steps
            module.objective.update_targets(module.actor, tau=1)  # they need the normalisers too
            return

        # As many updates as replay `training_intensity` steps for each one sampled.
        length = settings.window - settings.n_step
        count = settings.train_batch_size_per_learner // length  # of windows in a batch
        steps_per_update = self.peers * count * length / settings.training_intensity
        updates = int((env_steps - clock["trained"]) / steps_per_update + 1e-9)
        for batch in self._batches(replay, count, updates):
            self.optimizer_step(name, batch)
            clock["trained"] += steps_per_update
            if clock["trained"] - clock["targets"] >= settings.target_network_update_freq:
                module.objective.update_targets(module.actor, settings.tau)
                clock["targets"] = clock["trained"]

    def get_state(
        self, components: Components = None, *, not_components: Components = None, **options: object
    ) -> StateDict:
        state = super().get_state(components, not_components=not_components, **options)
        if self._is_wanted("replay", components, not_components):
            state["replay"] = {name: replay.contents() for name, replay in self._replays.items()}
            state["clocks"] = {name: dict(clock) for name, clock in self._clocks.items()}
        return state

    def set_state(self, state: StateDict) -> None:
        super().set_state(state)
        for name, contents in self._trained_groups(state, "replay").items():
            self._replays[name] = self._new_replay()
            if contents:
                self._replays[name].add(contents)
            self._clocks[name] = dict(state["clocks"][name])

    def _batches(self, replay: Replay, count: int, updates: int) -> Iterator[Batch[Tensor]]:
        window = self.settings.window
        at_once = max(1, GATHERED_BYTES // (self.peers * count * window * replay.row_bytes))
        for done in range(0, updates, at_once):
            rows = replay.sample(self.peers * count * min(at_once, updates - done), window, self.rng)
            yield from split(self.tensors(rows), count)[self.rank :: self.peers]

    def _new_replay(self) -> Replay:
        settings = self.settings
        kind = EpisodeReplay if settings.replay_capacity_unit == "episodes" else Replay
        return kind(settings.replay_capacity, settings.replay_memory_mb, least=settings.window)


class DQNModule(GroupModule):
    """A Q-network whose values are not mixed."""

    def build_actor(self) -> QActor:
        settings = self.settings
        return QActor(self.group, settings.architecture(), settings.epsilon, settings.temperature)

    def build_objective(self) -> QObjective:
        assert isinstance(self.actor, QActor)
        return QObjective(self.actor, self.group, self.build_mixer(), self.settings)

    def build_mixer(self) -> Mixer:
        """A new mixer of the agents' values."""
        return Mixer()


class VDNModule(DQNModule):
    """A Q-network whose values are summed."""

    def build_mixer(self) -> Mixer:
        return SumMixer()


class QMIXModule(DQNModule):
    """A Q-network with the mixer that the `mixer` setting names."""

    def build_mixer(self) -> Mixer:
        if self.settings.mixer == "qmix":
            return MonotonicMixer(self.group, self.settings.architecture())
        return SumMixer() if self.settings.mixer else Mixer()


class DQNConfig(TeamConfig):
    """DQN's AlgorithmConfig."""

    settings_class = DQNSettings
    module_class, default_learner = DQNModule, QLearner


class VDNConfig(TeamConfig):
    """VDN's AlgorithmConfig."""

    settings_class = QSettings
    module_class, default_learner = VDNModule, QLearner


class QMIXConfig(TeamConfig):
    """QMIX's AlgorithmConfig."""

    settings_class = QMIXSettings
    module_class, default_learner = QMIXModule, QLearner


class DQN(TeamAlgorithm, name="dqn", config=DQNConfig):
    """Independent Q-learning: each agent fits its own value to the group's reward."""


class VDN(TeamAlgorithm, name="vdn", config=VDNConfig):
    """The group's value is the sum of its agents'."""


class QMIX(TeamAlgorithm, name="qmix", config=QMIXConfig):
    """The group's value is a monotonic mix of its agents', steered by the global state."""

    _settings: QMIXSettings

    @property
    def uses_state(self) -> bool:
        return self._settings.mixer == "qmix"

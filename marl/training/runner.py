"""The runner that training uses: it finds the env by its settings, and acts with the algorithm's networks."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from marl.cluster import creators
from marl.cluster.shipping import Folders
from marl.devices.assignment import DeviceAssignment
from marl.devices.context import Context
from marl.envs.registry import find_python
from marl.envs.specs.frames import seen_entries
from marl.envs.specs.groups import Team
from marl.envs.specs.options import EnvOptions
from marl.envs.specs.preprocessing import Perceiving, processed_team
from marl.envs.vector.pool import EnvPool
from marl.envs.vector.process_worker import ForeignEnv, ProcessOptions
from marl.envs.vector.worker import WorkerOptions
from marl.errors import ConfigError
from marl.learning.learner import seed_process
from marl.learning.parts import Modules, Parts
from marl.learning.recorded_streams import Streams, streams_of
from marl.recordings.format import Columns, Header
from marl.sampling import opponents
from marl.sampling.acting import Policy, TeamActor
from marl.sampling.opponents import Weights
from marl.sampling.runner import Runner
from marl.sampling.spec import RunnerSpec
from marl.training.perception import PerceptionReport, RunnerPerception

logger = logging.getLogger("marl")
EVALUATION_SEEDS = 1_000_000  # added to an evaluation runner's seed, as in RLlib


class PolicyRunner(Runner):
    """A Runner whose actors are built from an algorithm's `parts`."""

    def __init__(
        self,
        *,
        spec: RunnerSpec,
        index: int,
        assignment: DeviceAssignment,
        parts: Parts,
        folders: Folders,
        node_is_full: Callable[[], bool] = lambda: False,  # only a remote runner can be recycled for that
    ) -> None:
        seed_process(spec.settings.seed, index + EVALUATION_SEEDS * spec.in_evaluation)
        Runner.__init__(self, spec, index, assignment, node_is_full)
        self.module, self._parts, self._folders = Modules(), parts, folders
        self.perception: RunnerPerception | None = None
        self._env_arguments = creators.EnvArguments.of(self.settings)

    def take_progress(self) -> tuple[int, int, str, bool]:
        """The steps and episodes since the last call, any reason to recycle it, and `awaits_restart`."""
        steps, episodes, self._steps, self._episodes = self._steps, self._episodes, 0, 0
        return (
            steps,
            episodes,
            self._monitor.recycle_reason if steps else "",
            steps > 0 and self.awaits_restart,
        )

    def perception_report(self) -> PerceptionReport | None:
        """What the model of `perception` has been given and has cost, for `marl check`."""
        return self.perception.report() if self.perception else None

    def perceive(self, episodes: Sequence[Columns], team: Team) -> Streams:
        """The streams of recorded episodes, whose frames go through this runner's `perception`."""
        if self._stream:  # its thread uses the model too
            self._stream.pause()
        with self._calling_envs():
            return streams_of(episodes, team, self.settings, self.perception)

    def _without_envs(self, recorded: Header) -> Team:
        options = self.settings.env_options()
        if self.settings.perception:
            self._load_perception(self.spec.env_contexts(self.assignment, self.worker_index, False)[0])
            team = self._perceiving_team(recorded.team, recorded.observation_spaces(), options)
        else:
            team = processed_team(recorded.team, options)
        with self._monitor.state_guard.for_trainer():
            self.module = self.module or self._build_modules(team)
        return team

    def _build_modules(self, team: Team) -> Modules:
        return self._parts.build_modules(team, self.settings, inference_only=True)

    def _worker_options(self) -> WorkerOptions:
        settings, arguments, folders = self.settings, self._env_arguments, self._folders
        if settings.env is None:
            raise ConfigError("This needs an `env`, and the run has none. Name one, as in env=cue-matching.")
        if settings.stepping != "processes":
            create = creators.unpack(settings.env, self.spec.creator)
            return WorkerOptions(lambda here: create(arguments(here)))
        name, foreign, packed = str(settings.env), None, self.spec.creator
        if settings.env_python:
            python = find_python(settings.env_python, [folders.working, *folders.imports])
            foreign = ForeignEnv(python, folders.all, name, arguments)
        elif self.spec.assignment:  # the trainer packs the creator only for remote runners
            packed = creators.pack(settings.env, folders.all)
        build = partial(creators.build_env, name, packed, arguments)
        return ProcessOptions(build, foreign=foreign)

    def _load_perception(self, here: Context) -> None:
        with self._monitor.state_guard.for_trainer():
            self.perception = self.perception or RunnerPerception(self.settings, here, self._monitor)

    def _perceive(self, envs: EnvPool, options: EnvOptions) -> None:
        envs.preprocess(
            self._perceiving_team(envs.raw_team, envs.observation_spaces, options), self.perception
        )

    def _perceiving_team(self, raw: Team, observed: Sequence[Any], options: EnvOptions) -> Team:
        settings, model = self.settings, self.perception
        assert model and settings.perception
        entries = seen_entries(raw, observed, settings.perception)
        team = processed_team(raw, options, Perceiving(entries, model.feature_shape, settings.fine_tunes))
        if settings.fine_tunes and len(learning := opponents.learning_groups(team, settings)) > 1:
            raise ConfigError(
                f"perception.fine_tune trains one model, so only one group may learn, not "
                f"{' and '.join(each.name for each in learning)}. Join them in `groups`, or remove fine_tune."
            )
        return team

    def _build_actor(self, team: Team, seed: int) -> TeamActor:
        settings = self.settings
        device = self.assignment.assign("policy", settings.devices.policy)
        if not self.module:
            if settings.network.conv_filters and not team.has_pictures and self.worker_index <= 1:
                logger.warning("model_config.conv_filters has no effect: the env shows no image and no grid.")
            self.module = self._build_modules(team)
        learning = {name: module.to(device).actor for name, module in self.module.items()}
        fixed = {}
        for name, saved in self.spec.policies.items():
            opponents.check_fits(saved, team.group(name))
            fixed[name] = self._parts.module.restore_actor(
                saved, settings.network.encoder, self._parts.actor
            ).to(device)
        return TeamActor(team, learning, fixed, seed)

    def _load_weights(self, weights: Weights) -> None:
        self.module.set_state(weights)
        if self.perception:
            self.perception.take_weights(weights)

    def _actor_with(self, group: str, weights: Mapping[str, np.ndarray]) -> Policy:
        return self.module[group].actor_with(weights)

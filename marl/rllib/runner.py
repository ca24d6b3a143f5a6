"""A Runner as RLlib's EnvRunner: its RLModules, callbacks and metrics, and its side of a remote call."""

import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial

import gymnasium
import numpy as np
import ray
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.callbacks.utils import make_callback
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModule
from ray.rllib.env.env_runner import EnvRunner
from ray.rllib.utils import force_list
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger

from marl.cluster import compat, creators
from marl.cluster.failure import attempt
from marl.cluster.process_setup import folders_of, set_up_process
from marl.cluster.remote_runners import Reply
from marl.cluster.startup import node_is_full
from marl.envs.registry import find_python
from marl.envs.specs.groups import Team
from marl.envs.vector.process_worker import ForeignEnv, ProcessOptions
from marl.envs.vector.worker import EnvWorker, WorkerOptions
from marl.errors import ConfigError
from marl.perception import callers
from marl.processes import events
from marl.rllib.module_spec import module_spec
from marl.sampling import opponents
from marl.sampling.acting import Policy, TeamActor
from marl.sampling.opponents import Weights
from marl.sampling.rollout import Episode, summarise
from marl.sampling.runner import EPISODE_EVENTS, PolicyState, Runner, SharedState
from marl.sampling.spec import RunnerSpec

logger = logging.getLogger("marl")


class ArrayEnvRunner(Runner, EnvRunner):
    """The EnvRunner of marl's algorithms. Its spec travels as EnvRunnerGroup's `env_creator`."""

    def __init__(
        self, *, config: AlgorithmConfig, env_creator: RunnerSpec, worker_index: int, **_: object
    ) -> None:
        spec, self._process = env_creator, ExitStack()
        # First of all: CUDA reads its variable once, and seeding may start it.
        assignment = spec.assignment or self._process.enter_context(
            set_up_process(spec.settings, folders_of(config), spec.plan, spec.role, worker_index)
        )
        with compat.seeding_only():
            EnvRunner.__init__(self, config=config, worker_index=worker_index)
        Runner.__init__(self, spec, worker_index, assignment, node_is_full)
        self._env_arguments = creators.EnvArguments.of(self.settings)
        # It goes on during an evaluation, whose results must not get what it logs.
        self._streamed_metrics = MetricsLogger(stats_cls_lookup=config.stats_cls_lookup)
        self.module: MultiRLModule = None
        self._user_callbacks = [kind() for kind in force_list(config.callbacks_class)]

    def make_env(self) -> None:
        """Builds the envs anew, from any `env_config` that a callback has put in this runner's config."""
        changed, team = dict(self.config.env_config), self.team
        own = "the run's own" if changed == self.settings.env_config else "its changed"
        self._env_arguments = creators.EnvArguments.of(
            self.settings.model_copy(update={"env_config": changed})
        )
        self.build_envs(callers.model_server, [*self._salt[:1], self._version])
        if self.team != team:
            raise ConfigError(
                f"make_env() has changed the agents or spaces.\n  Before: {team.describe()}\n"
                f"  Now:    {self.team.describe()}"
            )
        events.report(
            "env_rebuilt",
            f"Runner {self.worker_index} has built its envs anew, from {own} env_config. A change is lost "
            "when a runner restarts or a run resumes; a `curriculum` would last.",
            runner=self.worker_index,
        )

    def location(self) -> tuple[str, str]:
        """Its Ray node, and its CUDA_VISIBLE_DEVICES."""
        return ray.get_runtime_context().get_node_id(), self.assignment.visible

    def reply(self, function: Callable[[Runner], object], shared: SharedState) -> Reply:
        """The function's result, for the trainer. An exception is returned, so that it keeps its type."""
        self._steps = self._episodes = 0
        value: object = attempt(self.take_shared, shared) or attempt(function, self)
        training = self._steps > 0 and False in self._samplers
        held_up = training and self._sampler(evaluation=False).held_up
        recycle_reason = self._monitor.recycle_reason if self._steps else ""
        return Reply(
            value, events.drain(), self._steps, self._episodes, recycle_reason, held_up, self.models()
        )

    def apply(self, func: Callable[..., object], *arguments: object, **keywords: object) -> object:
        """The function's result, or its Failure. RLlib's own would end the process on an exception."""
        return attempt(func, self, *arguments, **keywords)

    def get_spaces(self) -> dict[str, tuple[gymnasium.Space, gymnasium.Space]]:
        """The padded observation and action spaces of each group that learns."""
        return {name: (each.observation_space, each.action_space) for name, each in self.module.items()}

    def get_metrics(self, streamed: bool = False) -> Mapping[str, object]:
        with self._lock:
            return (self._streamed_metrics if streamed else self.metrics).reduce()

    def get_state(self, *_: object, **__: object) -> PolicyState:
        """The acting weights, and the run's env steps."""
        steps = self.num_env_steps_sampled_lifetime
        return {"rl_module": self.module.get_state(), "num_env_steps_sampled_lifetime": steps}

    def assert_healthy(self) -> None:
        """Fails if the envs are not built."""
        assert self._samplers, "this runner has no envs"

    def stop(self) -> None:
        super().stop()
        self._process.close()

    def _worker_options(self) -> WorkerOptions:
        settings, arguments, folders = self.settings, self._env_arguments, folders_of(self.config)
        if settings.stepping != "processes":
            create = creators.unpack(settings.env, self.spec.creator)
            return WorkerOptions(lambda here: create(arguments(here)))
        name, foreign, packed = str(settings.env), None, self.spec.creator
        if settings.env_python:
            python = find_python(settings.env_python, [folders.working, *folders.imports])
            foreign = ForeignEnv(python, folders.all, name, arguments)
        elif self.spec.assignment:  # the trainer has packed it for remote runners alone
            packed = creators.pack(settings.env, folders.all)
        build = partial(creators.build_env, name, packed, arguments)
        return ProcessOptions(build, env_options=settings.env_options(), foreign=foreign)

    def _build_actor(self, team: Team, seed: int) -> TeamActor:
        settings, module_class = self.settings, self.config.module_class
        device = self.assignment.assign("policy", settings.devices.policy)
        if self.module is None:
            if settings.network.conv_filters and not team.has_pictures and self.worker_index <= 1:
                logger.warning("model_config.conv_filters has no effect: the env shows no image and no grid.")
            self.module = module_spec(self.config, team, settings, inference_only=True).build()
        learning = {name: module.to(device).actor for name, module in self.module.items()}
        fixed = {}
        for name, saved in self.spec.policies.items():
            opponents.check_fits(saved, team.group(name))
            fixed[name] = module_class.restore_actor(
                saved, settings.network.encoder, self.config.parts.policy
            ).to(device)
        return TeamActor(team, learning, fixed, seed)

    def _load_weights(self, weights: Weights) -> None:
        self.module.set_state(weights)

    def _actor_with(self, group: str, weights: Mapping[str, np.ndarray]) -> Policy:
        return self.module[group].actor_with(weights)

    def _listens(self, event: str) -> bool:
        unchanged = getattr(RLlibCallback, event)
        overridden = any(getattr(type(each), event) is not unchanged for each in self._user_callbacks)
        return overridden or bool(getattr(self.config, f"callbacks_{event}"))

    def _call_back(self, event: str, streamed: bool = False, **keywords: object) -> None:
        keywords |= {
            "env_runner": self,
            "metrics_logger": self._streamed_metrics if streamed else self.metrics,
        }
        if event in EPISODE_EVENTS:
            keywords["rl_module"] = self.module
        functions = getattr(self.config, f"callbacks_{event}")
        with self._lock:
            self._monitor.timed(event, make_callback)(event, self._user_callbacks, functions, kwargs=keywords)

    def _announce(self, worker: EnvWorker) -> None:
        argument = self._env_arguments(worker.context)
        self._call_back("on_environment_created", env=worker.user_env, env_context=argument)

    def _log_episodes(self, episodes: list[Episode]) -> None:
        for name, value in summarise(episodes).items():
            if episodes and not isinstance(value, dict):
                self.metrics.log_value(name, value, window=1)

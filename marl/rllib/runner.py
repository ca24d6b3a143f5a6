"""A Runner as RLlib's EnvRunner: its RLModules, callbacks and metrics, and its side of a remote call."""

import copy
import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack

import gymnasium
import ray
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.callbacks.utils import make_callback
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModule
from ray.rllib.env.env_context import EnvContext
from ray.rllib.env.env_runner import EnvRunner
from ray.rllib.utils import force_list

from marl.cluster import creators
from marl.cluster.failure import attempt
from marl.cluster.process_setup import folders_of, set_up_process
from marl.cluster.remote_runners import Reply
from marl.cluster.startup import node_is_full
from marl.config.settings import Settings
from marl.devices.context import Context
from marl.envs.specs.groups import Team
from marl.envs.vector.worker import EnvWorker
from marl.processes import events
from marl.rllib.module_spec import module_spec
from marl.sampling import opponents
from marl.sampling.acting import TeamActor
from marl.sampling.rollout import Episode, summarise
from marl.sampling.runner import EPISODE_EVENTS, PolicyState, Runner, SharedState, Weights
from marl.sampling.spec import RunnerSpec

logger = logging.getLogger("marl")


def env_argument(settings: Settings, here: Context) -> EnvContext:
    """What an env's creator is given: its own copy of `env_config`, and its place."""
    values, runners = settings.env_config, settings.num_env_runners
    if here.evaluation:
        values = values | settings.evaluation_config.env_config
        runners = settings.evaluation_num_env_runners or runners
    return EnvContext(copy.deepcopy(values), here.runner_index, here.env_index, num_workers=runners)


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
        EnvRunner.__init__(self, config=config, worker_index=worker_index)
        Runner.__init__(self, spec, worker_index, assignment, node_is_full)
        self.module: MultiRLModule = None
        self._user_callbacks = [kind() for kind in force_list(config.callbacks_class)]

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
        return Reply(value, events.drain(), self._steps, self._episodes, recycle_reason, held_up)

    def apply(self, func: Callable[..., object], *arguments: object, **keywords: object) -> object:
        """The function's result, or its Failure. RLlib's own would end the process on an exception."""
        return attempt(func, self, *arguments, **keywords)

    def get_spaces(self) -> dict[str, tuple[gymnasium.Space, gymnasium.Space]]:
        """The padded observation and action spaces of each group that learns."""
        return {name: (each.observation_space, each.action_space) for name, each in self.module.items()}

    def get_metrics(self) -> Mapping[str, object]:
        return self.metrics.reduce()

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

    def _find_creator(self) -> Callable[[Context], object]:
        create = creators.unpack(self.settings.env, self.spec.creator)
        return lambda here: create(env_argument(self.settings, here))

    def _build_actor(self, team: Team, seed: int) -> TeamActor:
        settings, module_class = self.settings, self.config.module_class
        device = self.assignment.assign("policy", settings.devices.policy)
        if self.module is None:
            if settings.network.conv_filters and not team.has_pictures and self.worker_index <= 1:
                logger.warning("model_config.conv_filters has no effect: the env shows no image and no grid.")
            self.module = module_spec(module_class, team, settings, inference_only=True).build()
        learning = {name: module.to(device).actor for name, module in self.module.items()}
        fixed = {}
        for name, saved in self.spec.policies.items():
            opponents.check_fits(saved, team.group(name))
            fixed[name] = module_class.restore_actor(saved, settings.network.encoder).to(device)
        return TeamActor(team, learning, fixed, seed)

    def _load_weights(self, weights: Weights) -> None:
        self.module.set_state(weights)

    def _listens(self, event: str) -> bool:
        unchanged = getattr(RLlibCallback, event)
        overridden = any(getattr(type(each), event) is not unchanged for each in self._user_callbacks)
        return overridden or bool(getattr(self.config, f"callbacks_{event}"))

    def _call_back(self, event: str, **keywords: object) -> None:
        keywords |= {"env_runner": self, "metrics_logger": self.metrics}
        if event in EPISODE_EVENTS:
            keywords["rl_module"] = self.module
        functions = getattr(self.config, f"callbacks_{event}")
        self._monitor.timed(event, make_callback)(event, self._user_callbacks, functions, kwargs=keywords)

    def _announce(self, worker: EnvWorker) -> None:
        argument = env_argument(self.settings, worker.context)
        self._call_back("on_environment_created", env=worker.env, env_context=argument)

    def _log_episodes(self, episodes: list[Episode]) -> None:
        for name, value in summarise(episodes).items():
            if episodes and not isinstance(value, dict):
                self.metrics.log_value(name, value, window=1)

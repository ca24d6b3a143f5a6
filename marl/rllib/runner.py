"""A PolicyRunner as an RLlib EnvRunner, with RLModules, callbacks and a MetricsLogger."""

from collections.abc import Mapping
from typing import Any

import gymnasium
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.callbacks.utils import make_callback
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModule
from ray.rllib.env.env_runner import EnvRunner
from ray.rllib.utils import force_list
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger

from marl.cluster import compat, creators
from marl.envs.specs.groups import Team
from marl.envs.vector.worker import EnvWorker
from marl.errors import ConfigError
from marl.perception import callers
from marl.processes import events
from marl.rllib.module_spec import module_spec
from marl.sampling.rollout import Episode, summarise
from marl.sampling.runner import EPISODE_EVENTS, PolicyState
from marl.training.runner import PolicyRunner


class ArrayEnvRunner(PolicyRunner, EnvRunner):
    """The EnvRunner of marl's algorithms."""

    def __init__(self, *, config: AlgorithmConfig, **arguments: Any) -> None:
        with compat.seeding_only():
            EnvRunner.__init__(self, config=config, worker_index=arguments["index"])
        PolicyRunner.__init__(self, **arguments)
        self.config.in_evaluation = self.spec.in_evaluation
        # Async training goes on during an evaluation, and what it logs must stay out of that one's results.
        self._streamed_metrics = MetricsLogger(stats_cls_lookup=config.stats_cls_lookup)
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

    def _build_modules(self, team: Team) -> MultiRLModule:
        return module_spec(self.config, team, self.settings, inference_only=True).build()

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
        self._call_back("on_environment_created", env=worker.env, env_context=argument)

    def _log_episodes(self, episodes: list[Episode]) -> None:
        for name, value in summarise(episodes).items():
            if episodes and not isinstance(value, dict):
                self.metrics.log_value(name, value, window=1)

"""RLlib's own env runner, under marl's device rules."""

from contextlib import ExitStack
from dataclasses import replace
from typing import ClassVar

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.callbacks.utils import make_callback
from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
from ray.rllib.env.vector.sync_vector_multi_agent_env import SyncVectorMultiAgentEnv

from marl.cluster import creators
from marl.cluster.compat import StockRunnerInternals
from marl.cluster.process_setup import set_up_process
from marl.cluster.shipping import Folders
from marl.devices.assignment import current_assignment
from marl.devices.context import Context
from marl.devices.report import ProcessReport
from marl.envs.vector.launch import open_envs
from marl.envs.vector.worker import WorkerOptions
from marl.errors import ConfigError
from marl.perception import loading
from marl.processes.child_tracker import ChildTracker
from marl.processes.env_vars import variables_set
from marl.rllib.stock.env import StockEnv
from marl.sampling.runner import runner_report
from marl.sampling.spec import RunnerSpec


class StockRunner(StockRunnerInternals, MultiAgentEnvRunner):
    """A runner of StockEnvs. RLlib builds it itself, so its arguments are attributes of a subclass."""

    spec: ClassVar[RunnerSpec]
    folders: ClassVar[Folders]
    expected_groups: ClassVar[set[str] | None]  # None where the user maps agents to policies

    def __init__(self, config: AlgorithmConfig, worker_index: int, **options: object) -> None:
        self._cleanup, self._envs = ExitStack(), ExitStack()
        settings, role = self.spec.settings, "evaluation runner" if config.in_evaluation else "runner"
        trainers = None if worker_index else current_assignment()
        self.assignment = trainers or self._cleanup.enter_context(
            set_up_process(settings, self.folders, self.spec.plan, role, worker_index)
        )
        self._cleanup.enter_context(variables_set(settings.env_vars))
        self._children = ChildTracker(everything=bool(worker_index))
        self._cleanup.callback(self._children.release)
        self._cleanup.callback(loading.end_run, self.spec.log_dir)
        config = config.copy(copy_frozen=False)
        config.num_gpus_per_env_runner = 0  # or RLlib would move the policy to the env's GPU
        super().__init__(config=config, worker_index=worker_index, **options)

    def make_env(self) -> None:
        """Builds the envs, in place of any that it has."""
        self._envs.close()
        contexts = self.spec.env_contexts(self.assignment, self.worker_index, self.config.in_evaluation)
        device = self.assignment.assign("policy", self.spec.settings.devices.policy)
        with ExitStack() as stack, self._children.taking():
            try:
                envs = [self._open(replace(here, num_envs=1), stack) for here in contexts]
                envs[0].look_for_masks()
            except Exception as error:
                self.assignment.explain(error)
                raise
            self.env = SyncVectorMultiAgentEnv([lambda env=env: env for env in envs])
            self._envs = stack.pop_all()
        self.num_envs = len(envs)
        keywords = {"env_runner": self, "metrics_logger": self.metrics, "env": self.env}
        keywords["env_context"] = creators.EnvArguments.of(self.spec.settings)(contexts[0])
        functions = self.config.callbacks_on_environment_created
        make_callback("on_environment_created", self._note_new_envs(device), functions, kwargs=keywords)

    def report(self) -> ProcessReport:
        """The devices, envs, simulators and models that this runner has."""
        return runner_report(
            self.spec, self.assignment, [env.envs for env in self.env.envs] if self.env else []
        )

    def stop(self) -> None:
        """Closes the envs, and leaves the process as it was found."""
        self._envs.close()
        self._cleanup.close()

    def _open(self, context: Context, stack: ExitStack) -> StockEnv:
        settings = self.spec.settings
        create = creators.unpack(settings.env, self.spec.creator if self.worker_index else None)
        arguments = creators.EnvArguments.of(settings)
        options = WorkerOptions(lambda here: create(arguments(here)), children=self._children)
        envs = stack.enter_context(open_envs(options, [context], settings.env_options()))
        if self.expected_groups not in (None, set(envs.team.members)):
            raise ConfigError(
                "RLlib must know its policies before any env exists, so `groups` must name every group: "
                f"{envs.team.describe()}."
            )
        return StockEnv(envs, settings)

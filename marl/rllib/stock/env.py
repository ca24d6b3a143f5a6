"""Any of our envs as an RLlib MultiAgentEnv, and RLlib's own runner held to our device rules."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces
from ray.rllib.callbacks.utils import make_callback
from ray.rllib.env.multi_agent_env import MultiAgentEnv
from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
from ray.rllib.env.vector.sync_vector_multi_agent_env import SyncVectorMultiAgentEnv

from marl.cluster import creators
from marl.cluster.process_setup import set_up_process
from marl.config.settings import Settings
from marl.devices.assignment import current_assignment
from marl.devices.context import Context
from marl.envs.specs.encoding import ObsBatch, random_choices
from marl.envs.specs.groups import Group
from marl.envs.vector.launch import open_envs
from marl.envs.vector.pool import EnvPool
from marl.envs.vector.worker import WorkerOptions
from marl.errors import ConfigError
from marl.processes.child_tracker import ChildTracker
from marl.processes.env_vars import variables_set
from marl.sampling.episode_stats import EpisodeStats
from marl.sampling.spec import RunnerSpec, creator_argument, env_contexts, runner_report

FIRST = np.array([0])
FAR = 10.0  # stands in for an infinite reading


def stock_id(name: str) -> str:
    return name.strip("'")


class StockEnv(MultiAgentEnv):
    """A batch of one. A group's agents get one flat space, ending in a one-hot id, and the group's reward.

    RLlib's networks take no masks, so an illegal or padded action is replaced by a legal one at random.
    """

    def __init__(self, envs: EnvPool, team_reward: str) -> None:
        super().__init__()
        self.envs, team = envs, envs.team
        self.possible_agents = [stock_id(agent.name) for agent in team.agents]
        self._slots = {id: slot for slot, id in enumerate(self.possible_agents)}
        self._places = {
            self.possible_agents[slot]: (column, group, member)
            for column, group in enumerate(team.groups)
            for member, slot in enumerate(group.slots)
        }
        self.observation_spaces = {id: _observed(group) for id, (_, group, _) in self._places.items()}
        self.action_spaces = {id: _acted(group) for id, (_, group, _) in self._places.items()}
        self._stats = EpisodeStats(team, team.members, 1, team_reward, {})
        self._rng = np.random.default_rng(envs.workers[0].context.seed)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict[str, Any], ...]:
        seeds = [int(self._rng.integers(2**30)) if seed is None else seed]
        self._obs_batch = self.envs.reset(FIRST, seeds)
        self._stats.begin(FIRST, seeds)
        self.agents: list[str] = []
        return self._observations(self._obs_batch, everyone=False), {}

    def step(self, actions: dict[str, Any]) -> tuple[dict[str, Any], ...]:
        obs_batch, everyone = self._obs_batch, self.envs.team.everyone
        rows = np.zeros((*obs_batch.present.shape, everyone.action_width))
        for id, action in actions.items():
            group, slot = self._places[id][1], self._slots[id]
            row, mask = np.ravel(action), obs_batch.action_mask[0, slot, : group.action_width]
            if group.choices and not (legal := mask[range(len(row)), row]).all():
                row = np.where(legal, row, random_choices(mask, self._rng))
            rows[0, slot, : len(row)] = row
        step = self.envs.step(rows)
        earned = self._stats.add(obs_batch.present, step)[0].tolist()
        terminated, truncated = bool(step.terminated[0]), bool(step.truncated[0])
        # Those who have left are paid on, and end with the episode, as in our own algorithms.
        rewards = {id: earned[self._places[id][0]] for id in self.agents}
        self._obs_batch = step.obs_batch
        observations = self._observations(step.obs_batch, everyone=terminated or truncated)
        metrics = {name: float(values[0]) for name, values in step.metrics.items()}
        infos = {id: {"metrics": metrics} for id in observations if metrics}
        flags = (dict.fromkeys([*observations, "__all__"], flag) for flag in (terminated, truncated))
        return observations, rewards, *flags, infos

    def _observations(self, obs_batch: ObsBatch, everyone: bool) -> dict[str, np.ndarray]:
        present = [id for id, slot in self._slots.items() if obs_batch.present[0, slot]]
        if not everyone:
            self.agents = list(dict.fromkeys([*self.agents, *present]))
        observations = {}
        for id in self.agents if everyone else present:
            (_, group, member), slot = self._places[id], self._slots[id]
            values, pixels = (
                obs_batch.obs[0, slot, : group.obs_size],
                obs_batch.pixels[0, slot, : group.image_bytes],
            )
            identity = np.arange(len(group.agents)) == member
            observations[id] = np.concatenate(
                [np.nan_to_num(values, posinf=FAR, neginf=-FAR), pixels / 255, identity], dtype=np.float32
            )
        return observations


def _observed(group: Group) -> spaces.Space:
    return spaces.Box(-np.inf, np.inf, (group.obs_size + group.image_bytes + len(group.agents),))


def _acted(group: Group) -> spaces.Space:
    if not group.choices:
        return spaces.Box(-1, 1, (group.action_width,))
    if not group.is_discrete:
        raise ConfigError(
            f"The group {group.name!r} has both discrete and continuous actions. marl's own PPO takes those."
        )
    if group.action_width == 1:
        return spaces.Discrete(group.choices)
    return spaces.MultiDiscrete(group.real_actions.sum(-1).max(0))


class StockRunner(MultiAgentEnvRunner):
    """RLlib builds its runners itself, so each algorithm makes a subclass that holds these."""

    spec: ClassVar[RunnerSpec]
    settings: ClassVar[Settings]
    expected_groups: ClassVar[set[str] | None]  # None where the user maps agents to policies

    def __init__(self, config: Any, **options: Any) -> None:
        self._place, self._envs = ExitStack(), ExitStack()
        role, index = "evaluation runner" if config.in_evaluation else "runner", options["worker_index"]
        assignment = None if index else current_assignment()
        self.assignment = assignment or self._place.enter_context(
            set_up_process(config, self.spec.plan, role, index)
        )
        self._place.enter_context(variables_set(self.settings.env_vars))
        self._children = ChildTracker(everything=bool(index))
        self._place.callback(self._children.release)
        config = config.copy(copy_frozen=False)
        config.num_gpus_per_env_runner = 0  # or RLlib would move the policy to the env's GPU
        super().__init__(config=config, **options)

    def make_env(self) -> None:
        self._envs.close()
        settings, index = self.settings, self.worker_index
        contexts = env_contexts(
            settings, self.assignment, index, self.config.in_evaluation, self.spec.log_dir
        )
        self._device = self.assignment.assign("policy", settings.devices.policy)
        with ExitStack() as stack, self._children.taking():
            try:
                envs = [self._open(replace(here, num_envs=1), stack) for here in contexts]
            except Exception as error:
                self.assignment.explain(error)
                raise
            self.env = SyncVectorMultiAgentEnv([lambda env=env: env for env in envs])
            self._envs = stack.pop_all()
        self.num_envs, self._needs_initial_reset = len(envs), True
        keywords = {"env_runner": self, "metrics_logger": self.metrics, "env": self.env}
        keywords["env_context"] = creator_argument(settings, contexts[0])
        functions = self.config.callbacks_on_environment_created
        make_callback("on_environment_created", self._callbacks, functions, kwargs=keywords)

    def report(self) -> Any:
        return runner_report(self.assignment, [env.envs for env in self.env.envs] if self.env else [])

    def stop(self) -> None:
        self._envs.close()
        self._place.close()

    def _open(self, context: Context, stack: ExitStack) -> StockEnv:
        settings = self.settings
        create = creators.unpack(settings.env, self.spec.creator if self.worker_index else None)
        worker_options = WorkerOptions(
            lambda here: create(creator_argument(settings, here)), children=self._children
        )
        envs = stack.enter_context(open_envs(worker_options, [context], settings.env_options()))
        if self.expected_groups not in (None, set(envs.team.members)):
            raise ConfigError(
                "RLlib must know its policies before any env exists, so `groups` must name every group: "
                f"{envs.team.describe()}."
            )
        return StockEnv(envs, settings.team_reward)

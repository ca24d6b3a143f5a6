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

from marl.devices.context import Context
from marl.devices.holding import current_holding
from marl.envs.batch import EnvBatch
from marl.envs.encoding import Sight, random_choices
from marl.envs.groups import Group
from marl.envs.host import Lodging
from marl.envs.launch import open_envs
from marl.errors import ConfigError
from marl.faults.custody import Custody
from marl.rllib import creators
from marl.rllib.env_vars import variables_set
from marl.rllib.ledger import Ledger
from marl.rllib.runner_envs import Briefing, creator_argument, env_contexts, runner_report
from marl.rllib.settings import Settings
from marl.rllib.site import take_place

FIRST = np.array([0])
FAR = 10.0  # stands in for an infinite reading


def stock_id(name: str) -> str:
    return name.strip("'")


class StockEnv(MultiAgentEnv):
    """A batch of one. A group's agents get one flat space, ending in a one-hot id, and the group's reward.

    RLlib's networks take no masks, so an illegal or padded action is replaced by a legal one at random.
    """

    def __init__(self, envs: EnvBatch, team_reward: str) -> None:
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
        self._ledger = Ledger(team, team.members, 1, team_reward, {})
        self._random = np.random.default_rng(envs.hosts[0].context.seed)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict[str, Any], ...]:
        seeds = [int(self._random.integers(2**30)) if seed is None else seed]
        self._sight = self.envs.reset(FIRST, seeds)
        self._ledger.begin(FIRST, seeds)
        self.agents: list[str] = []
        return self._observations(self._sight, everyone=False), {}

    def step(self, actions: dict[str, Any]) -> tuple[dict[str, Any], ...]:
        sight, everyone = self._sight, self.envs.team.everyone
        rows = np.zeros((*sight.present.shape, everyone.action_width))
        for id, action in actions.items():
            group, slot = self._places[id][1], self._slots[id]
            row, mask = np.ravel(action), sight.action_mask[0, slot, : group.action_width]
            if group.choices and not (legal := mask[range(len(row)), row]).all():
                row = np.where(legal, row, random_choices(mask, self._random))
            rows[0, slot, : len(row)] = row
        step = self.envs.step(rows)
        earned = self._ledger.add(sight.present, step)[0].tolist()
        terminated, truncated = bool(step.terminated[0]), bool(step.truncated[0])
        # Those who have left are paid on, and end with the episode, as in our own algorithms.
        rewards = {id: earned[self._places[id][0]] for id in self.agents}
        self._sight = step.sight
        observations = self._observations(step.sight, everyone=terminated or truncated)
        metrics = {name: float(values[0]) for name, values in step.metrics.items()}
        infos = {id: {"metrics": metrics} for id in observations if metrics}
        flags = (dict.fromkeys([*observations, "__all__"], flag) for flag in (terminated, truncated))
        return observations, rewards, *flags, infos

    def _observations(self, sight: Sight, everyone: bool) -> dict[str, np.ndarray]:
        present = [id for id, slot in self._slots.items() if sight.present[0, slot]]
        if not everyone:
            self.agents = list(dict.fromkeys([*self.agents, *present]))
        observations = {}
        for id in self.agents if everyone else present:
            (_, group, member), slot = self._places[id], self._slots[id]
            values, pixels = sight.obs[0, slot, : group.obs_size], sight.pixels[0, slot, : group.image_bytes]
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

    briefing: ClassVar[Briefing]
    settings: ClassVar[Settings]
    expected_groups: ClassVar[set[str] | None]  # None where the user maps agents to policies

    def __init__(self, config: Any, **options: Any) -> None:
        self._place, self._envs = ExitStack(), ExitStack()
        role, index = "evaluation runner" if config.in_evaluation else "runner", options["worker_index"]
        holding = None if index else current_holding()
        self.holding = holding or self._place.enter_context(
            take_place(config, self.briefing.plan, role, index)
        )
        self._place.enter_context(variables_set(self.settings.env_vars))
        self._custody = Custody(everything=bool(index))
        self._place.callback(self._custody.release)
        config = config.copy(copy_frozen=False)
        config.num_gpus_per_env_runner = 0  # or RLlib would move the policy to the env's GPU
        super().__init__(config=config, **options)

    def make_env(self) -> None:
        self._envs.close()
        settings, index = self.settings, self.worker_index
        contexts = env_contexts(
            settings, self.holding, index, self.config.in_evaluation, self.briefing.log_dir
        )
        self._device = self.holding.assign("policy", settings.devices.policy)
        with ExitStack() as stack, self._custody.taking():
            try:
                envs = [self._open(replace(here, num_envs=1), stack) for here in contexts]
            except Exception as error:
                self.holding.explain(error)
                raise
            self.env = SyncVectorMultiAgentEnv([lambda env=env: env for env in envs])
            self._envs = stack.pop_all()
        self.num_envs, self._needs_initial_reset = len(envs), True
        keywords = {"env_runner": self, "metrics_logger": self.metrics, "env": self.env}
        keywords["env_context"] = creator_argument(settings, contexts[0])
        functions = self.config.callbacks_on_environment_created
        make_callback("on_environment_created", self._callbacks, functions, kwargs=keywords)

    def report(self) -> dict[str, Any]:
        return runner_report(self.holding, [env.envs for env in self.env.envs] if self.env else [])

    def stop(self) -> None:
        self._envs.close()
        self._place.close()

    def _open(self, context: Context, stack: ExitStack) -> StockEnv:
        settings = self.settings
        create = creators.unpack(settings.env, self.briefing.creator if self.worker_index else None)
        lodging = Lodging(lambda here: create(creator_argument(settings, here)), custody=self._custody)
        envs = stack.enter_context(open_envs(lodging, [context], settings.env_options()))
        if self.expected_groups not in (None, set(envs.team.members)):
            raise ConfigError(
                "RLlib must know its policies before any env exists, so `groups` must name every group: "
                f"{envs.team.describe()}."
            )
        return StockEnv(envs, settings.team_reward)

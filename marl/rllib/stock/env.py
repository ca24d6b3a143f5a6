"""Any of our envs as an RLlib MultiAgentEnv."""

import numpy as np
from gymnasium import spaces
from ray.rllib.env.multi_agent_env import MultiAgentEnv
from ray.rllib.utils.typing import MultiAgentDict

from marl.config.settings import Settings
from marl.devices.context import TRAINING_SEEDS
from marl.envs.specs.encoding import ObsBatch, random_team_actions
from marl.envs.specs.groups import Group
from marl.envs.specs.rewards import RivalryWatch, TeamRewards
from marl.envs.vector.pool import EnvPool
from marl.errors import ConfigError

FIRST = np.array([0])
FAR = 10.0  # stands in for an infinite reading
TRIAL_STEPS = 20  # played at the start, to find masks that a reset does not show
NO_MASKS = (
    "RLlib's own networks take no action masks, so its policy would choose illegal actions. Train this env "
    "with one of marl's algorithms, such as marl.algorithms.PPOConfig."
)


def stock_id(name: str) -> str:
    """An agent's id for RLlib, from its name in the team."""
    return name.strip("'")


class StockEnv(MultiAgentEnv):
    """Wraps a pool of one env. A group's agents share its reward, and one flat space with a one-hot id.

    RLlib's networks take no masks, so an env that has any is refused.
    """

    def __init__(self, envs: EnvPool, settings: Settings) -> None:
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
        self._rewards = TeamRewards(team, team.members, 1, settings.team_reward)
        teams = [] if settings.allow_competition else [each for each in team.groups if len(each.agents) > 1]
        is_declared = bool(settings.groups)
        self._rivalries = [RivalryWatch(each, is_declared) for each in teams]
        self._rng = np.random.default_rng(envs.workers[0].context.seed)
        if masked := [agent.name for agent in team.agents if agent.masks]:
            raise ConfigError(f"The env masks the actions of {masked[0]}. {NO_MASKS}")

    def look_for_masks(self) -> None:
        """Refuses masks that come soon after a reset. Once RLlib samples, it would restart the runner."""
        rng, seen = np.random.default_rng(0), self.envs.reset(FIRST, [0])
        for _ in range(TRIAL_STEPS if self.envs.team.everyone.choices else 0):
            self._refuse_masks(seen)
            step = self.envs.step(random_team_actions(self.envs.team, seen, rng))
            if step.terminated[0] or step.truncated[0]:
                return
            seen = step.obs_batch

    def reset(self, *, seed: int | None = None, options: object = None) -> tuple[MultiAgentDict, ...]:
        """The first observations, and no infos."""
        seeds = [int(self._rng.integers(TRAINING_SEEDS)) if seed is None else seed]
        self._obs = self.envs.reset(FIRST, seeds)
        self._rewards.begin(FIRST)
        self.agents: list[str] = []
        return self._observations(self._obs, everyone=False), {}

    def step(self, actions: MultiAgentDict) -> tuple[MultiAgentDict, ...]:
        """The observations, rewards, terminations, truncations and infos."""
        seen, everyone = self._obs, self.envs.team.everyone
        self._refuse_masks(seen)
        rows = np.zeros((*seen.present.shape, everyone.action_width))
        for id, action in actions.items():
            rows[0, self._slots[id], : np.size(action)] = np.ravel(action)
        step = self.envs.step(rows)
        step.replace_bad_ends(seen)
        for watch in self._rivalries:
            watch.add(step.reward)
        earned = self._rewards.combine(seen.present, step.reward, step.one_reward)[0].tolist()
        terminated, truncated = bool(step.terminated[0]), bool(step.truncated[0])
        # Agents that have left still get the reward and end with the episode, as in marl's algorithms.
        rewards = {id: earned[self._places[id][0]] for id in self.agents}
        self._obs = step.obs_batch
        observations = self._observations(step.obs_batch, everyone=terminated or truncated)
        metrics = {name: float(values[0]) for name, values in step.metrics.items()}
        infos = {id: {"metrics": metrics} for id in observations if metrics}
        flags = (dict.fromkeys([*observations, "__all__"], flag) for flag in (terminated, truncated))
        return observations, rewards, *flags, infos

    def _refuse_masks(self, seen: ObsBatch) -> None:
        team = self.envs.team
        forbids = (seen.action_mask[0] != team.everyone.real_actions).any((1, 2)) & seen.present[0]
        if forbids.any():
            raise ConfigError(
                f"The env masks the actions of {team.agents[forbids.argmax()].name}. {NO_MASKS}"
            )

    def _observations(self, seen: ObsBatch, everyone: bool) -> dict[str, np.ndarray]:
        present = [id for id, slot in self._slots.items() if seen.present[0, slot]]
        if not everyone:
            self.agents = list(dict.fromkeys([*self.agents, *present]))
        observations = {}
        for id in self.agents if everyone else present:
            (_, group, member), slot = self._places[id], self._slots[id]
            values = seen.obs[0, slot, : group.obs_size]
            pixels = seen.pixels[0, slot, : group.image_bytes]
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
    # An agent with fewer options than its group would need a mask. One with fewer choices ignores the rest.
    counts = group.real_actions.sum(-1).max(0).tolist()
    if any(agent.actions.choices != counts[: agent.actions.width] for agent in group.agents):
        raise ConfigError(
            f"The agents of the group {group.name!r} have different numbers of actions, and RLlib's own "
            "networks take no action masks. Part them with `groups`."
        )
    if group.action_width == 1:
        return spaces.Discrete(group.choices)
    return spaces.MultiDiscrete(counts)

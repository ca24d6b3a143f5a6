"""The adapters for envs written for PyMARL and SMAC, and for the MAPPO and HARL code bases."""

import inspect
from collections.abc import Hashable, Mapping, Sequence
from functools import partial

import numpy as np
from gymnasium import spaces

from marl.envs.adapters import results
from marl.envs.adapters.base import Adapter, UserEnv
from marl.envs.adapters.gymnasium_env import GymnasiumAdapter
from marl.envs.adapters.old_gym import as_gymnasium
from marl.envs.adapters.results import COMMON, ByAgent, OneReward, Outcome
from marl.envs.calling import reset_with
from marl.envs.curriculum import Options
from marl.envs.specs.spaces import MASK_KEY, EnvValue, plain_array, space_like
from marl.errors import EnvError


class PyMARLAdapter(Adapter):
    """An env with `get_env_info`, `get_obs` and `get_state`, whose `step` returns one reward for the team.

    As in PyMARL, a dead unit goes on acting, under a mask that allows only its no-op.
    """

    numbers_agents = True

    def __init__(self, env: UserEnv) -> None:
        super().__init__(env)
        self._spaces: dict[Hashable, tuple[spaces.Space, spaces.Space]] = {}

    def agents(self, first: Outcome) -> list[Hashable]:
        return list(self._spaces)

    def spaces_of(self, agent: Hashable) -> tuple[spaces.Space, spaces.Space]:
        return self._spaces[agent]

    def state(self) -> EnvValue:
        """The global state, if the env has one."""
        return plain_array(self.env.get_state()) if hasattr(self.env, "get_state") else None

    def _state_holders(self) -> list[UserEnv]:
        return [self]

    def _call_reset(self, options: Options | None, seed: int) -> EnvValue:
        self._steps = 0
        reset = self._listener.around(self.env.reset) if self._listener else self.env.reset
        if self._names_seed:
            reset = partial(reset, seed=seed)
        elif callable(set_seed := getattr(self.env, "seed", None)) and inspect.signature(set_seed).parameters:
            set_seed(seed)  # SMAC's `seed` takes no argument: it only tells the constructor's
        return reset_with(options, reset)

    def _reset(self, seed: int) -> Outcome:
        self._call_reset(self.reset_options, seed)
        if not self._spaces:
            about, own = self.env.get_env_info(), getattr(self.env, "action_space", None)
            count = about["n_agents"]
            is_listed = isinstance(own, list | tuple)  # as in MAMuJoCo, whose actions are continuous
            acted = as_gymnasium(own) if is_listed else [spaces.Discrete(about["n_actions"])] * count
            seen = results.observations_by_agent(self.env.get_obs(), _names(count))
            self._spaces = {
                agent: (space_like(plain_array(first)), acted[slot])
                for slot, (agent, first) in enumerate(seen.items())
            }
        return Outcome(self._observations(), {})

    def _step(self, actions: dict[Hashable, object]) -> Outcome:
        agents, result = list(self._spaces), self.env.step(_stacked([actions[id] for id in self._spaces]))
        if not isinstance(result, tuple | list) or len(result) not in (3, 5):
            raise EnvError(
                "An env in PyMARL's form must return (reward, terminated, info) from step(), or "
                f"(observations, reward, terminated, truncated, info), not {repr(result)[:100]}."
            )
        reward, done, cut, info = result[1:] if len(result) == 5 else (*result[:2], False, result[2])
        info = dict(info) if isinstance(info, Mapping) else {}
        self._steps += 1
        is_late = info.pop("episode_limit", False) or self._steps >= (self.time_limit or np.inf)
        terminated = bool(np.all(done) and not is_late)
        truncated = bool(np.all(done) or np.all(cut)) and not terminated
        rewards = results.rewards_by_agent(reward, agents, agents)
        return Outcome(
            {} if terminated else self._observations(), {COMMON: info}, rewards, terminated, truncated
        )

    def _observations(self) -> ByAgent:
        return results.observations_by_agent(self.env.get_obs(), list(self._spaces))


class SharedObservationAdapter(GymnasiumAdapter):
    """An env with a `share_observation_space`, whose `reset` returns observations, states and masks.

    Some envs of those code bases have that space and follow gym's API. They are played as gym envs.
    """

    def __init__(self, env: UserEnv) -> None:
        super().__init__(env)
        self._gives_states = False
        self._state: EnvValue = None
        self._masks_now: ByAgent = {}

    def state(self) -> EnvValue:
        """The shared observation of the first agent that is alive."""
        return self._state

    def _state_holders(self) -> list[UserEnv]:
        return [self] if self._gives_states else super()._state_holders()

    def _first_outcome(self, result: EnvValue) -> Outcome:
        self._gives_states = isinstance(result, tuple) and len(result) == 3
        if not self._gives_states:
            return super()._first_outcome(result)
        self._playing, self.numbers_agents = _names(len(self.env.action_space)), True
        if not self._spaces:
            for slot, (agent, first) in enumerate(self._rows(result[0]).items()):
                # Their StarCraft env lists sizes in place of spaces.
                declared = as_gymnasium(self.env.observation_space[slot])
                seen = declared if isinstance(declared, spaces.Space) else space_like(plain_array(first))
                self._spaces[agent] = seen, as_gymnasium(self.env.action_space[slot])
        return self._outcome(self._playing, result[0], result[1], result[2], {})

    def _step(self, actions: dict[Hashable, object]) -> Outcome:
        if not self._gives_states:
            return super()._step(actions)
        agents = self._playing
        result = self.env.step(_stacked([actions[id] if id in actions else self._idle(id) for id in agents]))
        if not isinstance(result, tuple | list) or len(result) != 6:
            raise EnvError(
                "reset() returned three results, so step() must return (observations, shared observations, "
                f"rewards, dones, infos, available actions), not {repr(result)[:100]}."
            )
        observations, states, reward, done, info, masks = result
        self._steps += 1
        dones = results.flags_by_agent(done, agents, agents, "done flag")
        infos = {id: dict(own) for id, own in results.infos_by_agent(info, agents).items()}
        is_late = any([own.pop("bad_transition", False) for own in infos.values()])  # noqa: C419 (pops all)
        living = [agent for agent in agents if not dones.get(agent)]
        truncated = not living and (is_late or self._steps >= (self.time_limit or np.inf))
        # The dead are paid too, since these envs repeat the team's reward for each agent.
        rewards = results.rewards_by_agent(reward, agents, agents)
        if isinstance(rewards, OneReward):
            rewards = OneReward.fromkeys(actions, rewards[agents[0]])
        if not (living or truncated):
            return Outcome({}, infos, rewards, terminated=True)
        outcome = self._outcome(living or list(actions), observations, states, masks, infos)
        return outcome._replace(rewards=rewards, truncated=truncated)

    def _outcome(
        self,
        present: list[Hashable],
        observations: EnvValue,
        states: EnvValue,
        masks: EnvValue,
        infos: ByAgent,
    ) -> Outcome:
        self._state = None if states is None else plain_array(self._rows(states)[present[0]])
        given = {} if masks is None else self._rows(masks)
        is_discrete = {id: not isinstance(self._spaces[id][1], spaces.Box) for id in given}
        self._masks_now = {id: mask for id, mask in given.items() if mask is not None and is_discrete[id]}
        masked = {id: {**infos.get(id, {}), MASK_KEY: mask} for id, mask in self._masks_now.items()}
        return Outcome(results.only(self._rows(observations), present), {**infos, **masked})

    def _rows(self, values: EnvValue) -> ByAgent:
        return results.observations_by_agent(values, self._playing)

    def _idle(self, agent: Hashable) -> object:
        """An action for a dead agent, which the env still needs: its first legal one, or zeros."""
        space = self._spaces[agent][1]
        if isinstance(space, spaces.Discrete):
            return int(np.argmax(self._masks_now.get(agent, 0)))
        return np.zeros(space.shape or (), space.dtype)


def _names(count: int) -> list[Hashable]:
    return [f"agent_{index}" for index in range(count)]


def _stacked(actions: Sequence[EnvValue]) -> object:
    """The agents' actions as one array, as those trainers pass them, or as a list if their shapes differ."""
    return np.array(actions) if len({np.shape(each) for each in actions}) == 1 else list(actions)

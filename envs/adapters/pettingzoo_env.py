"""The adapters for PettingZoo's parallel and turn-based (AEC) envs."""

from collections.abc import Hashable

from gymnasium.spaces import Space

from marl.envs.adapters.base import Adapter
from marl.envs.adapters.old_gym import as_gymnasium
from marl.envs.adapters.results import ByAgent, Outcome, five_results, infos_by_agent, only
from marl.envs.specs.spaces import sample_of
from marl.errors import BadSample, ConfigError


class _PettingZooAdapter(Adapter):
    """A PettingZoo env of either API."""

    def agents(self, first: Outcome) -> list[Hashable]:
        if not hasattr(self.env, "possible_agents"):
            raise ConfigError(f"{type(self.env).__name__} must list its agents in `possible_agents`.")
        return list(self.env.possible_agents)

    def spaces_of(self, agent: Hashable) -> tuple[Space, Space]:
        return as_gymnasium(self.env.observation_space(agent)), as_gymnasium(self.env.action_space(agent))


class ParallelAdapter(_PettingZooAdapter):
    """The adapter for a PettingZoo ParallelEnv."""

    def _reset(self, seed: int) -> Outcome:
        observations, infos = self._dict_reset(seed)
        return Outcome(only(observations, getattr(self.env, "agents", observations)), infos)

    def _step(self, actions: dict[Hashable, object]) -> Outcome:
        acted = list(actions)  # copy first, since some envs empty the dict
        step = self._results(five_results(self.env.step(actions)), self.env.possible_agents, acted)
        living = getattr(self.env, "agents", acted)
        for agent in acted:
            if agent not in step.rewards and agent in living:
                message = f"The agent {agent!r} acted and is alive, but has no reward."
                raise BadSample(message, sample_of(dict(step.rewards), "reward"))
        # Some envs never empty `agents`, so the flags count too.
        if living and not (any(step.terminated.values()) or any(step.truncated.values())):
            return Outcome(only(step.observations, living), step.infos, step.rewards)
        return step.with_all_spread([*acted, *living]).outcome_by_flags(acted, living)


class TurnAdapter(_PettingZooAdapter):
    """The adapter for a PettingZoo AECEnv. Each step is one turn, with only the acting agent present."""

    def _reset(self, seed: int) -> Outcome:
        self._call_reset(self.reset_options, seed)
        return Outcome(self._observe(), infos_by_agent(dict(self.env.infos), self.env.agents))

    def _step(self, actions: dict[Hashable, object]) -> Outcome:
        env = self.env
        playing = list(env.agents)
        env.step(actions[env.agent_selection])
        # Copies, since the env clears these as agents leave.
        rest = map(dict, (env.rewards, env.terminations, env.truncations, env.infos))
        step = self._results(({}, *rest), playing, playing)
        cut = {agent: env.observe(agent) for agent in step.truncated_among(playing)}
        while env.agents and (env.terminations[env.agent_selection] or env.truncations[env.agent_selection]):
            env.step(None)
        if not env.agents:
            return Outcome(cut, step.infos, step.rewards, not cut, bool(cut))
        observations, agent = self._observe(), env.agent_selection
        infos = {**step.infos, agent: env.infos.get(agent) or {}}  # its mask may change while others leave
        return Outcome(observations, infos, step.rewards, cut=cut)

    def _observe(self) -> ByAgent:
        return {self.env.agent_selection: self.env.observe(self.env.agent_selection)}

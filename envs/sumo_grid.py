"""`sumo-grid`: the four traffic lights of sumo-rl's 2x2 grid, on libsumo. Needs marl-sim[sumo]."""

import os
from pathlib import Path
from typing import Any

from gymnasium import spaces
from pettingzoo import ParallelEnv

from marl.errors import ConfigError
from marl.schema import values as kinds
from marl.schema.section import Section, setting

ByLight = dict[str, Any]


class Options(Section):
    """The `env_config` of `sumo-grid`."""

    seconds: kinds.PositiveCount = setting(1000, "Simulated seconds per episode. A step is 5 seconds.")
    fixed_time: bool = setting(False, "Ignore the actions, and run the network's fixed-time program.")


class SumoGrid(ParallelEnv):
    """Each traffic light chooses its next green phase, and is penalised for each car queued in its lanes."""

    _is_open = False  # in this process

    def __init__(self, **config: object) -> None:
        options = Options.check(config, "env_config.")
        if SumoGrid._is_open:
            raise ConfigError("libsumo runs one simulation per process. Set env_stepping=processes.")
        os.environ["LIBSUMO_AS_TRACI"] = "quiet"
        import sumo  # noqa: F401 (it sets SUMO_HOME)
        import sumo_rl
        import traci

        if not traci.isLibsumo():
            raise ConfigError(
                "SUMO would run as a TraCI server, which is open to other machines. Check that `import "
                "libsumo` works, and set LIBSUMO_AS_TRACI=quiet before anything imports traci or sumo_rl."
            )
        network = Path(sumo_rl.__file__).parent / "nets/2x2grid"
        self._env = sumo_rl.SumoEnvironment(
            str(network / "2x2.net.xml"),
            str(network / "2x2.rou.xml"),
            num_seconds=options.seconds,
            fixed_ts=options.fixed_time,
            reward_fn="queue",
            add_per_agent_info=False,
            sumo_warnings=False,
        )
        self.metadata, self.possible_agents = {"name": "sumo-grid"}, list(self._env.ts_ids)
        SumoGrid._is_open = True

    def observation_space(self, agent: str) -> spaces.Space:
        return self._env.observation_spaces(agent)

    def action_space(self, agent: str) -> spaces.Space:
        return self._env.action_spaces(agent)

    def reset(self, seed: int | None = None, options: object = None) -> tuple[ByLight, ByLight]:
        self.agents = list(self.possible_agents)
        return self._env.reset(seed=seed), {agent: {} for agent in self.agents}

    def step(self, actions: ByLight) -> tuple[ByLight, ...]:
        observations, rewards, done, info = self._env.step(actions)
        # A queue that reaches the map's edge keeps cars out, and those wait too.
        outside = len(self._env.sumo.simulation.getPendingVehicles())
        metrics = {
            "cars_waiting": info["system_total_stopped"] + outside,
            "wait_s": info["system_mean_waiting_time"],
        }
        lights, self.agents = self.agents, [] if done["__all__"] else self.agents
        ends = (dict.fromkeys(lights, each) for each in (False, done["__all__"], {"metrics": metrics}))
        return observations, rewards, *ends

    def close(self) -> None:
        self._env.close()
        SumoGrid._is_open = False

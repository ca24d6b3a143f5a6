"""`doom-team` as a PettingZoo env: ViZDoom's "defend the center", played by a team."""

import math
from typing import Annotated, Any, Self

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv
from pydantic import Field, model_validator
from vizdoom import GameVariable

from marl.devices.context import context
from marl.envs.doom_team.features import FEATURES, ResNetStages, published_weights
from marl.envs.doom_team.match import Match
from marl.perception.loading import load_model
from marl.schema import values as kinds
from marl.schema.section import Section, setting

BUTTONS = np.eye(3).tolist()  # turn left, turn right, shoot
NO_BUTTONS = [0.0] * 3
TICS = 4  # game tics per env step
SCREEN = (120, 160, 3)
ByPlayer = dict[str, Any]


class Options(Section):
    """The `env_config` of `doom-team`."""

    players: Annotated[kinds.Count, Field(ge=2, le=4)] = setting(2, "From 2 to 4, each a game process.")
    max_steps: kinds.PositiveCount = setting(525, "The episode limit. A step is 4 tics, or 4/35 of a second.")
    frames: bool = setting(
        False, "Players observe their screens, as in the presets, and not [features](#features)."
    )
    weights: str | None = setting(
        None, "For features: the ResNet's `model.safetensors`, instead of downloading it."
    )
    allow_open_ports: bool = setting(
        False, "Run even if the games cannot have a [private network](#network)."
    )

    @model_validator(mode="after")
    def _weights_are_used(self) -> Self:
        if self.frames and self.weights:
            raise ValueError("with `frames`, the env has no model; remove `weights`, and set `perception`")
        return self


class DoomTeam(ParallelEnv):
    """ViZDoom's "defend the center" for 2 to 4 players, as a PettingZoo `ParallelEnv`.

    The team earns 1 for each monster killed, and loses 1 for each player that dies. A player observes its
    screen, or features of it, and can turn left, turn right or shoot.

    Args:
        **config: The `env_config` of `doom-team`: `players`, `max_steps`, `frames`, `weights` and
            `allow_open_ports`.
    """

    render_mode = "rgb_array"

    def __init__(self, **config: object) -> None:
        self._options = options = Options.check(config, "env_config.")
        self.metadata = {"name": "doom-team", "render_modes": ["rgb_array"]}
        self.possible_agents = [f"player_{index}" for index in range(options.players)]
        self._vision = (
            None if options.frames else load_model(ResNetStages, options.weights or published_weights())
        )
        self._match = Match(options.players, context().seed, options.allow_open_ports)
        self._games = dict(zip(self.possible_agents, self._match.games, strict=True))
        self._frames: dict[str, np.ndarray] = {}

    def observation_space(self, agent: str) -> spaces.Space:
        return spaces.Box(0, np.inf, FEATURES) if self._vision else spaces.Box(0, 255, SCREEN, np.uint8)

    def action_space(self, agent: str) -> spaces.Space:
        return spaces.Discrete(len(BUTTONS))

    def reset(self, seed: int | None = None, options: object = None) -> tuple[ByPlayer, ByPlayer]:
        self._match.restart()
        self.agents, self._steps, self._kills = list(self.possible_agents), 0, self._team_kills()
        return self._observe(self.agents), {agent: {} for agent in self.agents}

    def step(self, actions: ByPlayer) -> tuple[ByPlayer, ...]:
        acting, before = self.agents, self._kills
        held = [BUTTONS[actions[agent]] if agent in acting else NO_BUTTONS for agent in self._games]
        self._match.advance(held, TICS)
        self._steps, self._kills = self._steps + 1, self._team_kills()
        dead = {agent: self._games[agent].is_player_dead() for agent in acting}
        late = self._steps >= self._options.max_steps
        self.agents = [] if late else [agent for agent in acting if not dead[agent]]
        reward = self._kills - before - sum(dead.values())
        info = {} if self.agents else {"kills": self._kills}
        rewards, truncated, infos = (dict.fromkeys(acting, each) for each in (reward, late, info))
        return self._observe(acting), rewards, dead, truncated, infos

    def state(self) -> np.ndarray:
        """Each player's health, bullets and heading, for the mixer and the critic."""
        rows = []
        variables = GameVariable.HEALTH, GameVariable.AMMO2, GameVariable.ANGLE
        for game in self._games.values():
            health, bullets, degrees = map(game.get_game_variable, variables)
            heading = math.radians(degrees)
            rows.append([max(health, 0), bullets, math.cos(heading), math.sin(heading)])
        return np.array(rows, np.float32).ravel()

    def render(self) -> np.ndarray:
        """The players' frames, side by side."""
        return np.concatenate(list(self._frames.values()), 1).repeat(2, 0).repeat(2, 1)

    def close(self) -> None:
        self._match.close()

    def _team_kills(self) -> float:
        """The team's kills: in a cooperative game, each player's count is the whole team's."""
        return self._match.games[0].get_game_variable(GameVariable.KILLCOUNT)

    def _observe(self, agents: list[str]) -> ByPlayer:
        self._frames = {agent: game.get_state().screen_buffer for agent, game in self._games.items()}
        frames = np.stack([self._frames[agent] for agent in agents])
        return dict(zip(agents, self._vision(frames) if self._vision else frames, strict=True))

"""`env: unity`: a game made with ML-Agents, as a build or in the editor."""

import logging
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack, suppress
from numbers import Real
from typing import Any

import numpy as np
from gymnasium import spaces

from marl.devices.context import context
from marl.envs.adapters.results import COMMON, ByAgent
from marl.envs.engines.game import Game, GameOptions, Parameters, Tick, arena_size, claim_editor
from marl.envs.engines.unity_roster import Report, Roster, Seat
from marl.envs.hosting.process import EnvProcess
from marl.envs.specs.spaces import EnvValue
from marl.errors import ConfigError, EnvError
from marl.processes.events import cause_of
from marl.schema import values as kinds
from marl.schema.section import setting
from marl.simulators.process import NeverDialled, Simulator

logger = logging.getLogger("marl")
EDITOR_PORT = 5004
# As ML-Agents' own trainer sets them: a small window, no cap on the frame rate, and frames of a fixed length.
ENGINE = {"width": 84, "height": 84, "target_frame_rate": -1, "capture_frame_rate": 60}


class Options(GameOptions):
    """The `env_config` of `unity`."""

    time_scale: kinds.PositiveAmount = setting(20, "The speed of game time. Lower it if the physics break.")
    parameters: dict[str, float] = setting(
        {}, "Environment parameters. A curriculum's options override them."
    )
    num_areas: kinds.PositiveCount = setting(1, "How many areas a `TrainingAreaReplicator` makes.")
    survey_steps: kinds.PositiveCount = setting(
        50, "The steps that marl plays first, to meet every agent. No more may be alive at once later."
    )


class _Player(Simulator):
    """A Unity player, which dials a gRPC server in another process. `listen` starts that on a port."""

    def __init__(self, command: Sequence[str], listen: Callable[[int], Any], **options: Any) -> None:
        self._start_server = listen
        super().__init__(command, dials_in=True, **options)

    def pids(self) -> list[int]:
        """Its live processes."""
        return self._tree.members() or [self.pid]

    def _listen(self) -> None:
        self._server = self._start_server(self.port)

    def _has_dialled(self, wait_s: float) -> bool:
        return self._server.has_dialled(wait_s)


class Unity(Game):
    """A Unity game. `python` is the interpreter that has `mlagents_envs`, whose pins exclude marl's."""

    revives = True

    def __init__(self, python: str = sys.executable, /, **config: object) -> None:
        self._options = options = Options.check(config, "env_config.")
        self._roster, self._python, self._claims = Roster(), python, ExitStack()
        self._link: Any = None  # a proxy for the other process's Link
        self._player: _Player | None = None
        self._process, self._is_in_call = EnvProcess(python), False
        try:
            # Behaviours are announced only with their first observations, and agents never.
            self._renders = bool(options.graphics)
            self._connect(context().seed)
            self._survey()
            has_cameras = any(
                len(box.shape or ()) == 3 for seen, _ in self.spaces.values() for box in seen.values()
            )
            self._renders = has_cameras if options.graphics is None else options.graphics
            if options.binary and (options.relaunch or self._renders != bool(options.graphics)):
                self._connect(self._seed)
                self._roster.clear(is_relaunched=True)
        except BaseException:
            self.close()
            raise

    def check_parameters(self, parameters: Parameters) -> None:
        for name, value in parameters.items():
            if not isinstance(value, Real):
                raise ConfigError(f"curriculum: Unity's parameters are numbers, but {name!r} is {value!r}.")

    def restart(self, seed: int | None, parameters: Parameters) -> Mapping[int, Tick]:
        # Only a launch seeds a game, and a reset does not reach a scene's own episode logic.
        seed = self._seed if seed is None else seed
        is_unused = self._is_unused and seed == self._seed
        relaunches = bool(self._options.binary and self._options.relaunch and not is_unused)
        if relaunches:
            self._connect(seed)
        self._roster.clear(relaunches)
        return self._exchange(
            "reset", self._options.parameters | {k: float(v) for k, v in parameters.items()}
        )

    def step(self, actions: Mapping[int, ByAgent]) -> Mapping[int, Tick]:
        by_id = {
            self._seats[arena, agent].occupant: _halves(action, self.spaces[agent][1])
            for arena, chosen in actions.items()
            for agent, action in chosen.items()
        }
        return self._exchange("step", by_id)

    def close(self) -> None:
        self._end_game()
        self._process.kill()  # gRPC's thread would keep it from exiting
        self._process.close()

    def _connect(self, seed: int) -> None:
        """Ends any game, and starts one or waits for the editor's."""
        self._end_game()
        options, self._seed, self._is_unused, self._player = self._options, seed, True, None
        if options.binary:
            words = [options.binary, "--mlagents-port", "{port}", "-logFile", "-"]
            if not self._renders:
                words += ["-nographics", "-batchmode"]
            elif context().render_gpu is not None:
                words += ["-force-device-index", "{gpu}"]
            timing = {"start_timeout_s": options.patience_s, "display": self._renders}
            self._player = _Player([*words, *options.args], self._listen, **timing)
        else:
            port = options.port or EDITOR_PORT
            self._claims.enter_context(claim_editor(port))
            link = self._listen(port)
            logger.warning(
                f"env_config names no binary. Press Play in the Unity editor; marl waits on port {port}."
            )
            if not link.has_dialled(options.patience_s):
                raise NeverDialled(
                    f"The editor did not connect to port {port} within {options.patience_s:g} s."
                )
        pids = self._player.pids() if self._player else []
        self._call("greet", pids, seed, options.num_areas, ENGINE | {"time_scale": options.time_scale})

    def _listen(self, port: int) -> Any:
        try:
            self._link = link = self._process.call("marl_hosting.unity_link:Link", port)
        except (ImportError, TypeError) as error:  # a newer protobuf raises the latter
            raise ConfigError(
                f"env: unity needs mlagents-envs 1.1, and {self._python} cannot import it. "
                f"{cause_of(error)} Install it under Python 3.10.12, and set env_python to that interpreter."
            ) from None
        return link

    def _end_game(self) -> None:
        link, self._link = self._link, None
        if link is not None and not self._is_in_call:  # else it would wait for a call that has hung
            with suppress(Exception):  # its process may have gone
                link.close()
        if self._player:
            self._player.close()
        self._claims.close()

    def _call(self, method: str, *arguments: object) -> Any:
        try:
            self._is_in_call = True
            result = getattr(self._link, method)(*arguments)
            self._is_in_call = False
            return result
        except EnvError:
            raise
        except Exception as error:
            if self._player:
                self._player.ended()  # waits a moment for its exit status
            status = self._player.describe() if self._player else "See the editor's console."
            raise EnvError(f"The link to Unity has failed. {cause_of(error)}\n{status}") from error

    def _exchange(self, method: str, argument: object) -> dict[int, Tick]:
        self._is_unused = False
        reports, statistics = self._call(method, argument)
        ticks = self._roster.ticks(list(map(Report._make, reports)))
        for tick in ticks.values() if statistics else ():
            tick.infos[COMMON] = {"metrics": statistics}
        return ticks

    def _survey(self) -> None:
        """Plays with no actions, and seats the agents that appear."""
        self._exchange("reset", self._options.parameters)
        for _ in range(self._options.survey_steps):
            self._exchange("step", {})
        self._roster.close_seats()
        if not (squads := self._roster.squads()):
            raise ConfigError(
                "No agent has asked for an action. Give each a Decision Requester, and the Behavior Type "
                "Default."
            )
        size = arena_size(
            [[seat.behaviour for seat in each.seats] for each in squads], self._options.agents_per_arena
        )
        seats, behaviours = [seat for squad in squads for seat in squad.seats], self._call("behaviours")
        first = [seat.behaviour for squad in squads[:size] for seat in squad.seats]
        # A behaviour's name ends in its team, as `Striker?team=0`.
        policies = [name.removesuffix("?team=0").replace("?team=", "_team") for name in first]
        names = self._name_agents(policies, len(seats), self._options)
        self.spaces = {name: _spaces(*behaviours[each]) for name, each in zip(names, first, strict=True)}
        self._seats: dict[tuple[int, Hashable], Seat] = {}
        for index, seat in enumerate(seats):
            seat.arena, seat.name = index // len(names), names[index % len(names)]
            self._seats[seat.arena, seat.name] = seat


def _spaces(
    observed: list[tuple[list[int], bool]], branches: list[int], continuous: int
) -> tuple[spaces.Dict, spaces.Space]:
    """A behaviour's spaces. Unity declares an image's channels first, and marl's come last."""
    boxes = [
        spaces.Box(0, 255, (*shape[1:], shape[0]), np.uint8)
        if is_image
        else spaces.Box(-np.inf, np.inf, shape)
        for shape, is_image in observed
    ]
    acted: list[tuple[str, spaces.Space]] = []
    if branches:
        acted.append(
            ("discrete", spaces.MultiDiscrete(branches) if branches[1:] else spaces.Discrete(branches[0]))
        )
    if continuous:
        acted.append(("continuous", spaces.Box(-1, 1, (continuous,))))
    seen = spaces.Dict([(f"obs_{index}", box) for index, box in enumerate(boxes)])
    return seen, acted[0][1] if len(acted) == 1 else spaces.Dict(acted)


def _halves(action: EnvValue, space: spaces.Space) -> tuple[EnvValue, EnvValue]:
    """An action's discrete part and its continuous part."""
    if isinstance(space, spaces.Dict):
        return action["discrete"], action["continuous"]
    return ((), action) if isinstance(space, spaces.Box) else (action, ())

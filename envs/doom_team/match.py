"""One ViZDoom multiplayer match: a process per player, connected over a private loopback network."""

import shlex
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
import vizdoom

from marl.errors import ConfigError, SimulatorError
from marl.simulators.ports import PortLease
from marl.simulators.private_network import PrivateNetwork

SCENARIO = "defend_the_center.cfg"
START_TIMEOUT_S, TIC_TIMEOUT_S = 90, 20
NEVER_S = 100_000


class Match:
    """The players' games. They synchronise on every tic, so each is driven from its own thread."""

    def __init__(self, players: int, seed: int, allow_open_ports: bool = False) -> None:
        self._network = _private_network(allow_open_ports)
        self._folder, self._port = tempfile.TemporaryDirectory(prefix="marl-doom-"), PortLease()
        self._threads = ThreadPoolExecutor(players, "doom")
        self.games = [self._configure(player, players, seed) for player in range(players)]
        try:
            self._together([game.init for game in self.games], START_TIMEOUT_S)
        except BaseException:
            self.close()
            raise

    def restart(self) -> None:
        """Loads the map again."""
        self._together([game.new_episode for game in self.games], START_TIMEOUT_S)

    def advance(self, buttons: Sequence[Sequence[float]], tics: int) -> None:
        """Holds each player's buttons for `tics`, and then draws the frames."""
        for game, held in zip(self.games, buttons, strict=True):
            game.set_action(held)
        # Advance one tic at a time: given several, a lagging game can merge two and then deadlock.
        for tic in range(1, tics + 1):
            calls = [partial(game.advance_action, 1, tic == tics) for game in self.games]
            self._together(calls, TIC_TIMEOUT_S)

    def close(self) -> None:
        """Ends every game. Safe to call again."""
        self._kill()
        self._threads.shutdown()
        for game in self.games:
            game.close()  # frees its shared memory
        if self._network:
            self._network.close()
        self._port.release()
        self._folder.cleanup()

    def _configure(self, player: int, players: int, seed: int) -> vizdoom.DoomGame:
        game, port = vizdoom.DoomGame(), self._port.port
        game.load_config(str(Path(vizdoom.scenarios_path, SCENARIO)))
        game.set_vizdoom_path(str(self._launcher(player)))
        game.set_window_visible(False)
        game.set_screen_format(vizdoom.ScreenFormat.RGB24)
        game.set_screen_resolution(vizdoom.ScreenResolution.RES_160X120)
        game.set_episode_timeout(0)  # the env counts the steps, so that the games end together
        game.set_seed(seed)
        role = f"-join 127.0.0.1:{port}" if player else f"-host {players} -port {port} -netmode 0"
        game.add_game_args(f"{role} +viz_respawn_delay {NEVER_S} +viz_connect_timeout {START_TIMEOUT_S}")
        return game

    def _launcher(self, player: int) -> Path:
        """Writes a launch script that records the game's pid, and keeps its files in a temporary folder."""
        home = Path(self._folder.name, str(player))
        home.mkdir()
        binary = str(Path(vizdoom.__file__).with_name("vizdoom"))
        command = self._network.command(binary) if self._network else [binary]
        (script := home / "launch").write_text(
            f"#!/bin/sh\ncd {shlex.quote(str(home))} && echo $$ > pid\n"
            f'exec {shlex.join(command)} "$@" > log 2>&1\n'
        )
        script.chmod(0o700)
        return script

    def _together(self, calls: Sequence[Callable[[], object]], timeout_s: float) -> None:
        futures = [self._threads.submit(call) for call in calls]
        done, waiting = wait(futures, timeout_s, FIRST_EXCEPTION)
        failed = [future for future in done if future.exception()]
        if failed or waiting:
            self._kill()  # the others would spin for ever
            player = futures.index((failed or list(waiting))[0])
            problem = f"ended: {failed[0].exception()}" if failed else f"gave no answer in {timeout_s} s."
            raise SimulatorError(f"The game of player {player} {problem}")

    def _kill(self) -> None:
        for file in Path(self._folder.name).glob("*/pid"):
            with suppress(ValueError, psutil.Error):
                process = psutil.Process(int(file.read_text()))
                if Path(process.cwd()).samefile(file.parent):  # else the pid has been reused
                    process.kill()


def _private_network(allow_open_ports: bool) -> PrivateNetwork | None:
    """Isolates the games, since ViZDoom always binds its UDP ports on every interface."""
    try:
        return PrivateNetwork()
    except OSError as error:
        if allow_open_ports:
            return None
        raise ConfigError(
            "ViZDoom's games would be open to other machines, since this system gives them no network "
            f"namespace ({error}). Allow unprivileged user namespaces, or behind a firewall or in a "
            "container that publishes no ports, set env_config.allow_open_ports=true."
        ) from None

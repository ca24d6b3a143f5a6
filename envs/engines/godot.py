"""`env: godot`: a game made with the Godot RL Agents plugin, as an exported build or in the editor."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack, closing
from typing import Any

import numpy as np

from marl.devices.context import context
from marl.envs.adapters.results import TIME_LIMIT, ByAgent
from marl.envs.engines import godot_spaces
from marl.envs.engines.game import (
    Ending,
    Game,
    GameOptions,
    Parameters,
    Tick,
    arena_size,
    claim_editor,
)
from marl.envs.engines.godot_link import GodotLink
from marl.errors import ConfigError
from marl.schema import values as kinds
from marl.schema.section import setting
from marl.simulators.ports import listener_on, next_caller
from marl.simulators.process import NeverDialled, Simulator

logger = logging.getLogger("marl")
EDITOR_PORT = 11008
ONE_POLICY = "shared_policy"  # the plugin's default name
MOST_AGENTS = 100_000
SPARE_BYTES = 2**16  # of a message, for each agent's reward and info
# Frames of a fixed length, with no waiting between them.
PACE = ["--fixed-fps", "60", "--disable-vsync", "--audio-driver", "Dummy"]


class Options(GameOptions):
    """The `env_config` of `godot`."""

    action_repeat: kinds.PositiveCount | None = setting(
        None, "Physics ticks in each step. Default: that of the game's Sync node."
    )
    speedup: kinds.PositiveCount | None = setting(
        None,
        "Physics ticks in each frame. With cameras, it must divide `action_repeat`. Default: 1.",
    )

    @classmethod
    def launch_keys(cls) -> list[str]:
        return [*super().launch_keys(), "action_repeat", "speedup"]


class Godot(Game):
    """A Godot game. Its agents act at every step, and `done` comes with the next episode's observation."""

    revives = False  # the plugin asks even the dead for actions
    _link: GodotLink
    _longest: int  # the most bytes that a step's message can need
    _steps: int | None  # since the last reset; None before the first

    def __init__(self, **config: object) -> None:
        self._options = options = Options.check(config, "env_config.")
        self._running, self._renders = ExitStack(), bool(options.graphics)
        try:
            self._about = self._connect(context().seed)
            self._read_description()
            cameras = [key for seen, _ in self.spaces.values() for key in seen if seen[key].dtype == np.uint8]
            if cameras and options.graphics is False:
                raise ConfigError(f"env_config.graphics is false, but the camera {cameras[0]!r} needs them.")
            if cameras and (options.action_repeat or 1) % (options.speedup or 1):
                raise ConfigError(
                    f"With env_config.speedup={options.speedup}, the cameras would repeat old frames. "
                    "Remove it, or set env_config.action_repeat to a multiple of it."
                )
            if cameras and options.binary and not self._renders:
                self._renders = True
                self._reconnect(self._seed)
        except BaseException:
            self.close()
            raise

    def check_parameters(self, parameters: Parameters) -> None:
        if parameters:
            raise ConfigError(
                "curriculum: the protocol of Godot RL Agents cannot pass options to a game. Train each "
                "stage as a run of its own, with env_config.args and `start_from`."
            )

    def restart(self, seed: int | None, parameters: Parameters) -> Mapping[int, Tick]:
        # Only a launch seeds a game, and many games ignore a reset.
        seed = self._seed if seed is None else seed
        is_unused = self._steps is None and seed == self._seed
        if self._options.binary and self._options.relaunch and not is_unused:
            self._reconnect(seed)
        self._link.longest, self._steps = self._longest, 0
        return self._ticks(self._link.ask({"type": "reset"}, "reset"), is_step=False)

    def step(self, actions: Mapping[int, ByAgent]) -> Mapping[int, Tick]:
        chosen = [
            actions[arena][agent] if arena in actions else nothing
            for arena in range(self.num_arenas)
            for agent, nothing in self._no_actions.items()
        ]
        self._steps = (self._steps or 0) + 1
        return self._ticks(self._link.ask({"type": "action", "action": chosen}, "step"), is_step=True)

    def close(self) -> None:
        self._running.close()

    def _connect(self, seed: int) -> dict[str, Any]:
        """Ends any game, and starts one or waits for the editor's. Returns its description."""
        self.close()
        self._seed, self._steps = seed, None
        link = self._launch(self._options.binary) if self._options.binary else self._await_editor()
        self._link = self._running.enter_context(closing(link))
        return link.greet(self._options.patience_s)

    def _reconnect(self, seed: int) -> None:
        if self._connect(seed) != self._about:
            raise ConfigError(
                "The game's agents or spaces differ from one launch to the next. Keep them fixed."
            )

    def _launch(self, binary: str) -> GodotLink:
        options = self._options
        words = [
            binary,
            "--port={port}",
            f"--env_seed={self._seed}",
            f"--speedup={options.speedup or 1}",
            *PACE,
        ]
        if options.action_repeat:
            words.append(f"--action_repeat={options.action_repeat}")
        if not self._renders:
            words += ["--headless", "--disable-render-loop"]
        elif context().render_gpu is not None:
            words += ["--gpu-index", "{gpu}"]
        try:
            game = Simulator(
                [*words, *options.args],
                start_timeout_s=options.patience_s,
                dials_in=True,
                display=self._renders,
            )
        except NeverDialled as error:
            error.add_note("The game's main scene needs a Sync node whose control mode is Training.")
            raise
        self._running.enter_context(game)

        def status() -> str:
            game.ended()  # waits a moment for its exit status
            is_blind = not self._renders and self._steps is None
            return game.describe() + ("\nIf it needs a display, set env_config.graphics=true." * is_blind)

        return GodotLink(game.connection, status)

    def _await_editor(self) -> GodotLink:
        port, timeout_s = self._options.port or EDITOR_PORT, self._options.patience_s
        self._running.enter_context(claim_editor(port))
        try:
            listener = listener_on(port)
        except OSError as error:
            raise ConfigError(f"Cannot wait for the editor on port {port}: {error.strerror}.") from None
        logger.warning(
            f"env_config names no binary. Press Play in the Godot editor; marl waits on port {port}."
        )
        with listener:
            connection = next_caller(listener, timeout_s)
        if connection is None:
            raise NeverDialled(f"The editor did not connect to port {port} within {timeout_s:g} s.")
        return GodotLink(connection, lambda: "See the editor's output.")

    def _read_description(self) -> None:
        about = self._about
        try:
            total = int(about["n_agents"])
            if not 0 < total <= MOST_AGENTS:
                raise ValueError(f"n_agents must be from 1 to {MOST_AGENTS:,}")
            policies = about.get("agent_policy_names") or [ONE_POLICY] * total
            # Older plugins give one space for all agents.
            observed, acted = (
                each if isinstance(each, list) else [each] * total
                for each in (about["observation_space"], about["action_space"])
            )
            if not len(policies) == len(observed) == len(acted) == total:
                raise ValueError(f"it has {total} agents, and lists another number")
            size = arena_size([[str(each)] for each in policies], self._options.agents_per_arena)
            declared = list(zip(observed, acted, strict=True))
            pairs = [
                (godot_spaces.observation_space(o), godot_spaces.action_space(a)) for o, a in declared[:size]
            ]
        except ConfigError:
            raise
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
            raise self._link.error(f"described its agents wrongly ({error!r})") from None
        if declared != declared[:size] * (total // size):
            raise ConfigError(
                f"The game's arenas, taken as {size} agents each, differ in their spaces. Give each kind of "
                "agent its own policy_name, or set env_config.agents_per_arena."
            )
        names = self._name_agents(list(map(str, policies[:size])), total, self._options)
        self.spaces = dict(zip(names, pairs, strict=True))
        self._used = min(context().num_envs, self.num_arenas)
        self._readers = [(name, godot_spaces.readers(seen)) for name, (seen, _) in self.spaces.items()]
        self._no_actions = {
            name: godot_spaces.no_action(pair[1]) for name, pair in zip(names, pairs, strict=True)
        }
        self._longest = self.num_arenas * sum(
            godot_spaces.longest_text(seen) + SPARE_BYTES for seen, _ in pairs
        )

    def _ticks(self, reply: dict[str, Any], is_step: bool) -> dict[int, Tick]:
        total, ticks, index = self.num_arenas * len(self._readers), {}, 0
        for name in ("obs", "reward", "done", "info") if is_step else ("obs", "info"):
            values = reply.setdefault("info", [None] * total) if name == "info" else reply.get(name)
            if not isinstance(values, list) or len(values) != total:
                raise self._link.error(
                    f"sent `{name}` as {repr(values)[:100]}, not as a list for {total} agents"
                )
        observations, infos = reply["obs"], reply["info"]
        for arena in range(self._used):
            ticks[arena] = tick = Tick(is_void=self._steps == 1)
            for agent, readers in self._readers:
                key, info = "", infos[index]
                try:
                    tick.asking[agent] = seen = {}
                    for key, read in readers:
                        seen[key] = read(observations[index][key])
                    if info:
                        tick.infos[agent] = {**info}
                    if is_step:
                        reward = reply["reward"][index]
                        tick.rewards[agent] = np.nan if reward is None else float(reward)  # NaN comes as null
                        if reply["done"][index]:
                            tick.ended[agent] = Ending(bool(info and info.get(TIME_LIMIT)))
                except (KeyError, TypeError, ValueError) as error:
                    part = f"the observation {key!r}" if key not in seen else "the reward or the info"
                    raise self._link.error(f"sent {part} of {agent} wrongly ({repr(error)[:200]})") from None
                index += 1
        return ticks

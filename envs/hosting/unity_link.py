"""ML-Agents' low-level API, served on loopback only. This runs on the interpreter that has `mlagents_envs`.

Never import `mlagents_envs.envs` here: it downloads a list of builds.
"""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import grpc
import numpy as np
from mlagents_envs import rpc_communicator
from mlagents_envs.base_env import ActionTuple
from mlagents_envs.environment import UnityEnvironment
from mlagents_envs.side_channel.engine_configuration_channel import EngineConfigurationChannel
from mlagents_envs.side_channel.environment_parameters_channel import EnvironmentParametersChannel
from mlagents_envs.side_channel.stats_side_channel import StatsSideChannel

LONGEST_MESSAGE = 2**28  # bytes. gRPC's own limit of 4 MB is too low for many cameras
POLL_S = 0.1


class _Communicator(rpc_communicator.RpcCommunicator):
    """The stock one listens on every interface, and notices a dead player late or never."""

    pids: list[int] = []  # noqa: RUF012 (the player's processes; none for the editor)

    def create_server(self) -> None:
        """Starts the gRPC server."""
        self.check_port(self.port)
        options = [("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", LONGEST_MESSAGE)]
        self.server = grpc.server(ThreadPoolExecutor(1), options=options)
        self.unity_to_external = rpc_communicator.UnityToExternalServicerImplementation()
        rpc_communicator.add_UnityToExternalProtoServicer_to_server(self.unity_to_external, self.server)
        self.server.add_insecure_port(f"127.0.0.1:{self.port}")
        self.server.start()
        self.is_open = True

    def poll_for_timeout(self, poll_callback: object = None) -> None:
        """Waits for a message for as long as the player lives. marl's own deadlines end a hung one."""
        while not self.unity_to_external.parent_conn.poll(POLL_S):
            if self.pids and not any(map(_is_alive, self.pids)):
                raise ConnectionError("The player has ended")

    def initialize(self, inputs: Any, poll_callback: object = None) -> Any:
        """Answers the player's greeting, and returns it."""
        self.poll_for_timeout()
        greeting = self.unity_to_external.parent_conn.recv().unity_output
        self.exchange(inputs)
        return greeting


class _Environment(UnityEnvironment):
    """A UnityEnvironment on a communicator that already listens. It notes which observations are PNGs."""

    def __init__(self, communicator: _Communicator, **options: object) -> None:
        self._given = communicator
        self.is_image: dict[str, list[bool]] = {}
        super().__init__(base_port=communicator.port, **options)

    def _get_communicator(self, *unused: object) -> _Communicator:
        return self._given

    def _update_behavior_specs(self, output: Any) -> None:
        super()._update_behavior_specs(output)
        for name in self._env_specs.keys() - self.is_image.keys():
            first = output.rl_output.agentInfos[name].value[0]
            self.is_image[name] = [bool(each.compression_type) for each in first.observations]


class Link:
    """A server for one player. All that its methods take and return is plain data."""

    def __init__(self, port: int) -> None:
        self._communicator = _Communicator(0, port)
        self._parameters, self._statistics = EnvironmentParametersChannel(), StatsSideChannel()

    def has_dialled(self, wait_s: float) -> bool:
        """Whether the player's greeting arrives within this time."""
        return bool(self._communicator.unity_to_external.parent_conn.poll(wait_s))

    def greet(self, pids: list[int], seed: int, areas: int, engine: dict[str, float]) -> None:
        """Answers the player, whose processes are `pids`, and queues its `engine` settings."""
        self._communicator.pids, settings = pids, EngineConfigurationChannel()
        settings.set_configuration_parameters(**engine)
        channels = [settings, self._parameters, self._statistics]
        self._env = _Environment(self._communicator, seed=seed, num_areas=areas, side_channels=channels)

    def behaviours(self) -> dict[str, tuple[list[tuple[list[int], bool]], list[int], int]]:
        """By name: each observation's shape and if it is an image, the branches, and the continuous size."""
        return {
            name: (
                [(list(each.shape), is_image) for each, is_image in zip(seen, self._env.is_image[name])],  # noqa: B905
                list(acted.discrete_branches),
                acted.continuous_size,
            )
            for name, (seen, acted) in self._env.behavior_specs.items()
        }

    def reset(self, parameters: dict[str, float]) -> tuple[list[Any], dict[str, float]]:
        """Sets environment parameters, and resets the player. Returns what `step` does."""
        for name, value in parameters.items():
            self._parameters.set_float_parameter(name, value)
        self._env.reset()
        return self._message()

    def step(self, actions: dict[int, tuple[Any, Any]]) -> tuple[list[Any], dict[str, float]]:
        """Sends discrete and continuous actions, by agent id. An agent with none takes its first legal one.

        Returns the fields of a `Report` for each agent that ends or asks, and the player's statistics.
        """
        for name, spec in self._env.behavior_specs.items():
            asking, _ = self._env.get_steps(name)
            if len(asking):
                chosen = spec.action_spec.empty_action(len(asking))
                for branch, forbidden in enumerate(asking.action_mask or ()):
                    chosen.discrete[:, branch] = forbidden.argmin(1)
                for row, id in enumerate(asking.agent_id.tolist()):
                    if id in actions:
                        chosen.discrete[row], chosen.continuous[row] = actions[id]
                self._env.set_actions(name, ActionTuple(chosen.continuous, chosen.discrete))
        self._env.step()
        return self._message()

    def close(self) -> None:
        """Tells the player to quit, and stops the server."""
        self._communicator.close()

    def _message(self) -> tuple[list[Any], dict[str, float]]:
        reports = []
        for name, is_image in self._env.is_image.items():
            asking, ended = self._env.get_steps(name)
            masks = (
                ~np.concatenate(asking.action_mask, 1) if asking.action_mask else None
            )  # Unity's True forbids
            for steps in (ended, asking):
                seen = [_pixels(each) if is_image[index] else each for index, each in enumerate(steps.obs)]
                for row, id in enumerate(steps.agent_id.tolist()):
                    paid = float(steps.reward[row]), float(steps.group_reward[row])
                    is_cut = bool(ended.interrupted[row]) if steps is ended else None
                    mask = masks[row] if steps is asking and masks is not None else None
                    own = [each[row] for each in seen]
                    reports.append((id, name, int(steps.group_id[row]), *paid, is_cut, own, mask))
        given = self._statistics.get_and_reset_stats().items()
        return reports, {name: float(np.mean([value for value, _ in values])) for name, values in given}


def _pixels(images: np.ndarray) -> np.ndarray:
    """Undoes ML-Agents' decoding of PNGs: from floats `[B, C, H, W]` to bytes `[B, H, W, C]`."""
    return (images * 255 + 0.5).astype(np.uint8).transpose(0, 2, 3, 1)


def _is_alive(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] not in (b"Z", b"X")
    except (OSError, IndexError):
        return False

"""An env's process on marl's own interpreter, in which `marl.context()`, simulators and models work."""

import enum
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from gymnasium import spaces

from marl.devices.context import Context, current, process_default
from marl.devices.cuda import as_current
from marl.envs.adapters.base import Adapter, close_env
from marl.envs.adapters.detection import adapt
from marl.envs.adapters.results import OneReward, Outcome
from marl.envs.batched import Observation, Step
from marl.envs.hosting.channel import Channel
from marl.envs.hosting.commands import COMMANDS, Description, commands_of, kind_of
from marl.envs.hosting.process import SimulatorState, by_value, described_whole, from_value
from marl.envs.hosting.remote import revived
from marl.envs.hosting.server import Server, seed_globals
from marl.envs.specs.groups import Team
from marl.envs.specs.options import EnvOptions
from marl.perception import callers
from marl.processes import watchdog
from marl.simulators.process import all_simulators

RECORDS = (Outcome, OneReward, Observation, Step, Description)  # sent field by field, not as references


class HostServer(Server):
    """Runs the commands of one env. It asks the runner for model calls, and reports its simulators."""

    hosted: "HostedEnv"

    def __init__(self, files: dict[str, int]) -> None:
        super().__init__(files)
        self._requests = Channel(files["requests"], files["requests_memory"], by_value, from_value)
        self._turn = threading.Lock()
        self._reported: list[int] = []
        callers.model_server = self.ask
        watchdog.on_progress.append(partial(self.ask, "progress"))

    def ask(self, *request: object) -> Any:
        """Sends the runner a request and returns the answer, which comes only during a command."""
        with self._turn:
            self._requests.send(request)
            succeeded, value = self._requests.receive()
        if not succeeded:
            raise revived(value)
        return value

    def pack(self, value: Any) -> Any:
        if type(value) in RECORDS or (type(value) is type and value in RECORDS):
            return None
        if isinstance(value, Exception):
            return "error", described_whole(value)
        is_copied = isinstance(value, spaces.Space | enum.Enum | Team)
        return by_value(value) if is_copied else super().pack(value)

    def describe(self, error: BaseException) -> dict[str, Any]:
        self._report_simulators(failed=True)
        return described_whole(error)

    def call(self, function: Any, /, *arguments: object, **keywords: object) -> object:
        if function == "build":
            function = self._build
        elif isinstance(function, str) and function in COMMANDS:
            function = getattr(self.hosted.commands, function)
        value = super().call(function, *arguments, **keywords)
        self._report_simulators(failed=False)
        return value

    def _build(self, *arguments: Any) -> tuple["HostedEnv", object, tuple[bool, int]]:
        self.hosted = hosted = HostedEnv(*arguments)
        return hosted, hosted.env, kind_of(hosted.env)

    def _report_simulators(self, failed: bool) -> None:
        simulators = all_simulators()
        if (pids := [each.pid for each in simulators]) != self._reported or (failed and pids):
            self._reported = pids
            states = [
                SimulatorState(each.pid, each.port, failed and each.ended(), each.status(), each.describe())
                for each in simulators
            ]
            self.ask("simulators", states)


class HostedEnv:
    """The process's env, built in its context, and its commands."""

    def __init__(self, create: Callable[[Context], object], context: Context, options: EnvOptions) -> None:
        self._create, self._context, self._options = create, context, options
        self._kept = ExitStack()
        self._kept.enter_context(process_default(context))
        self._kept.enter_context(as_current(context.device))
        current.set(context)
        self.env = create(context)
        seed_globals(context.seed)  # its constructor may have imported torch
        self.commands = commands_of(self.env, options, context.num_envs)

    def neighbour(self) -> Adapter:
        """Builds a second env in this process, and returns its adapter."""
        here = replace(self._context, env_index=self._context.env_index + 1, seed=self._context.seed + 1)
        token = current.set(here)
        try:
            env = self._create(here)
        finally:
            current.reset(token)
        self._kept.callback(close_env, env)
        return adapt(env, self._options)

    def close(self) -> None:
        """Closes the env."""
        with self._kept:
            close_env(self.env)


def main(files: dict[str, int]) -> None:
    """Serves an env of marl's own interpreter."""
    HostServer(files).serve()

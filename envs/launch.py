"""Building a runner's envs, and closing them whatever happens."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from marl.devices.context import Context, process_default
from marl.envs.adapters import adapt
from marl.envs.batch import EnvBatch
from marl.envs.batched import BatchedEnv
from marl.envs.host import START_UP, Host, Lodging
from marl.envs.native import NativeBatch
from marl.envs.options import EnvOptions
from marl.envs.stack import StackedBatch
from marl.errors import INCURABLE
from marl.faults import events
from marl.faults.backoff import pause_after
from marl.simulators.process import simulators_of

logger = logging.getLogger("marl")
T = TypeVar("T")


@contextmanager
def open_envs(
    lodging: Lodging,
    contexts: Sequence[Context],
    options: EnvOptions,
    together: bool = True,
    retries: int = 0,
) -> Iterator[EnvBatch]:
    """One env for each context, or one BatchedEnv for them all.

    Without `together`, envs that have threads still take turns, for a debugger.
    """
    if options.one_at_a_time:
        lodging.finish_start = partial(_first_reset, options)
    hosts = [Host(contexts[0], lodging)]  # the batch shares this list, and puts successors into it
    together = together and lodging.threaded

    def survey() -> EnvBatch:
        if isinstance(hosts[0].env, BatchedEnv):
            lodging.also_owned[:] = [stray]
            return NativeBatch(hosts, options)
        return StackedBatch(hosts, len(contexts), options, together)

    stray = replace(
        contexts[0]
    )  # for threads that envs start; a copy, so that no one env owns their simulators
    with process_default(stray):
        try:
            batch = _build(hosts, 0, None, survey, retries)
            if isinstance(batch, StackedBatch):
                hosts += [Host(context, lodging) for context in contexts[1:]]
                begun = [host.start(START_UP, host.build) if together else None for host in hosts[1:]]
                for index, building in enumerate(begun, 1):
                    _build(hosts, index, building, partial(batch.take, index), retries)
            yield batch
        finally:
            for host in hosts:
                try:
                    host.close()
                except Exception:  # the other envs must still close
                    logger.exception("An env did not close.")
            for simulator in simulators_of([stray]):
                simulator.close()


def _first_reset(options: EnvOptions, env: Any, context: Context) -> None:
    """Some envs launch their simulator only then."""
    if isinstance(env, BatchedEnv):
        env.reset(np.arange(env.num_envs), [context.seed + index for index in range(env.num_envs)])
    else:
        adapt(env, options).reset(context.seed)


def _build(
    hosts: list[Host], index: int, begun: Future[Any] | None, then: Callable[[], T], retries: int
) -> T:
    failures = 0
    while True:
        host = hosts[index]
        try:
            begun.result() if begun and not failures else host.call(START_UP, host.build)
            return then()
        except Exception as error:
            failures += 1
            if isinstance(error, INCURABLE) or failures > retries:
                if failures > 1:
                    error.add_note(f"It was tried {failures} times.")
                raise
            runner = host.context.runner_index
            message = f"{host.name.capitalize()} of runner {runner} did not start, and is tried again."
            events.report(
                "env_restart", f"{message} {events.cause_of(error)}", error, runner=runner, env=index
            )
        hosts[index] = host.successor()
        host.close(failed=True)
        time.sleep(pause_after(failures + 1))

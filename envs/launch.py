"""Building a runner's envs, and closing them whatever happens."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from marl.devices.context import Context, process_default
from marl.envs.batch import EnvBatch, Groups
from marl.envs.batched import BatchedEnv
from marl.envs.host import Host
from marl.envs.native import NativeBatch
from marl.envs.stack import StackedBatch
from marl.simulators.process import simulators_of

logger = logging.getLogger("marl")


@contextmanager
def open_envs(
    creator: Callable[[Context], Any],
    contexts: Sequence[Context],
    groups: Groups = None,
    threaded: bool = False,
    together: bool = True,
) -> Iterator[EnvBatch]:
    """One env for each context, or one BatchedEnv for them all.

    `threaded` gives each env a thread of its own; without `together` they still take turns, for a debugger.
    """
    hosts = [Host(contexts[0], threaded)]
    together = together and threaded
    with process_default(contexts[0]):
        try:
            hosts[0].call("start-up", hosts[0].build, creator)
            if isinstance(hosts[0].env, BatchedEnv):
                yield NativeBatch(hosts[0], groups)
                return
            hosts += [Host(context, threaded) for context in contexts[1:]]
            begin = Host.start if together else Host.call
            for wait in [begin(host, "start-up", host.build, creator) for host in hosts[1:]]:
                if together:
                    wait()
            yield StackedBatch(hosts, groups, together)
        finally:
            for host in hosts:
                try:
                    host.close()
                except Exception:  # the other envs must still close
                    logger.exception("An env did not close.")
            # Those of an env that forgot them, or that failed half built.
            for simulator in simulators_of(contexts):
                simulator.close()

"""Building a runner's envs, and closing them whatever happens."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import TypeVar

from marl.devices.context import Context, process_default
from marl.envs.specs.options import EnvOptions
from marl.envs.vector.arena_pool import ArenaPool
from marl.envs.vector.batched_pool import BatchedEnvPool
from marl.envs.vector.pool import EnvPool
from marl.envs.vector.single_pool import SingleEnvPool
from marl.envs.vector.worker import START_UP, EnvWorker, WorkerOptions
from marl.errors import INCURABLE, ConfigError
from marl.processes import events
from marl.processes.backoff import pause_after
from marl.simulators.process import NeverDialled, simulators_of

logger = logging.getLogger("marl")
T = TypeVar("T")


@contextmanager
def open_envs(
    worker_options: WorkerOptions,
    contexts: Sequence[Context],
    options: EnvOptions,
    together: bool = True,
    retries: int = 0,
    shard_size: int | None = None,
) -> Iterator[EnvPool]:
    """A pool of one env for each context, or of one BatchedEnv for them all or for each `shard_size`.

    Of a game, it launches as many as it takes to have an arena for each context.
    Without `together`, envs that have threads still take turns.
    """
    worker_options = replace(worker_options, env_options=options)
    together, count = together and worker_options.threaded, len(contexts)
    if shard_size:
        shards = [contexts[start : start + shard_size] for start in range(0, count, shard_size)]
        contexts = [replace(shard[0], num_envs=len(shard), runner_envs=count) for shard in shards]
    workers: list[EnvWorker] = []  # the pool shares this list, and replaces failed ones
    # For threads that envs start. They are copies, so that no single env owns those threads' simulators.
    thread_contexts: list[Context] = []

    def add_worker(context: Context) -> None:
        thread_contexts.append(replace(context))
        stack.enter_context(process_default(thread_contexts[-1]))
        workers.append(worker_options.new_worker(context))

    def new_pool() -> EnvPool:
        if workers[0].is_batched:
            workers[0].contexts.append(thread_contexts[0])
            sizes = [each.num_envs for each in contexts] if shard_size else [count]
            return BatchedEnvPool(workers, sizes, options, together)
        if shard_size:
            raise ConfigError("env_shard_size divides a BatchedEnv, and this env is not one. Leave it out.")
        if arenas := workers[0].num_arenas:
            sizes = [min(arenas, count - start) for start in range(0, count, arenas)]
            return ArenaPool(workers, sizes, options, together)
        return SingleEnvPool(workers, [1] * count, options, together)

    with ExitStack() as stack:
        try:
            add_worker(contexts[0])
            pool = _build(workers, 0, None, new_pool, retries)
            if arenas := workers[0].num_arenas:  # a context for each game
                firsts = [(contexts[start], min(arenas, count - start)) for start in range(0, count, arenas)]
                contexts = [replace(first, num_envs=size, runner_envs=count) for first, size in firsts]
            if not workers[0].is_batched:
                workers += map(worker_options.new_worker, contexts[1:])
                begun = [worker.start(START_UP, worker.build) if together else None for worker in workers[1:]]
                for index, building in enumerate(begun, 1):
                    _build(workers, index, building, lambda: None, retries)
            elif shard_size:
                for index in range(1, len(contexts)):  # in turn, so that each one's threads find its context
                    add_worker(contexts[index])
                    workers[index].contexts.append(thread_contexts[index])
                    _build(workers, index, None, lambda: None, retries)
            yield pool
        finally:
            for worker in workers:
                try:
                    worker.close(failed=bool(worker.abandoned))
                except Exception:  # the other envs must still close
                    logger.exception("An env did not close.")
            for simulator in simulators_of(thread_contexts):
                simulator.close()


def _build(
    workers: list[EnvWorker], index: int, begun: Future[None] | None, then: Callable[[], T], retries: int
) -> T:
    """Builds `workers[index]`, or waits for the build that has `begun`. Retries if that or `then` fails."""
    failures = 0
    while True:
        worker = workers[index]
        try:
            if begun and not failures:
                begun.result()
            else:
                worker.call(START_UP, worker.build)
            return then()
        except Exception as error:
            failures += 1
            if isinstance(error, (*INCURABLE, NeverDialled)) or failures > retries:
                if failures > 1:
                    error.add_note(f"It was tried {failures} times.")
                raise
            runner = worker.context.runner_index
            what = f"{worker.name.capitalize()} of runner {runner} did not start, and is tried again."
            events.report(
                "env_restart",
                f"{what} {events.cause_of(error)}",
                error,
                runner=runner,
                env=worker.context.env_index,
            )
        workers[index] = worker.successor()
        worker.close(failed=True)
        time.sleep(pause_after(failures + 1))

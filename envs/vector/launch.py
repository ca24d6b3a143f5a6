"""Building a runner's envs, and closing them whatever happens."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np

from marl.devices.context import Context, process_default
from marl.envs.adapters.detection import adapt
from marl.envs.batched import BatchedEnv
from marl.envs.calling import reset_with
from marl.envs.specs.options import EnvOptions
from marl.envs.vector.batched_pool import BatchedEnvPool
from marl.envs.vector.pool import EnvPool
from marl.envs.vector.single_pool import SingleEnvPool
from marl.envs.vector.worker import START_UP, EnvWorker, WorkerOptions
from marl.errors import INCURABLE
from marl.processes import events
from marl.processes.backoff import pause_after
from marl.simulators.process import simulators_of

logger = logging.getLogger("marl")
T = TypeVar("T")


@contextmanager
def open_envs(
    worker_options: WorkerOptions,
    contexts: Sequence[Context],
    options: EnvOptions,
    together: bool = True,
    retries: int = 0,
) -> Iterator[EnvPool]:
    """A pool of one env for each context, or of one BatchedEnv for them all.

    Without `together`, envs that have threads still take turns, for a debugger.
    """
    if options.one_at_a_time:
        worker_options.finish_start = partial(_first_reset, options)
    workers = [worker_options.new_worker(contexts[0])]  # the pool shares this list, and replaces failed ones
    together = together and worker_options.threaded

    def new_pool() -> EnvPool:
        if isinstance(workers[0].env, BatchedEnv):
            worker_options.also_owned[:] = [thread_context]
            return BatchedEnvPool(workers, options)
        return SingleEnvPool(workers, len(contexts), options, together)

    # For threads that envs start; a copy, so that no one env owns their simulators.
    thread_context = replace(contexts[0])
    with process_default(thread_context):
        try:
            pool = _build(workers, 0, None, new_pool, retries)
            if isinstance(pool, SingleEnvPool):
                workers += map(worker_options.new_worker, contexts[1:])
                begun = [worker.start(START_UP, worker.build) if together else None for worker in workers[1:]]
                for index, building in enumerate(begun, 1):
                    _build(workers, index, building, partial(pool.take, index), retries)
            yield pool
        finally:
            for worker in workers:
                try:
                    worker.close(failed=worker.abandoned)
                except Exception:  # the other envs must still close
                    logger.exception("An env did not close.")
            for simulator in simulators_of([thread_context]):
                simulator.close()


def _first_reset(options: EnvOptions, env: object, context: Context) -> None:
    """Resets a new env, since some launch their simulator only then."""
    if isinstance(env, BatchedEnv):
        seeds = [context.seed + index for index in range(env.num_envs)]
        reset_with(options.reset_options, env.reset, np.arange(env.num_envs), seeds)
    else:
        adapt(env, options).reset(context.seed)


def _build(
    workers: list[EnvWorker], index: int, begun: Future[None] | None, then: Callable[[], T], retries: int
) -> T:
    """Builds `workers[index]`, unless that has `begun`, and returns `then()`. Retries if either fails."""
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
            if isinstance(error, INCURABLE) or failures > retries:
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

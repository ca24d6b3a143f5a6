"""Building a runner's envs as the settings ask: as one pool, or as a pool for each shard."""

import logging
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from marl.config.settings import Settings
from marl.devices.context import Context
from marl.envs.registry import own_shard_size
from marl.envs.vector.launch import open_envs
from marl.envs.vector.pool import EnvPool
from marl.envs.vector.worker import WorkerOptions
from marl.errors import ConfigError
from marl.sampling.shards.policy import give_way
from marl.sampling.shards.shard import in_thread

logger = logging.getLogger("marl")
LAUNCH_RETRIES = 2  # few, since an env that has never run is more often wrong than unlucky


def is_sharded(settings: Settings, evaluation: bool) -> bool:
    """Whether the training or the evaluation envs are sampled by shards."""
    return bool(settings.env_shard_size) or (settings.sampling == "async" and not evaluation)


def open_pools(
    settings: Settings,
    options: WorkerOptions,
    contexts: Sequence[Context],
    policy_lock: threading.RLock,
    stack: ExitStack,
) -> list[EnvPool]:
    """The pools, which `stack` closes. A shard is one env, or some or all of a BatchedEnv."""
    sharded, supervised = is_sharded(settings, contexts[0].evaluation), not settings.local
    options = replace(options, threaded=sharded or settings.stepping != "serial", supervised=supervised)
    if sharded:
        options = replace(options, independent=True, after_waiting=partial(give_way, policy_lock))
    retries = min(settings.max_restarts, LAUNCH_RETRIES) if supervised else 0

    def open_pool(own: Sequence[Context]) -> EnvPool:
        together, copy = supervised and not sharded, replace(options, also_owned=[])
        reading = settings.env_options(contexts[0].evaluation)
        return stack.enter_context(open_envs(copy, own, reading, together, retries))

    if sharded and (size := settings.env_shard_size or own_shard_size(settings.env, settings.env_config)):
        parts = [contexts[start : start + size] for start in range(0, len(contexts), size)]
        shards = [replace(part[0], num_envs=len(part), runner_envs=len(contexts)) for part in parts]
        if (first := open_pool(shards[:1])).steps_apart:
            raise ConfigError("env_shard_size divides a BatchedEnv, and this env is not one. Leave it out.")
        # In turn, so that the threads that each one starts find its context.
        return [first, *(open_pool([shard]) for shard in shards[1:])]
    if not sharded or settings.stepping == "serial":
        return [open_pool(contexts)]
    if not (first := open_pool(contexts[:1])).steps_apart:
        if first.has_simulators and first.num_envs > 1 and contexts[0].runner_index <= 1:
            logger.warning(
                "A BatchedEnv steps as one, so its envs wait for each other. Try env_shard_size=1."
            )
        return [first]
    openings = [in_thread(partial(open_pool, [each])) for each in contexts[1:]]
    for opening in openings:  # all end before any error is raised, so that `stack` closes each one
        opening.exception()
    return [first, *(opening.result() for opening in openings)]

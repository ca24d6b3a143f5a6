"""An env in another process, behind the interfaces that pools drive."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property

import numpy as np
from gymnasium.spaces import Space

from marl.envs.adapters.base import Adapter, UserEnv
from marl.envs.adapters.results import Outcome
from marl.envs.batched import BatchedEnv, Observation, Step
from marl.envs.curriculum import Heard, Options
from marl.envs.hosting.process import EnvProcess
from marl.envs.hosting.remote import Remote
from marl.envs.specs.spaces import EnvValue


class AdapterProxy(Adapter):
    """The adapter of a HostedEnv."""

    def __init__(self, hosted: Remote, process: EnvProcess) -> None:
        self.process, self._hosted, self._adapter, self.env = process, hosted, hosted.adapter, hosted.env
        self.groups, self.is_rllibs = self._adapter.groups, self._adapter.is_rllibs
        self._state: EnvValue = None
        self._reads_state = False

    @cached_property
    def inner(self) -> UserEnv:
        return self._adapter.inner

    @property
    def mask_method(self) -> str:
        return self._adapter.mask_method

    def try_options(self, options: Options, seed: int) -> Heard:
        return self._adapter.try_options(options, seed)

    def agents(self, first: Outcome) -> list[Hashable]:
        return self._hosted.agents()

    def spaces_of(self, agent: Hashable) -> tuple[Space, Space]:
        return self._adapter.spaces_of(agent)

    def reset(self, seed: int) -> Outcome:
        outcome, self._state = self._hosted.reset(seed, self.reset_options, self._reads_state)
        return outcome

    def step(self, actions: dict[Hashable, object]) -> Outcome:
        outcome, self._state = self._hosted.step(actions, self._reads_state)
        return outcome

    def begin_step(self, actions: dict[Hashable, object]) -> None:
        """Sends the actions, and returns at once."""
        self.process.send(self._hosted.step, actions, self._reads_state)

    def finish_step(self) -> Outcome:
        """The outcome of the step that has begun."""
        outcome, self._state = self.process.result()
        return outcome

    def state(self) -> EnvValue:
        self._reads_state = True
        return self._adapter.state() if self._state is None else self._state

    def render(self, insist: bool) -> np.ndarray | None:
        return self._adapter.render(insist)


class BatchedEnvProxy(BatchedEnv):
    """The BatchedEnv of a HostedEnv."""

    def __init__(self, hosted: Remote) -> None:
        self.env = hosted.env
        for name in (*BatchedEnv.__annotations__, "stand_in"):
            if hasattr(self.env, name):
                setattr(self, name, getattr(self.env, name))

    def reset(self, indices: np.ndarray, seeds: Sequence[int], **options: object) -> Observation:
        return self.env.reset(indices, seeds, **options)

    def step(self, actions: np.ndarray) -> Step:
        return self.env.step(actions)

    def baselines(self) -> Mapping[str, Callable[[Observation], np.ndarray]]:
        return self.env.baselines()

    def render(self, index: int) -> np.ndarray | None:
        return self.env.render(index)


class RestartingProxy(BatchedEnvProxy):
    """Likewise, for one that has a `restart`."""

    def restart(self, index: int) -> None:
        self.env.restart(index)


def proxy_of(hosted: Remote, process: EnvProcess) -> Adapter | BatchedEnv:
    """The proxy that suits a HostedEnv."""
    if not hosted.is_batched:
        return AdapterProxy(hosted, process)
    return (RestartingProxy if hosted.restarts_alone else BatchedEnvProxy)(hosted)

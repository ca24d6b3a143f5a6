"""What an experiment asks for, and the processes that follow from it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from marl.devices.inventory import Inventory
from marl.devices.packing import Demand, pack

RUNNER_GPUS = "num_gpus_per_env_runner"
RUNNER_CPUS = "num_cpus_per_env_runner"
EVALUATOR_GPUS = f"evaluation_config.{RUNNER_GPUS}"
EVALUATOR_CPUS = f"evaluation_config.{RUNNER_CPUS}"
LEARNER_GPUS = "num_gpus_per_learner"
LEARNER_CPUS = "num_cpus_per_learner"
TRAINER_CPUS = "num_cpus_for_main_process"


@dataclass(frozen=True)
class Request:
    """The settings that decide placement."""

    shares: dict[str, float]  # by setting name; evaluation runners default to the training runners' shares
    auto: bool  # the runners' GPU share is still to be chosen
    runners: int
    envs: int
    evaluators: int  # with none, evaluation envs live on the training runners
    evaluation_envs: int
    learners: int
    perception: str
    policy: str
    pins: tuple[int, ...] | None
    local: bool
    simulated: bool
    served: bool = False  # remote runners use one model server per GPU
    trainer_stays: bool = False  # on the first of several nodes, where it was launched

    def with_shares(self, changes: dict[str, float]) -> Self:
        """A copy with these shares changed."""
        return replace(self, shares=self.shares | changes)

    def without_cpus(self) -> Self:
        """A copy that asks for no CPUs."""
        return self.with_shares({key: 0 for key in self.shares if "cpus" in key})

    def fits(self, inventory: Inventory) -> bool:
        """Whether every process can be placed."""
        # Ray's scheduler knows nothing of pins, so the shares must fit both with and without them.
        ways = [self, replace(self, pins=None)] if self.pins else [self]
        return all(pack(list(way.demands()), inventory) is not None for way in ways)

    def demands(self) -> Iterator[Demand]:
        """Each process's demand, in the order of launch, which decides how Ray packs them."""
        shares, local = self.shares, self.local
        cpus, gpus = shares[RUNNER_CPUS], shares[RUNNER_GPUS]
        envs = self.envs + (0 if self.evaluators else self.evaluation_envs)
        # Whether the trainer's own process samples, and whether it learns.
        samples, learns = local or not self.runners, local or not self.learners
        own_cpus = max(shares[TRAINER_CPUS], cpus if samples else 0, shares[LEARNER_CPUS] if learns else 0)
        held = round((gpus if samples else 0) + (shares[LEARNER_GPUS] if learns else 0), 4)
        held = math.ceil(held) if held > 1 else held
        own_envs = max(self.runners, 1) * envs if samples else 0
        pin = self.pins[0] if self.pins and samples else None
        if local:
            own_envs += self.evaluators * self.evaluation_envs
            yield Demand("trainer", 0, 0, held, own_envs, learns, pin)
            return
        yield Demand("trainer", 0, own_cpus, held, own_envs, learns, pin, self.trainer_stays)
        for index in range(self.runners):
            yield Demand("runner", index + 1, cpus, gpus, envs, pin=self.pins[index] if self.pins else None)
        cpus, gpus = shares.get(EVALUATOR_CPUS, cpus), shares.get(EVALUATOR_GPUS, gpus)
        for index in range(self.evaluators):
            yield Demand("evaluation runner", index + 1, cpus, gpus, self.evaluation_envs)
        for index in range(self.learners):
            yield Demand("learner", index, shares[LEARNER_CPUS], shares[LEARNER_GPUS], learns=True)

"""The Ray actor that holds one remote runner."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import ray
from ray.actor import ActorHandle

from marl.cluster.failure import attempt
from marl.cluster.process_setup import set_up_process
from marl.cluster.remote_runners import Reply
from marl.cluster.scheduling import runner_options
from marl.cluster.shipping import Folders
from marl.cluster.startup import node_is_full
from marl.processes import events
from marl.sampling.runner import Runner, SharedState
from marl.sampling.spec import RunnerSpec

Create = Callable[..., Any]  # builds a PolicyRunner


class RunnerProcess:
    """Sets its process up for the runner's role, builds the runner, and passes calls on to it."""

    def __init__(self, create: Create, spec: RunnerSpec, folders: Folders, index: int) -> None:
        self._undo = ExitStack()
        # This comes first: CUDA reads its variables only once, and seeding may start it.
        role = set_up_process(spec.settings, folders, spec.plan, spec.role, index)
        assignment = self._undo.enter_context(role)
        self._runner = create(spec=spec, index=index, assignment=assignment, node_is_full=node_is_full)

    def reply(self, function: Callable[[Runner], object], shared: SharedState) -> Reply:
        """The function's result on the runner. An exception is returned, so that it keeps its type."""
        runner = self._runner
        value: object = attempt(runner.take_shared, shared) or attempt(function, runner)
        steps, episodes, recycle_reason, awaits_restart = runner.take_progress()
        return Reply(value, events.drain(), steps, episodes, recycle_reason, awaits_restart, runner.models())

    def stop(self) -> None:
        """Closes the runner's envs."""
        self._runner.stop()
        self._undo.close()


def launch_runner(
    create: Create, spec: RunnerSpec, folders: Folders, earlier: int, index: int
) -> ActorHandle:
    """Starts the actor of runner `index`, before whose role the plan has `earlier` runners."""
    demand = spec.plan.find(spec.role, index).demand
    options = runner_options(spec.plan, spec.role, index, spec.settings.env_vars)
    if ray.util.get_current_placement_group():  # a Tune trial's, which has no bundle for an idle trainer
        trainer = spec.plan.processes[0].demand
        options["placement_group_bundle_index"] = bool(trainer.cpus or trainer.gpus) + earlier + index - 1
    process = ray.remote(num_cpus=demand.cpus, num_gpus=demand.gpus, **options)(RunnerProcess)
    return process.remote(create, spec, folders, index)

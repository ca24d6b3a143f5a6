"""A runner: a pool of envs and the acting policy, in a process that holds their resources."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple, TypedDict

import numpy as np

from marl.devices.assignment import DeviceAssignment
from marl.devices.context import Context
from marl.devices.report import ProcessReport
from marl.envs.checker import Findings, examine
from marl.envs.specs.groups import Team
from marl.envs.vector.launch import open_envs
from marl.envs.vector.pool import EnvPool
from marl.envs.vector.worker import EnvWorker, WorkerOptions
from marl.perception import loading
from marl.perception.served import Ask
from marl.processes import events
from marl.processes.env_vars import variables_set
from marl.sampling import opponents, video
from marl.sampling.acting import TeamActor
from marl.sampling.episode_stats import Listeners
from marl.sampling.monitor import RunnerMonitor
from marl.sampling.rollout import Episode, Rollout
from marl.sampling.sampler import RngState, Sampler
from marl.sampling.spec import RunnerSpec
from marl.simulators.process import simulators_of

Weights = dict[str, dict[str, np.ndarray]]  # by group and name
EPISODE_EVENTS = ("on_episode_created", "on_episode_start", "on_episode_step", "on_episode_end")
LAUNCH_RETRIES = 2  # few, since an env that has never run is more often wrong than unlucky


class PolicyState(TypedDict, total=False):
    """The acting weights, the rounds of learning behind them, and the run's env steps."""

    rl_module: Weights
    version: int
    num_env_steps_sampled_lifetime: int


class SharedState(TypedDict, total=False):
    """What the trainer gives all its runners."""

    weights: PolicyState
    perception: dict[str, bytes]  # pushed weights files, by model


class Collected(NamedTuple):
    """A rollout, what the callbacks logged during it, and the runner's generator after it."""

    rollout: Rollout
    metrics: Mapping[str, object]
    rng: RngState


class Runner(ABC):
    """Samples, evaluates and checks envs. A subclass finds the env and builds the networks."""

    env: EnvPool  # those that `sample` steps

    def __init__(
        self, spec: RunnerSpec, index: int, assignment: DeviceAssignment, node_is_full: Callable[[], bool]
    ) -> None:
        self.spec, self.settings, self.worker_index, self.assignment = spec, spec.settings, index, assignment
        self.num_env_steps_sampled_lifetime = 0  # of the whole run, for schedules
        self._samplers: dict[bool, tuple[Sampler, ExitStack]] = {}  # by whether the envs are for evaluation
        self._salt: Sequence[int] = ()
        self._unequal: set[int] = set()  # see TeamRewards
        self._version = self._steps = self._episodes = 0
        self._cleanup = ExitStack()
        self._cleanup.enter_context(variables_set(self.settings.env_vars))
        self._monitor = RunnerMonitor(spec, index, node_is_full)
        self._cleanup.callback(self._monitor.close)
        self._cleanup.callback(loading.end_run)

    @property
    def team(self) -> Team:
        """The envs' agents and groups."""
        return self.env.team

    def make_env(self, server: Ask | None = None, salt: Sequence[int] = ()) -> list[Team]:
        """Builds the envs and returns their teams. Not the constructor's job: Ray would bury its errors."""
        self.stop_envs()
        loading.use_server(server)
        self._salt = salt
        self.env = self._sampler(self.spec.in_evaluation).envs
        if self.settings.evaluation_interval and not self.settings.evaluation_num_env_runners:
            self._sampler(evaluation=True)
        self._monitor.check_new_envs(str(self.assignment))
        return [sampler.envs.team for sampler, _ in self._samplers.values()]

    def mend(self) -> None:
        """Returns once no long restart holds up the training envs."""
        with self._calling_envs():
            self._sampler(evaluation=False).supervisor.mend()

    def take_shared(self, shared: SharedState) -> None:
        """Begins to use new weights, for the policy or for vision models."""
        if pushed := shared.get("perception"):
            for sampler, _ in self._samplers.values():  # or a reset could see with half of each
                sampler.supervisor.resets.wait()
            loading.push(pushed)
        self.set_state(shared.get("weights", {}))

    def set_state(self, state: PolicyState) -> None:
        """Takes whichever parts `state` has."""
        if "rl_module" in state:
            self._load_weights(state["rl_module"])
        self._version = state.get("version", self._version)
        if "num_env_steps_sampled_lifetime" in state:
            self.num_env_steps_sampled_lifetime = state["num_env_steps_sampled_lifetime"]

    def set_rng(self, state: RngState) -> None:
        """Goes on from a generator's state that `collect` returned, with new episodes."""
        self._sampler(self.spec.in_evaluation).set_rng(state)

    def collect(self, length: int) -> Collected:
        """A training rollout of `length` steps an env."""
        (rollout,) = self.sample(num_timesteps=length * self.env.num_envs)
        rng = self._sampler(evaluation=False).rng.bit_generator.state
        if (reason := self._monitor.recycle_reason) and not self._monitor.replaceable:
            events.report("runner_recycled", f"The trainer's envs are built again. {reason}", runner=0)
            self.make_env(salt=[self._version])
        return Collected(rollout, self.get_metrics(), rng)

    def sample(
        self,
        *,
        num_timesteps: int | None = None,
        num_episodes: int | None = None,
        explore: bool | None = None,
        force_reset: bool = False,
        **_: object,
    ) -> list[Any]:
        """As RLlib calls it: a list of Episodes for `num_episodes`, else a list of one Rollout."""
        sampler = self._sampler(self.spec.in_evaluation)
        if explore is None:
            explore = self.settings.evaluation_config.explore or not self.spec.in_evaluation
        samples: list[Episode] | list[Rollout]
        with self._calling_envs():
            if num_episodes is not None:
                explore_at = self.num_env_steps_sampled_lifetime if explore else None
                samples = sampler.play(sampler.draw_seeds(num_episodes), explore_at=explore_at)
                self._log_episodes(samples)
            else:
                if force_reset:
                    sampler.restart()
                timesteps = num_timesteps or self.settings.fragment_length * sampler.envs.num_envs
                samples = [self._rollout(sampler, timesteps, explore)]
        self._call_back("on_sample_end", samples=samples)
        return samples

    def evaluate(self, seeds: Sequence[int], timesteps: int = 0) -> tuple[list[Episode], int]:
        """Plays one episode a seed, or `timesteps`, on evaluation envs. Returns episodes and steps."""
        planned, explore = True in self._samplers, self.settings.evaluation_config.explore
        sampler = self._sampler(evaluation=True)
        try:
            with self._calling_envs():
                if timesteps:
                    sampler.restart()
                    rollout = self._rollout(sampler, timesteps, explore)
                    return rollout.episodes, rollout.steps
                explore_at = self.num_env_steps_sampled_lifetime if explore else None
                episodes = self._counted(sampler.play(seeds, explore_at=explore_at))
                return episodes, sum(map(len, episodes))
        finally:
            if not planned:
                self._samplers.pop(True)[1].close()

    def play(self, seeds: Sequence[int], baseline: str | None, for_evaluation: bool = True) -> list[Episode]:
        """Greedy or baseline episodes. The envs' own episodes are dropped."""
        with self._calling_envs():
            sampler = self._scoring_sampler() if for_evaluation else self._sampler(evaluation=False)
            return self._counted(sampler.play(seeds, baseline))

    def baselines(self) -> list[str]:
        """The names of the env's own baselines."""
        return list(self._scoring_sampler().envs.baselines)

    def record_video(self, seed: int) -> list[bytes]:
        """The frames of one greedy episode, as PNG files."""
        sampler, frames = self._scoring_sampler(), list[bytes]()

        def add_frame(env: int) -> None:
            if len(frames) <= video.LONGEST:
                frames.append(video.packed(sampler.envs.render(env, insist=True)))

        with self._calling_envs():
            self._counted(sampler.play([seed], watch=add_frame))
        return frames

    def report(self) -> ProcessReport:
        """What this runner really got."""
        return runner_report(self.assignment, [sampler.envs for sampler, _ in self._samplers.values()])

    def examine(self) -> Findings:
        """What random play finds, for `marl check`."""
        threaded = self.settings.env_stepping == "threads"
        with self._calling_envs():
            return examine(self.env.unsupervised(), self.settings.pays_agents, threaded)

    def get_metrics(self) -> Mapping[str, object]:
        """What callbacks have logged since the last call."""
        return {}

    def stop_envs(self) -> None:
        """Closes the envs, and ends every process that they started."""
        with self._monitor.watching():
            while self._samplers:
                self._samplers.popitem()[1][1].close()
        self._monitor.children.end()

    def stop(self) -> None:
        """Closes the envs, and leaves the process as it was found."""
        self.stop_envs()
        self._cleanup.close()

    @abstractmethod
    def _find_creator(self) -> Callable[[Context], object]:
        """The function that builds one env."""

    @abstractmethod
    def _build_actor(self, team: Team, seed: int) -> TeamActor:
        """An actor for a new pool of envs. All share the weights that `_load_weights` sets."""

    @abstractmethod
    def _load_weights(self, weights: Weights) -> None: ...

    def _listens(self, event: str) -> bool:
        """Whether any callback wants this event of an episode."""
        return False

    def _call_back(self, event: str, **keywords: object) -> None:  # noqa: B027
        """Passes one of RLlib's events to the callbacks."""

    def _announce(self, worker: EnvWorker) -> None:  # noqa: B027
        """Tells the callbacks of a new env."""

    def _log_episodes(self, episodes: list[Episode]) -> None:  # noqa: B027
        """Adds these episodes' statistics to the metrics."""

    def _rollout(self, sampler: Sampler, timesteps: int, explore: bool) -> Rollout:
        length = -(-timesteps // sampler.envs.num_envs)
        rollout = sampler.collect(length, self.num_env_steps_sampled_lifetime, explore)
        rollout.version = self._version
        self._steps += rollout.steps
        self._episodes += len(rollout.episodes)
        return rollout

    def _counted(self, episodes: list[Episode]) -> list[Episode]:
        self._steps += sum(map(len, episodes))
        self._episodes += len(episodes)
        return episodes

    def _scoring_sampler(self) -> Sampler:
        """The training envs serve, which saves starting simulators again, unless evaluation's differ."""
        apart = bool(
            self.spec.in_evaluation or self.env.stand_in or self.settings.evaluation_config.env_config
        )
        if apart and False in self._samplers:  # there may be no room for both
            with self._monitor.watching():
                self._samplers.pop(False)[1].close()
        return self._sampler(apart)

    def _sampler(self, evaluation: bool) -> Sampler:
        """The sampler of the training or the evaluation envs, which are built at first use."""
        if evaluation not in self._samplers:
            with self._calling_envs(), ExitStack() as stack, self._monitor.watchdog.patient():
                self._samplers[evaluation] = self._open_sampler(evaluation, stack), stack.pop_all()
        return self._samplers[evaluation][0]

    def _open_sampler(self, evaluation: bool, stack: ExitStack) -> Sampler:
        settings, monitor, supervised = self.settings, self._monitor, not self.settings.local
        create, threaded = self._find_creator(), settings.env_stepping == "threads"
        contexts = self.spec.env_contexts(self.assignment, self.worker_index, evaluation, self._salt)
        options = WorkerOptions(create, threaded, monitor.watchdog, monitor.children, supervised)
        retries = min(settings.max_restarts, LAUNCH_RETRIES) if supervised else 0
        envs = stack.enter_context(open_envs(options, contexts, settings.env_options(), supervised, retries))
        actor = self._build_actor(envs.team, contexts[0].seed)
        envs.on_rebuilt = self._announce
        for worker in envs.workers:
            self._announce(worker)
        envs.scripts = opponents.scripts_for(envs, settings)

        def tell(event: str, episode: Episode, env_index: int) -> None:
            self._call_back(event, episode=episode, env=envs.worker_of(env_index).env, env_index=env_index)

        listeners: Listeners = {
            event: partial(tell, event) for event in EPISODE_EVENTS if self._listens(event)
        }
        return Sampler(envs, actor, settings, listeners, monitor, self._unequal)

    @contextmanager
    def _calling_envs(self) -> Iterator[None]:
        """Arms the deadlines, and adds the placement to an error about CUDA."""
        try:
            with self._monitor.watching():
                yield
        except Exception as error:
            self.assignment.explain(error)
            raise


def runner_report(assignment: DeviceAssignment, pools: Sequence[EnvPool]) -> ProcessReport:
    """The devices, envs, simulators and models that a runner really has."""
    simulators = simulators_of([worker.context for pool in pools for worker in pool.workers])
    models = loading.loaded_models()
    return assignment.report() | {
        "envs": sum(pool.num_envs for pool in pools),
        "batched": not all(pool.steps_apart for pool in pools),
        "simulators": [{"pid": simulator.pid, "port": simulator.port} for simulator in simulators],
        "models": [{"class": type(model.module).__name__, "device": model.device} for model in models],
    }

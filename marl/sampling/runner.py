"""A runner: a pool of envs and the acting policy, in a process that holds their resources."""

import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypedDict
from weakref import WeakValueDictionary

import numpy as np

from marl.devices.assignment import DeviceAssignment
from marl.devices.report import ProcessReport
from marl.envs.checker import Findings, examine
from marl.envs.probe import Probe, probe
from marl.envs.specs.groups import Team
from marl.envs.vector.pool import EnvPool
from marl.envs.vector.worker import EnvWorker, WorkerOptions
from marl.perception import callers, loading
from marl.perception.callers import Ask
from marl.processes import events
from marl.processes.env_vars import variables_set
from marl.sampling import opponents, video
from marl.sampling.acting import Act, Policy, TeamActor
from marl.sampling.episode_stats import Listeners
from marl.sampling.monitor import RunnerMonitor
from marl.sampling.opponents import PastActors, PastWeights, Weights
from marl.sampling.rollout import Episode, Rollout
from marl.sampling.sampler import RngState, Sampler, Way
from marl.sampling.shards.opening import is_sharded, open_pools
from marl.sampling.shards.policy import SharedPolicy
from marl.sampling.shards.shard import Shard
from marl.sampling.shards.sharded_sampler import Delivery, ShardedSampler
from marl.sampling.spec import NextEpisodes, RunnerSpec

AnySampler = Sampler | ShardedSampler
logger = logging.getLogger("marl")
ONE_A_PROCESS = (
    "Evaluation's envs are built beside those of training. If a process can hold only one, set "
    "evaluation_num_env_runners=1 without local mode, or env_stepping=processes."
)
EPISODE_EVENTS = ("on_episode_created", "on_episode_start", "on_episode_step", "on_episode_end")


class PolicyState(TypedDict, total=False):
    """The acting weights, the rounds of learning behind them, the run's env steps, and what to play."""

    rl_module: Weights
    version: int
    num_env_steps_sampled_lifetime: int
    stage: int
    acting: str  # in evaluation: greedy or sampling
    opponents: dict[str, PastWeights]


class SharedState(TypedDict, total=False):
    """What the trainer gives all its runners."""

    weights: PolicyState
    perception: dict[str, bytes]  # pushed weights files, by model


class Collected(NamedTuple):
    """A rollout, what the callbacks logged during it, and the runner's generator after it."""

    rollout: Rollout
    metrics: Mapping[str, object]
    rng: RngState


class Delivered(NamedTuple):
    """Likewise, for what shards have sampled at their own pace."""

    delivery: Delivery
    metrics: Mapping[str, object]
    rng: RngState


class Runner(ABC):
    """Samples, evaluates and checks envs. A subclass finds the env and builds the networks."""

    env: EnvPool  # those that `sample` steps, or their first shard

    def __init__(
        self, spec: RunnerSpec, index: int, assignment: DeviceAssignment, node_is_full: Callable[[], bool]
    ) -> None:
        self.spec, self.settings, self.worker_index, self.assignment = spec, spec.settings, index, assignment
        self.num_env_steps_sampled_lifetime = 0  # of the whole run, for schedules
        self._samplers: dict[bool, tuple[AnySampler, ExitStack]] = {}  # by whether they are for evaluation
        self._lock = threading.RLock()  # shards take turns at the policy and the callbacks
        self._salt: Sequence[int] = ()
        self._next_episodes = NextEpisodes()
        self._samples = bool(self.settings.evaluation_config.explore)  # in evaluation
        self._built_actors = WeakValueDictionary[tuple[int, str], Policy]()  # of past versions in play
        self._version = self._steps = self._episodes = 0
        self._cleanup = ExitStack()
        self._cleanup.enter_context(variables_set(self.settings.env_vars))
        self._monitor = RunnerMonitor(spec, index, node_is_full)
        self._cleanup.callback(self._monitor.close)
        loading.begin_run(spec.log_dir, self.settings.pin_factories)
        self._cleanup.callback(loading.end_run, spec.log_dir)

    @property
    def team(self) -> Team:
        """The envs' agents and groups."""
        return self.env.team

    def build_envs(self, server: Ask | None = None, salt: Sequence[int] = ()) -> list[Team]:
        """Builds the envs and returns their teams. Not the constructor's job: Ray would bury its errors."""
        self.stop_envs()
        callers.model_server = server
        self._salt = salt
        self.env = self._sampler(self.spec.in_evaluation).envs
        if self.settings.evaluation_interval and not self.settings.evaluation_num_env_runners:
            self._sampler(evaluation=True)
        self._monitor.check_new_envs(str(self.assignment))
        return [pool.team for pool in self._pools()]

    def mend(self) -> None:
        """Returns once no long restart holds up the training envs."""
        if isinstance(sampler := self._sampler(evaluation=False), Sampler):
            with self._calling_envs():
                sampler.supervisor.mend()

    def take_shared(self, shared: SharedState) -> None:
        """Begins to use new weights, for the policy or for vision models."""
        if pushed := shared.get("perception"):
            for sampler, _ in self._samplers.values():  # or a reset could see with half of each
                sampler.settle()
            loading.push(self.spec.log_dir, pushed)
        self.set_state(shared.get("weights", {}))

    def set_state(self, state: PolicyState) -> None:
        """Takes whichever parts `state` has."""
        with self._lock:
            if "rl_module" in state:
                self._load_weights(state["rl_module"])
            self._version = state.get("version", self._version)
        self._next_episodes.stage = state.get("stage", self._next_episodes.stage)
        if "acting" in state:
            self._samples = state["acting"] == "sampling"
        if "opponents" in state:
            offers = state["opponents"].items()
            self._next_episodes.opponents = {group: self._past_actors(past) for group, past in offers}
        if "num_env_steps_sampled_lifetime" in state:
            self.num_env_steps_sampled_lifetime = state["num_env_steps_sampled_lifetime"]

    def set_rng(self, state: RngState) -> None:
        """Goes on from a generator's state that `collect` returned, with new episodes."""
        self._sampler(self.spec.in_evaluation).set_rng(state)

    def collect(self, length: int) -> Collected:
        """A training rollout of `length` steps an env."""
        (rollout,) = self.sample(num_timesteps=length * _size(self._sampler(self.spec.in_evaluation)))
        rng = self._sampler(evaluation=False).rng_state()
        self._recycle_if_due()
        return Collected(rollout, self.get_metrics(), rng)

    def deliver(self, share: int, queued: Mapping[int, int], wanted: int, timeout_s: float) -> Delivered:
        """As ShardedSampler's."""
        sampler = self._sampler(evaluation=False)
        assert isinstance(sampler, ShardedSampler)
        with self._explaining():
            delivery = sampler.deliver(share, queued, wanted, timeout_s)
        if rollouts := [fragment.rollout for fragment in delivery.fragments]:
            self._steps += sum(rollout.steps for rollout in rollouts)
            self._episodes += sum(len(rollout.episodes) for rollout in rollouts)
            self._call_back("on_sample_end", streamed=True, samples=rollouts)
            self._recycle_if_due()
        return Delivered(delivery, self.get_metrics(streamed=True), sampler.rng_state())

    def drop_samples(self) -> None:
        """Forgets what shards have sampled and not delivered."""
        if False in self._samplers and isinstance(sampler := self._sampler(False), ShardedSampler):
            sampler.drop_samples()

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
            explore = self._samples or not self.spec.in_evaluation
        samples: list[Episode] | list[Rollout]
        with self._calling_envs():
            if num_episodes is not None:
                samples = sampler.play(sampler.draw_seeds(num_episodes), self._way(explore))
                self._log_episodes(samples)
            else:
                if force_reset:
                    sampler.restart()
                timesteps = num_timesteps or self.settings.fragment_length * _size(sampler)
                samples = [self._rollout(sampler, timesteps, explore)]
        self._call_back("on_sample_end", samples=samples)
        return samples

    def evaluate(self, seeds: Sequence[int], timesteps: int = 0) -> tuple[list[Episode], int]:
        """Plays one episode a seed, or `timesteps`, on evaluation envs. Returns episodes and steps."""
        with self._evaluation_sampler() as sampler:
            if timesteps:
                sampler.restart()
                rollout = self._rollout(sampler, timesteps, self._samples)
                return rollout.episodes + rollout.failed, rollout.steps
            episodes = self._counted(sampler.play(seeds, self._way(self._samples)))
            return episodes, sum(map(len, episodes))

    def play(
        self, seeds: Sequence[int], baseline: str | None, for_evaluation: bool = True, other_way: bool = False
    ) -> list[Episode]:
        """Episodes of a baseline, or of the policy as it acts in evaluation. The envs' own are dropped."""
        way = Way(baseline) if baseline else self._way(self._samples != other_way)
        with self._calling_envs():
            sampler = self._scoring_sampler() if for_evaluation else self._sampler(evaluation=False)
            return self._counted(sampler.play(seeds, way))

    def play_both_ways(self, seeds: Sequence[int], is_last: bool) -> list[list[Episode]]:
        """Greedy episodes, and sampled ones. Unless training is over, it keeps its own envs if it can."""
        with ExitStack() as stack:
            stack.enter_context(self._calling_envs())
            if is_last:
                sampler = self._scoring_sampler()
            elif True not in self._samplers and self._envs_hold_resources():
                sampler = self._sampler(evaluation=False)  # the plan has no room for more
            else:
                sampler = stack.enter_context(self._evaluation_sampler())
            ways = [self._way(samples)._replace(unheard=True) for samples in (False, True)]
            return [self._counted(sampler.play(seeds, way)) for way in ways]

    def baselines(self) -> list[str]:
        """The names of the env's own baselines."""
        return list(self._scoring_sampler().envs.baselines)

    def record_video(self, seed: int) -> list[bytes]:
        """The frames of one episode of the policy, as PNG files."""
        sampler, frames = self._scoring_sampler(), list[bytes]()

        def add_frame(envs: EnvPool, env: int) -> None:
            if len(frames) <= video.LONGEST:
                frames.append(video.packed(envs.render(env, insist=True)))

        with self._calling_envs():
            played = self._counted(sampler.play([seed], self._way(self._samples)._replace(watch=add_frame)))
        if (steps := sum(map(len, played))) > video.LONGEST:
            logger.warning(f"The video shows the first {video.LONGEST:,} of the episode's {steps:,} steps.")
        return frames

    def report(self) -> ProcessReport:
        """What this runner really got."""
        return runner_report(self.spec, self.assignment, self._pools())

    def models(self) -> loading.Uses:
        """The vision models that its envs see through."""
        return loading.uses(self.spec.log_dir)

    def examine(self) -> Findings:
        """What random play finds, for `marl check`."""
        with self._calling_envs():
            return examine(self.env.unsupervised(), self.settings.pays_agents, self.settings.stepping)

    def probe(self) -> Probe | None:
        """What `marl check` finds of one env in its own process."""
        with self._calling_envs():
            return probe(self.env.unsupervised())

    def get_metrics(self, streamed: bool = False) -> Mapping[str, object]:
        """What callbacks have logged since the last call. Async training, which is `streamed`, logs apart."""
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
    def _worker_options(self) -> WorkerOptions:
        """How one env is built."""

    @abstractmethod
    def _build_actor(self, team: Team, seed: int) -> TeamActor:
        """An actor for a new pool of envs. All share the weights that `_load_weights` sets."""

    @abstractmethod
    def _load_weights(self, weights: Weights) -> None: ...

    def _actor_with(self, group: str, weights: Mapping[str, np.ndarray]) -> Policy:
        """For self-play: a new actor of a learning group, with weights of its own."""
        raise NotImplementedError

    def _listens(self, event: str) -> bool:
        """Whether any callback wants this event of an episode."""
        return False

    def _call_back(self, event: str, streamed: bool = False, **keywords: object) -> None:  # noqa: B027
        """Passes one of RLlib's events to the callbacks."""

    def _announce(self, worker: EnvWorker) -> None:  # noqa: B027
        """Tells the callbacks of a new env."""

    def _log_episodes(self, episodes: list[Episode]) -> None:  # noqa: B027
        """Adds these episodes' statistics to the metrics."""

    def _past_actors(self, past: PastWeights) -> PastActors:
        actors = {}
        for group, weights in past.weights.items():
            # Version 0 may be given anew, with weights that were loaded.
            built = self._built_actors.get((past.id, group)) if past.id else None
            actors[group] = self._built_actors[past.id, group] = built or self._actor_with(group, weights)
        return PastActors(past.id, actors)

    def _envs_hold_resources(self) -> bool:
        """Whether the envs have a GPU share, or processes that they or `marl.Simulator` have launched."""
        has_simulators = any(each.simulators() for each in self.env.workers)
        return bool(self.assignment.share or has_simulators or self._monitor.children.tree.known)

    def _pools(self) -> list[EnvPool]:
        return [pool for sampler, _ in self._samplers.values() for pool in sampler.pools]

    def _recycle_if_due(self) -> None:
        if (reason := self._monitor.recycle_reason) and not self._monitor.replaceable:
            events.report("runner_recycled", f"The trainer's envs are built again. {reason}", runner=0)
            self.build_envs(salt=[self._version])

    def _rollout(self, sampler: AnySampler, timesteps: int, explore: bool) -> Rollout:
        length = -(-timesteps // _size(sampler))
        rollout = sampler.collect(length, self.num_env_steps_sampled_lifetime, explore)
        rollout.version = self._version
        self._steps += rollout.steps
        self._episodes += len(rollout.episodes)
        return rollout

    def _counted(self, episodes: list[Episode]) -> list[Episode]:
        self._steps += sum(map(len, episodes))
        self._episodes += len(episodes)
        return episodes

    def _way(self, samples: bool) -> Way:
        return Way(explore_at=self.num_env_steps_sampled_lifetime if samples else None)

    @contextmanager
    def _evaluation_sampler(self) -> Iterator[AnySampler]:
        """Envs that were not planned for are closed again."""
        planned = True in self._samplers
        sampler = self._sampler(evaluation=True)
        try:
            with self._calling_envs():
                yield sampler
        finally:
            if not planned:
                self._samplers.pop(True)[1].close()

    def _scoring_sampler(self) -> AnySampler:
        """The training envs serve, which saves starting simulators again, unless evaluation's differ."""
        apart = bool(
            self.spec.in_evaluation or self.env.stand_in or self.settings.evaluation_config.env_config
        )
        if apart and False in self._samplers:  # there may be no room for both
            with self._monitor.watching():
                self._samplers.pop(False)[1].close()
        return self._sampler(apart)

    def _sampler(self, evaluation: bool) -> AnySampler:
        """The sampler of the training or the evaluation envs, which are built at first use."""
        if evaluation not in self._samplers:
            with self._calling_envs(), ExitStack() as stack, self._monitor.watchdog.starting_up():
                try:
                    self._samplers[evaluation] = self._open_sampler(evaluation, stack), stack.pop_all()
                except Exception as error:
                    if self._samplers and evaluation:
                        error.add_note(ONE_A_PROCESS)
                    raise
        return self._samplers[evaluation][0]

    def _open_sampler(self, evaluation: bool, stack: ExitStack) -> AnySampler:
        contexts = self.spec.env_contexts(self.assignment, self.worker_index, evaluation, self._salt)
        monitor, options = self._monitor, self._worker_options()
        options = replace(options, watchdog=monitor.watchdog, children=monitor.children)
        pools = open_pools(self.settings, options, contexts, self._lock, stack)
        with monitor.state_guard.for_trainer():
            actor = self._build_actor(pools[0].team, contexts[0].seed)
        act = monitor.timed("the policy", actor.act)
        if not is_sharded(self.settings, evaluation):
            return self._new_sampler(pools[0], actor, act)

        def progress() -> tuple[int, int]:
            return self._version, self.num_env_steps_sampled_lifetime

        policy, shards = SharedPolicy(act, self._lock), []
        for pool in pools:
            own = actor.reseeded(pool.workers[0].context.seed)
            own_act = monitor.timed("the policy", own.act)
            shards.append(Shard(partial(self._new_sampler, pool, own), policy, own_act, progress))
        return stack.enter_context(closing(ShardedSampler(shards, progress)))

    def _new_sampler(self, envs: EnvPool, actor: TeamActor, act: Act) -> Sampler:
        envs.on_rebuilt = self._announce
        for worker in envs.workers:
            self._announce(worker)
        envs.scripts = opponents.scripts_for(envs, self.settings)
        here = envs.workers[0].context
        streamed = self.settings.sampling == "async" and not here.evaluation

        def tell(event: str, episode: Episode, env: int) -> None:
            user_env, index = envs.worker_of(env).user_env, here.env_index + env
            self._call_back(event, streamed, episode=episode, env=user_env, env_index=index)

        listeners: Listeners = {
            event: partial(tell, event) for event in EPISODE_EVENTS if self._listens(event)
        }
        return Sampler(envs, actor, self.settings, listeners, self._monitor, act, self._next_episodes)

    @contextmanager
    def _calling_envs(self) -> Iterator[None]:
        """Arms the deadlines."""
        with self._explaining(), self._monitor.watching():
            yield

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        """Adds the placement to an error about CUDA."""
        try:
            yield
        except Exception as error:
            self.assignment.explain(error)
            raise


def _size(sampler: AnySampler) -> int:
    return sum(pool.num_envs for pool in sampler.pools)


def runner_report(spec: RunnerSpec, assignment: DeviceAssignment, pools: Sequence[EnvPool]) -> ProcessReport:
    """The devices, envs, simulators and models that a runner really has."""
    simulators = [each for pool in pools for worker in pool.workers for each in worker.simulators()]
    models = loading.loaded_models(spec.log_dir)
    return assignment.report() | {
        "envs": sum(pool.num_envs for pool in pools),
        "batched": not all(pool.steps_apart for pool in pools),
        "simulators": [{"pid": simulator.pid, "port": simulator.port} for simulator in simulators],
        "models": [{"class": type(model.module).__name__, "device": model.device} for model in models],
    }

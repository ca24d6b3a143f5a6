"""A runner: a pool of envs and the acting policy, in a process that holds their resources."""

import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypedDict
from weakref import WeakValueDictionary

import numpy as np

from marl.devices.assignment import DeviceAssignment
from marl.devices.context import Context
from marl.devices.report import ProcessReport
from marl.envs import video
from marl.envs.checker import Findings, examine
from marl.envs.probe import Probe, probe
from marl.envs.registry import own_shard_size
from marl.envs.specs.groups import Team
from marl.envs.specs.options import EnvOptions
from marl.envs.vector.launch import open_envs
from marl.envs.vector.pool import EnvPool
from marl.envs.vector.worker import EnvWorker, WorkerOptions
from marl.errors import ConfigError
from marl.perception import callers, loading
from marl.perception.callers import Ask
from marl.perception.model import core_of
from marl.processes import events
from marl.processes.env_vars import variables_set
from marl.recordings.format import Header, team_difference
from marl.recordings.tap import EpisodeTap
from marl.sampling import opponents
from marl.sampling.acting import Policy, TeamActor
from marl.sampling.episode_stats import Listeners
from marl.sampling.monitor import RunnerMonitor
from marl.sampling.opponents import PastActors, PastWeights, Weights
from marl.sampling.rollout import Episode, Rollout
from marl.sampling.sampler import RANDOM, PlayOptions, RngState, Sampler
from marl.sampling.spec import NextEpisodes, RunnerSpec
from marl.sampling.stream import Backlog, Request, Stream

logger = logging.getLogger("marl")
LAUNCH_RETRIES = 2  # few, since an env that has never run is more often wrong than unlucky
LAST_STEP_S = 5.0  # how long a run that stops waits for async envs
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
    """The state that the trainer sends to all its runners."""

    weights: PolicyState
    perception: dict[str, bytes]  # pushed weights files, by model


class Sample(NamedTuple):
    """A training rollout, what the callbacks logged during it, and the runner's generator after it."""

    rollout: Rollout
    metrics: Mapping[str, object]
    rng: RngState
    backlog: Backlog | None = None  # with async sampling
    recorded: Sequence[bytes] = ()  # with `output`: episodes, as a recording's messages


class _FilmIsFull(Exception):
    """Ends an episode that is longer than a video may be."""


class Runner(ABC):
    """Samples, evaluates and checks envs. A subclass finds the env and builds the networks."""

    def __init__(
        self, spec: RunnerSpec, index: int, assignment: DeviceAssignment, node_is_full: Callable[[], bool]
    ) -> None:
        self.spec, self.settings, self.worker_index, self.assignment = spec, spec.settings, index, assignment
        self.num_env_steps_sampled_lifetime = 0  # of the whole run, for schedules
        self._samplers: dict[bool, tuple[Sampler, ExitStack]] = {}  # by whether they are for evaluation
        self._stream: Stream | None = None  # with async sampling, it drives the training sampler
        self._lock = threading.RLock()  # for weights and callbacks, which the stream's thread uses too
        self._salt: Sequence[int] = ()
        self._next_episodes = NextEpisodes()
        self._samples = bool(self.settings.evaluation_config.explore)  # in evaluation
        self._built_actors = WeakValueDictionary[tuple[int, str], Policy]()  # of past versions in play
        self._version = self._steps = self._episodes = 0
        self._env: EnvPool | None = None
        self._recorded_team: Team | None = None  # in an offline run
        self._tap: EpisodeTap | None = None  # it outlasts the envs, and so do its last episodes
        self._cleanup = ExitStack()
        self._cleanup.enter_context(variables_set(self.settings.env_vars))
        self._monitor = RunnerMonitor(spec, index, node_is_full)
        self._cleanup.callback(self._monitor.close)
        loading.begin_run(spec.log_dir, self.settings.pin_factories)
        self._cleanup.callback(loading.end_run, spec.log_dir)

    @property
    def env(self) -> EnvPool:
        """The envs that `sample` steps. An offline run builds them only if they are asked for."""
        self._env = self._env or self._sampler(self.spec.in_evaluation).envs
        return self._env

    @env.setter
    def env(self, envs: EnvPool | None) -> None:
        """None leaves them to be built at first use."""
        self._env = envs

    @property
    def team(self) -> Team:
        """The envs' agents and groups."""
        return self._recorded_team or self.env.team

    def build_envs(self, server: Ask | None = None, salt: Sequence[int] = ()) -> list[Team]:
        """Builds the envs and returns their teams. In the constructor, Ray would bury the errors."""
        self.stop_envs()
        callers.model_server = server
        self._salt = salt
        if self.spec.recorded:
            with self._calling_envs(), self._monitor.watchdog.starting_up():
                self.env, self._recorded_team = None, self._without_envs(self.spec.recorded)
        else:
            self.env = self._sampler(self.spec.in_evaluation).envs
        if self.settings.evaluation_interval and not self.settings.evaluation_num_env_runners:
            self._sampler(evaluation=True)
        self._monitor.check_new_envs(str(self.assignment))
        return [self._recorded_team] if self._recorded_team else [pool.team for pool in self._pools()]

    @property
    def awaits_restart(self) -> bool:
        """Whether its training envs need a restart so long that it should sit out rounds in lockstep."""
        return False in self._samplers and not self._stream and self._samplers[False][0].awaits_restart

    def finish_restarts(self) -> None:
        """Returns once no long restart keeps the training envs from stepping."""
        with self._calling_envs():
            self._sampler(evaluation=False).finish_restarts()

    def take_shared(self, shared: SharedState) -> None:
        """Begins to use new weights, for the policy or for vision models."""
        if pushed := shared.get("perception"):
            for evaluation, (sampler, _) in self._samplers.items():
                if evaluation or not self._stream:  # async envs take new weights between two model calls
                    sampler.envs.settle()  # or a reset could see with half of each
            loading.push(self.spec.log_dir, pushed)
        self.set_state(shared.get("weights", {}))

    def set_state(self, state: PolicyState) -> None:
        """Applies each part that `state` has, and leaves the rest as it is."""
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

    def collect(self, length: int) -> Sample:
        """A training rollout of `length` steps an env, sampled in lockstep."""
        (rollout,) = self.sample(num_timesteps=length * self._sampler(self.spec.in_evaluation).envs.num_envs)
        rng = self._sampler(evaluation=False).rng_state()
        self._recycle_if_due()
        return Sample(rollout, self.get_metrics(), rng, recorded=self._tap.take() if self._tap else ())

    def deliver(self, request: Request) -> Sample:
        """Steps that the envs have taken at their own pace. They go on afterwards."""
        sampler, stream = self._sampler(evaluation=False), self._stream
        assert stream is not None
        with self._explaining():
            rollout, backlog = stream.deliver(request)
        rng, recorded = sampler.rng_state(), self._tap.take() if self._tap else ()
        stream.resume()
        if rollout.steps:
            self._steps, self._episodes = self._steps + rollout.steps, self._episodes + len(rollout.episodes)
            self._call_back("on_sample_end", streamed=True, samples=[rollout])
            self._recycle_if_due()
        return Sample(rollout, self.get_metrics(streamed=True), rng, backlog, recorded)

    def drop_samples(self) -> None:
        """Forgets the steps that async envs have taken and not delivered."""
        if self._stream:
            self._stream.clear()

    def sample(
        self,
        *,
        num_timesteps: int | None = None,
        num_episodes: int | None = None,
        explore: bool | None = None,
        force_reset: bool = False,
        **_: object,
    ) -> list[Any]:
        """RLlib's `sample`: a list of Episodes for `num_episodes`, or else a list of one Rollout."""
        sampler = self._sampler(self.spec.in_evaluation)
        if explore is None:
            explore = self._samples or not self.spec.in_evaluation
        samples: list[Episode] | list[Rollout]
        with self._calling_envs():
            if num_episodes is not None:
                samples = sampler.play(sampler.draw_seeds(num_episodes), self._play_options(explore))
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
        with self._evaluation_sampler() as sampler:
            if timesteps:
                sampler.restart()
                rollout = self._rollout(sampler, timesteps, self._samples)
                return rollout.episodes + rollout.failed, rollout.steps
            episodes = self._counted(sampler.play(seeds, self._play_options(self._samples)))
            return episodes, sum(map(len, episodes))

    def play(
        self, seeds: Sequence[int], baseline: str | None, for_evaluation: bool = True, other_way: bool = False
    ) -> list[Episode]:
        """Plays a baseline, or the policy as it acts in evaluation. Episodes under way are dropped."""
        options = PlayOptions(baseline) if baseline else self._play_options(self._samples != other_way)
        with self._calling_envs():
            sampler = self._scoring_sampler() if for_evaluation else self._sampler(evaluation=False)
            return self._counted(sampler.play(seeds, options))

    def play_both_ways(self, seeds: Sequence[int], is_last: bool) -> list[list[Episode]]:
        """Plays the seeds greedily, and then by sampling. During training it spares its envs if it can."""
        with self._sampler_for_play(is_last) as sampler:
            both = [self._play_options(samples)._replace(hides_episodes=True) for samples in (False, True)]
            return [self._counted(sampler.play(seeds, options)) for options in both]

    def record(self, seeds: Sequence[int], script: str | None) -> tuple[list[Episode], list[bytes]]:
        """Plays the training envs for `marl record`. Returns the episodes, and a recording's messages.

        A `script` plays every group that is not fixed. It may be `random`.
        """
        sampler = self._sampler(evaluation=False)
        if not (tap := sampler.tap):
            if script and script != RANDOM:
                player = opponents.ScriptForLearners(script, "--script", sampler.envs, self.settings)
                sampler.envs.scripts = [*sampler.envs.scripts, player]
            sampler.record_with(tap := self._own_tap(sampler.envs))
        options = PlayOptions(RANDOM) if script else self._play_options(self._samples)
        with self._calling_envs():
            return self._counted(sampler.play(seeds, options._replace(records=True))), tap.take_all()

    def recording_header(self) -> Header:
        """The header of a recording of its envs."""
        is_regrouped = bool(self.settings.groups or self.settings.self_play)
        return Header.of(self.env.raw_team, self.env.observation_spaces, is_regrouped)

    def last_recorded(self) -> list[bytes]:
        """With `output`, the episodes that it has not handed in, with those that are under way."""
        if self._stream:
            self._stream.pause(LAST_STEP_S)
        return self._tap.take_all() if self._tap else []

    def baselines(self) -> list[str]:
        """The names of the env's own baselines."""
        return list(self._scoring_sampler().envs.baselines)

    def record_video(self, seed: int, in_training: bool = False) -> list[bytes]:
        """The frames of one episode of the policy, as PNG files. `in_training` spares its envs if it can."""
        frames = list[bytes]()

        def add_frame(envs: EnvPool, env: int) -> None:
            if len(frames) == video.LONGEST:
                raise _FilmIsFull
            frames.append(video.packed(envs.render(env, insist=True)))

        options = self._play_options(self._samples)._replace(watch=add_frame, hides_episodes=in_training)
        with self._sampler_for_play(is_last=not in_training) as sampler:
            try:
                self._counted(sampler.play([seed], options))
            except _FilmIsFull:
                if not in_training:
                    logger.warning(f"The video shows only the episode's first {video.LONGEST:,} steps.")
        return frames

    def report(self) -> ProcessReport:
        """The devices, envs, simulators and models that this runner has."""
        return runner_report(self.spec, self.assignment, self._pools())

    def models(self) -> loading.Uses:
        """The vision models that its envs have loaded."""
        return loading.uses(self.spec.log_dir)

    def examine(self) -> Findings:
        """Plays the envs at random, and returns the findings for `marl check`."""
        with self._calling_envs():
            return examine(self._unsupervised(), self.settings.pays_agents, self.settings.stepping)

    def probe(self) -> Probe | None:
        """Tries one env in its own process, to tell `marl check` which stepping it needs."""
        with self._calling_envs():
            return probe(self._unsupervised())

    def get_metrics(self, streamed: bool = False) -> Mapping[str, object]:
        """What callbacks have logged since the last call. Async training logs apart, as `streamed`."""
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
        """The options with which a worker builds one env."""

    @abstractmethod
    def _build_actor(self, team: Team, seed: int) -> TeamActor:
        """An actor for a new pool of envs. All share the weights that `_load_weights` sets."""

    @abstractmethod
    def _load_weights(self, weights: Weights) -> None: ...

    def _actor_with(self, group: str, weights: Mapping[str, np.ndarray]) -> Policy:
        """For self-play: a new actor of a learning group, with weights of its own."""
        raise NotImplementedError

    def _load_perception(self, here: Context) -> None:
        """Loads the model of `perception`, unless it has that already."""
        raise NotImplementedError

    def _perceive(self, envs: EnvPool, options: EnvOptions) -> None:
        """Has a new pool put its frames through that model, and resize and stack them as `options` say."""
        raise NotImplementedError

    def _without_envs(self, recorded: Header) -> Team:
        """Builds the policy and any `perception` for a recorded team. Returns that as the policy sees it."""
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

    def _own_tap(self, envs: EnvPool) -> EpisodeTap:
        if not self._tap:
            self._tap = EpisodeTap(envs.raw_team)
            self._cleanup.callback(self._tap.close)
        return self._tap

    def _check_recorded_team(self, envs: EnvPool) -> None:
        """Refuses envs that the policy of an offline run could not play."""
        if self.spec.recorded and (recorded := self._recorded_team):
            if difference := team_difference(self.spec.recorded.team, envs.raw_team, with_state=False):
                raise ConfigError(f"`input` records another team than the env's. {difference}")
            if recorded.members != envs.team.members:
                raise ConfigError(
                    f"`input` has the groups {recorded.members}, and the env has {envs.team.members}. "
                    "Set `groups`."
                )

    def _past_actors(self, past: PastWeights) -> PastActors:
        actors = {}
        for group, weights in past.weights.items():
            # Version 0 may be given anew, with weights that were loaded.
            built = self._built_actors.get((past.id, group)) if past.id else None
            actors[group] = self._built_actors[past.id, group] = built or self._actor_with(group, weights)
        return PastActors(past.id, actors)

    def _envs_hold_resources(self) -> bool:
        """Whether the envs have a GPU share, a game, or processes that they or `marl.Simulator` launched."""
        has_simulators = any(each.simulators() or each.num_arenas for each in self.env.workers)
        return bool(self.assignment.share or has_simulators or self._monitor.children.tree.known)

    def _pools(self) -> list[EnvPool]:
        return [sampler.envs for sampler, _ in self._samplers.values()]

    def _unsupervised(self) -> EnvPool:
        return self._sampler(self.spec.in_evaluation).envs.unsupervised()

    def _recycle_if_due(self) -> None:
        if (reason := self._monitor.recycle_reason) and not self._monitor.replaceable:
            events.report("runner_recycled", f"The trainer's envs are built again. {reason}", runner=0)
            self.build_envs(salt=[self._version])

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

    def _play_options(self, samples: bool) -> PlayOptions:
        return PlayOptions(explore_at=self.num_env_steps_sampled_lifetime if samples else None)

    @contextmanager
    def _evaluation_sampler(self) -> Iterator[Sampler]:
        """The evaluation sampler, for a block. Envs that are built only for it are closed again."""
        planned = True in self._samplers
        sampler = self._sampler(evaluation=True)
        try:
            with self._calling_envs():
                yield sampler
        finally:
            if not planned:
                self._samplers.pop(True)[1].close()

    @contextmanager
    def _sampler_for_play(self, is_last: bool) -> Iterator[Sampler]:
        """A sampler for unlearned episodes. Unless `is_last`, it spares the training envs if it can."""
        with self._calling_envs():
            if is_last:
                yield self._scoring_sampler()
            elif True not in self._samplers and self._envs_hold_resources():
                yield self._sampler(evaluation=False)  # the plan has no room for more
            else:
                with self._evaluation_sampler() as sampler:
                    yield sampler

    def _scoring_sampler(self) -> Sampler:
        """The sampler for final scores. The training envs serve, unless those of evaluation differ."""
        apart = bool(
            self.spec.in_evaluation or self.env.stand_in or self.settings.evaluation_config.env_config
        )
        if apart and False in self._samplers:  # there may be no room for both
            with self._monitor.watching():
                self._samplers.pop(False)[1].close()
        return self._sampler(apart)

    def _sampler(self, evaluation: bool) -> Sampler:
        """The sampler of the training or the evaluation envs, which are built at first use.

        It is the caller's to use: any stream that drives it is paused until the next delivery.
        """
        if self._stream and not evaluation:
            self._stream.pause()
        if evaluation not in self._samplers:
            with self._calling_envs(), ExitStack() as stack, self._monitor.watchdog.starting_up():
                try:
                    self._samplers[evaluation] = self._open_sampler(evaluation, stack), stack.pop_all()
                except Exception as error:
                    if self._samplers and evaluation:
                        error.add_note(ONE_A_PROCESS)
                    raise
        return self._samplers[evaluation][0]

    def _open_sampler(self, evaluation: bool, stack: ExitStack) -> Sampler:
        is_streamed = self.settings.sampling == "async" and not evaluation
        envs = self._open_envs(evaluation, is_streamed, stack)
        self._check_recorded_team(envs)
        with self._monitor.state_guard.for_trainer():
            actor = self._build_actor(envs.team, envs.workers[0].context.seed)
        envs.on_rebuilt = self._announce
        for worker in envs.workers:
            self._announce(worker)
        envs.scripts = opponents.scripts_for(envs, self.settings)

        def tell(event: str, episode: Episode, env: int) -> None:
            self._call_back(event, is_streamed, episode=episode, env=envs.worker_of(env).env, env_index=env)

        listeners: Listeners = {
            event: partial(tell, event) for event in EPISODE_EVENTS if self._listens(event)
        }
        sampler = Sampler(
            envs, actor, self.settings, listeners, self._monitor, self._lock, self._next_episodes
        )
        if self.settings.output and not evaluation and not self.spec.in_evaluation:
            sampler.record_with(self._own_tap(envs))
        if is_streamed:
            self._stream = Stream(sampler, lambda: (self._version, self.num_env_steps_sampled_lifetime))
            stack.callback(self._stream.close)
            stack.callback(setattr, self, "_stream", None)
        return sampler

    def _open_envs(self, evaluation: bool, is_streamed: bool, stack: ExitStack) -> EnvPool:
        settings, monitor, supervised = self.settings, self._monitor, not self.settings.local
        contexts = self.spec.env_contexts(self.assignment, self.worker_index, evaluation, self._salt)
        shard_size = settings.env_shard_size
        if is_streamed and not shard_size:
            shard_size = own_shard_size(settings.env, settings.env_config)
        # In local mode envs take turns where they can, for the debugger's sake.
        together = bool(shard_size) or (settings.stepping != "serial" and (supervised or is_streamed))
        options = replace(
            self._worker_options(),
            threaded=together or is_streamed or settings.stepping != "serial",
            watchdog=monitor.watchdog,
            children=monitor.children,
            supervised=supervised,
            asynchronous=is_streamed,
        )
        retries = min(settings.max_restarts, LAUNCH_RETRIES) if supervised else 0
        reading = at_first = settings.env_options(evaluation)
        if settings.perception:  # before the simulators start, which may take minutes
            self._load_perception(contexts[0])
            at_first = replace(reading, frame_stack=1, image_size=None, conv_grids=False)
        envs = stack.enter_context(open_envs(options, contexts, at_first, together, retries, shard_size))
        if settings.perception:
            self._perceive(envs, reading)
        is_one_batch = envs.restarts_alone and envs.num_envs > 1 and together and not shard_size
        if is_streamed and is_one_batch and self.worker_index <= 1:
            logger.warning(
                "A BatchedEnv steps as one, so its envs wait for each other. Try env_shard_size=1."
            )
        return envs

    @contextmanager
    def _calling_envs(self) -> Iterator[None]:
        """A context for code that calls envs, in which their deadlines are enforced."""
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


def runner_report(spec: RunnerSpec, assignment: DeviceAssignment, pools: Sequence[EnvPool]) -> ProcessReport:
    """The devices, envs, simulators and models that a runner really has."""
    simulators = [each for pool in pools for worker in pool.workers for each in worker.simulators()]
    models = loading.loaded_models(spec.log_dir)
    return assignment.report() | {
        "envs": sum(pool.num_envs for pool in pools),
        "batched": any(pool.is_batched for pool in pools),
        "simulators": [{"pid": simulator.pid, "port": simulator.port} for simulator in simulators],
        "models": [
            {"class": type(core_of(model.module)).__name__, "device": model.device} for model in models
        ],
    }

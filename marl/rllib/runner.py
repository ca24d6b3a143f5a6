"""The env runner: a batch of envs and the acting policy, in a process that holds their resources."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import ray
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.callbacks.utils import make_callback
from ray.rllib.env.env_runner import EnvRunner
from ray.rllib.utils import force_list

from marl.cluster import creators
from marl.cluster.failure import attempt
from marl.cluster.process_setup import set_up_process
from marl.envs.checker import Findings, examine
from marl.envs.specs.groups import Team
from marl.envs.vector.launch import open_envs
from marl.envs.vector.worker import EnvWorker, WorkerOptions
from marl.perception import loading
from marl.perception.served import Ask
from marl.processes import events
from marl.processes.env_vars import variables_set
from marl.sampling import opponents, video
from marl.sampling.acting import TeamActor
from marl.sampling.monitor import RunnerMonitor
from marl.sampling.rollout import Episode, Rollout, summarise
from marl.sampling.sampler import Sampler
from marl.sampling.spec import Answer, RunnerSpec, creator_argument, env_contexts, runner_report

if TYPE_CHECKING:
    from marl.rllib.config import TeamConfig

logger = logging.getLogger("marl")
EPISODE_EVENTS = ("on_episode_created", "on_episode_start", "on_episode_step", "on_episode_end")
LAUNCH_RETRIES = 2  # few, since an env that has never run is more often wrong than unlucky


class ArrayEnvRunner(EnvRunner):
    def __init__(self, *, config: "TeamConfig", env_creator: RunnerSpec, worker_index: int, **_: Any) -> None:
        """The briefing travels as EnvRunnerGroup's `env_creator`."""
        self._spec, self._place = env_creator, ExitStack()
        # First of all: CUDA reads its variable once, and seeding may start it.
        self.assignment = env_creator.assignment or self._place.enter_context(
            set_up_process(config, env_creator.plan, env_creator.role, worker_index)
        )
        super().__init__(config=config, worker_index=worker_index)
        self.module: Any = None
        self._settings = config.settings()
        self._place.enter_context(variables_set(self._settings.env_vars))
        self._callbacks = [kind() for kind in force_list(config.callbacks_class)]
        self._open: dict[bool, tuple[Sampler, ExitStack]] = {}  # by whether the envs are for evaluation
        self._salt: Sequence[int] = ()
        self._version = self._steps = self._episodes = 0
        self._monitor = RunnerMonitor(self._settings, env_creator, worker_index)
        self._place.callback(self._monitor.close)
        self._place.callback(loading.end_run)

    def whereabouts(self) -> tuple[str, str]:
        return ray.get_runtime_context().get_node_id(), self.assignment.visible

    def make_env(self, server: Ask | None = None, salt: Sequence[int] = ()) -> list[Team]:
        """Builds the envs and returns their teams. Not the constructor's job: Ray would bury its errors."""
        self.stop_envs()
        loading.use_server(server)
        self._salt = salt
        self.env = self._sampler(self.config.in_evaluation).envs
        if self._settings.evaluation_interval and not self._settings.evaluation_num_env_runners:
            self._sampler(evaluation=True)
        self._monitor.settle(str(self.assignment))
        return [sampler.envs.team for sampler, _ in self._open.values()]

    @property
    def team(self) -> Team:
        return self.env.team

    def answer(self, function: Callable[[Any], Any], shared: dict[str, Any]) -> Answer:
        """How the trainer calls a remote runner. An exception is returned, so that it keeps its type."""
        self._steps = self._episodes = 0
        value = attempt(self.take_shared, shared) or attempt(function, self)
        recycle_reason = self._monitor.recycle_reason if self._steps else ""
        held_up = bool(self._steps) and False in self._open and self._sampler(False).held_up
        return Answer(value, events.drain(), self._steps, self._episodes, recycle_reason, held_up)

    def mend(self) -> None:
        with self._explaining():
            self._sampler(False).supervisor.mend()

    def take_shared(self, shared: dict[str, Any]) -> None:
        if pushed := shared.get("perception"):
            for sampler, _ in self._open.values():  # or a reset could see with half of each
                sampler.supervisor.resets.wait()
            loading.push(pushed)
        self.set_state(shared.get("weights", {}))

    def collect(self, length: int) -> tuple[Rollout, dict[str, Any], Any]:
        """A fragment of `length` steps an env, the callbacks' metrics, and the random state after it."""
        (rollout,) = self.sample(num_timesteps=length * self.env.num_envs)
        rng = self._sampler(False).rng.bit_generator.state
        if self._monitor.recycle_reason and not self._monitor.replaceable:
            events.report(
                "runner_recycled",
                f"The trainer's envs are built again. {self._monitor.recycle_reason}",
                runner=0,
            )
            self.make_env(salt=[self._version])
        return rollout, self.get_metrics(), rng

    def set_rng(self, state: dict[str, Any]) -> None:
        self._sampler(self.config.in_evaluation).set_rng(state)

    def sample(
        self,
        *,
        num_timesteps: int | None = None,
        num_episodes: int | None = None,
        explore: bool | None = None,
        force_reset: bool = False,
        **_: Any,
    ) -> list[Any]:
        """As RLlib calls it: a list of Episodes for `num_episodes`, else a list of one Rollout."""
        sampler, settings = self._sampler(self.config.in_evaluation), self._settings
        if explore is None:
            explore = settings.evaluation_config.explore or not self.config.in_evaluation
        samples: list[Any]
        with self._explaining():
            if num_episodes is not None:
                explore_at = self.num_env_steps_sampled_lifetime if explore else None
                samples = sampler.play(sampler.draw_seeds(num_episodes), explore_at=explore_at)
                for name, value in summarise(samples).items():
                    if samples and not isinstance(value, dict):
                        self.metrics.log_value(name, value, window=1)
            else:
                if force_reset:
                    sampler.restart()
                steps = (
                    -(-num_timesteps // sampler.envs.num_envs) if num_timesteps else settings.fragment_length
                )
                samples = [self._collect(sampler, steps, explore)]
        self._call_back("on_sample_end", samples=samples)
        return samples

    def evaluate(self, seeds: Sequence[int], timesteps: int = 0) -> tuple[list[Episode], int]:
        """Plays one episode a seed, or `timesteps`, on evaluation envs. Returns episodes and steps."""
        planned, explore = True in self._open, self._settings.evaluation_config.explore
        sampler, env_steps = self._sampler(evaluation=True), self.num_env_steps_sampled_lifetime
        try:
            with self._explaining():
                if timesteps:
                    sampler.restart()
                    rollout = self._collect(sampler, -(-timesteps // sampler.envs.num_envs), explore)
                    return rollout.episodes, rollout.steps
                episodes = self._counted(sampler.play(seeds, explore_at=env_steps if explore else None))
                return episodes, sum(map(len, episodes))
        finally:
            if not planned:
                self._open.pop(True)[1].close()

    def play(self, seeds: Sequence[int], baseline: str | None, for_evaluation: bool = True) -> list[Episode]:
        """Greedy or baseline episodes. The envs' own episodes are dropped."""
        with self._explaining():
            sampler = self._judging() if for_evaluation else self._sampler(False)
            return self._counted(sampler.play(seeds, baseline))

    def baselines(self) -> list[str]:
        return list(self._judging().envs.baselines)

    def film(self, seed: int) -> list[bytes]:
        """The frames of one greedy episode."""
        sampler, frames = self._judging(), list[bytes]()

        def shoot(env: int) -> None:
            if len(frames) <= video.LONGEST:
                frames.append(video.packed(sampler.envs.render(env, insist=True)))

        with self._explaining():
            self._counted(sampler.play([seed], watch=shoot))
        return frames

    def report(self) -> Any:
        """What this runner really got."""
        return runner_report(self.assignment, [sampler.envs for sampler, _ in self._open.values()])

    def examine(self) -> Findings:
        """For `marl check`."""
        settings = self._settings
        with self._explaining():
            return examine(self.env.unsupervised(), settings.pays_agents, settings.env_stepping == "threads")

    def get_spaces(self) -> dict[str, Any]:
        specs = self.config.module_spec(self.team, inference_only=True).rl_module_specs
        return {name: (spec.observation_space, spec.action_space) for name, spec in specs.items()}

    def get_metrics(self) -> dict[str, Any]:
        return self.metrics.reduce()

    def get_state(self, *_: Any, **__: Any) -> dict[str, Any]:
        return {
            "rl_module": self.module.get_state(),
            "num_env_steps_sampled_lifetime": self.num_env_steps_sampled_lifetime,
        }

    def set_state(self, state: dict[str, Any]) -> None:
        if "rl_module" in state:
            self.module.set_state(state["rl_module"])
        self._version = state.get("version", self._version)
        self.num_env_steps_sampled_lifetime: int = state.get(
            "num_env_steps_sampled_lifetime", self.num_env_steps_sampled_lifetime
        )

    def assert_healthy(self) -> None:
        assert self._open, "this runner has no envs"

    def apply(self, func: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """RLlib's own would end the process on an exception, and the trainer would never see it."""
        return attempt(func, self, *arguments, **keywords)

    def stop_envs(self) -> None:
        with self._monitor.attending():
            while self._open:
                self._open.popitem()[1][1].close()
        self._monitor.children.end()

    def stop(self) -> None:
        self.stop_envs()
        self._place.close()

    def _collect(self, sampler: Sampler, steps: int, explore: bool) -> Rollout:
        rollout = sampler.collect(steps, self.num_env_steps_sampled_lifetime, explore)
        rollout.version = self._version
        self._steps, self._episodes = self._steps + rollout.steps, self._episodes + len(rollout.episodes)
        return rollout

    def _counted(self, episodes: list[Episode]) -> list[Episode]:
        self._steps, self._episodes = self._steps + sum(map(len, episodes)), self._episodes + len(episodes)
        return episodes

    def _judging(self) -> Sampler:
        """The training envs serve, which saves starting simulators again, unless evaluation's differ."""
        apart = (
            self.config.in_evaluation
            or self.env.stand_in
            or bool(self._settings.evaluation_config.env_config)
        )
        if apart and False in self._open:  # there may be no room for both
            with self._monitor.attending():
                self._open.pop(False)[1].close()
        return self._sampler(apart)

    def _sampler(self, evaluation: bool) -> Sampler:
        if evaluation not in self._open:
            with self._explaining(), ExitStack() as stack, self._monitor.watchdog.patient():
                self._open[evaluation] = self._build(evaluation, stack), stack.pop_all()
        return self._open[evaluation][0]

    def _build(self, evaluation: bool, stack: ExitStack) -> Sampler:
        settings = self._settings
        create = creators.unpack(settings.env, self._spec.creator)
        env_context = partial(creator_argument, settings)
        threaded = settings.env_stepping == "threads"
        contexts = env_contexts(
            settings, self.assignment, self.worker_index, evaluation, self._spec.log_dir, self._salt
        )
        monitor = self._monitor
        worker_options = WorkerOptions(
            lambda here: create(env_context(here)),
            threaded,
            monitor.watchdog,
            monitor.children,
            not settings.local,
        )
        retries = 0 if settings.local else min(settings.max_restarts, LAUNCH_RETRIES)
        envs = stack.enter_context(
            open_envs(worker_options, contexts, settings.env_options(), not settings.local, retries)
        )
        if self.module is None:
            if settings.network.conv_filters and not envs.team.has_pictures and self.worker_index <= 1:
                logger.warning("model_config.conv_filters has no effect: the env shows no image and no grid.")
            self.module = self.config.module_spec(envs.team, inference_only=True).build()
            for module in self.module.values():
                module.to(self.assignment.assign("policy", settings.devices.policy))

        def announce(worker: EnvWorker) -> None:
            self._call_back("on_environment_created", env=worker.env, env_context=env_context(worker.context))

        envs.on_rebuilt = announce
        for worker in envs.workers:
            announce(worker)

        def tell(event: str, episode: Episode, env_index: int) -> None:
            env = envs.worker_of(env_index).env
            self._call_back(event, episode=episode, env=env, env_index=env_index, rl_module=self.module)

        listeners: Any = {event: partial(tell, event) for event in EPISODE_EVENTS if self._listens(event)}
        envs.scripts = opponents.scripts_for(envs, settings)
        actor = self._team_actor(envs.team, contexts[0].seed)
        return Sampler(envs, actor, settings, listeners, monitor)

    def _team_actor(self, team: Team, seed: int) -> TeamActor:
        device, fixed = self.assignment.assign("policy", self._settings.devices.policy), {}
        for name, saved in self._spec.policies.items():
            opponents.check_fits(saved, team.group(name))
            fixed[name] = self.config.module_class.restore_actor(saved, self._settings.network.encoder).to(
                device
            )
        return TeamActor(team, {name: module.actor for name, module in self.module.items()}, fixed, seed)

    def _listens(self, event: str) -> bool:
        overridden = (
            getattr(type(each), event) is not getattr(RLlibCallback, event) for each in self._callbacks
        )
        return bool(getattr(self.config, f"callbacks_{event}")) or any(overridden)

    def _call_back(self, event: str, **keywords: Any) -> None:
        keywords |= {"env_runner": self, "metrics_logger": self.metrics}
        functions = getattr(self.config, f"callbacks_{event}")
        self._monitor.timed(event, make_callback)(event, self._callbacks, functions, kwargs=keywords)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            with self._monitor.attending():
                yield
        except Exception as error:
            self.assignment.explain(error)
            raise

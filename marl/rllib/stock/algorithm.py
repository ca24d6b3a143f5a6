"""`marl.stock_config`, and the placing of one of RLlib's own Algorithms."""

import json
import logging
from collections.abc import Mapping
from contextlib import ExitStack
from fnmatch import fnmatchcase
from operator import methodcaller
from typing import ClassVar

from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.tune import PlacementGroupFactory

from marl.cluster import creators, startup
from marl.cluster.bundles import trial_bundles
from marl.cluster.compat import StockAlgorithmInternals, TuneDict, is_called_by_tune
from marl.cluster.process_setup import launch_folders, set_up_process
from marl.cluster.shipping import Folders
from marl.config.settings import Evaluation, Settings
from marl.devices.report import Placement
from marl.envs.specs.groups import DEFAULT_GROUP, agent_name, is_pattern, module_id
from marl.errors import ConfigError, nearest
from marl.rllib.stock.env import stock_id
from marl.rllib.stock.runner import StockRunner
from marl.sampling.spec import RunnerSpec
from marl.schema.secret_store import revealed
from marl.training.deployment import placement_report

logger = logging.getLogger("marl")
LONE = "team"  # RLlib takes a lone "default_policy" to mean a single agent
OURS = (
    *("groups", "team_reward", "devices", "simulated_gpus", "address", "env_vars", "env_time_limit"),
    *("start_one_at_a_time", "max_agents", "max_observed_rows", "observed_state", "resize_images"),
    *("frame_stack", "ship_files", "allow_competition"),
)
THEIRS = (
    *("env", "env_config", "seed", "num_env_runners", "num_envs_per_env_runner", "num_cpus_per_env_runner"),
    *("num_gpus_per_env_runner", "num_gpus_per_learner", "evaluation_interval", "evaluation_num_env_runners"),
)


def stock_config(config: AlgorithmConfig, **settings: object) -> AlgorithmConfig:
    """A copy of one of RLlib's own configs, whose `env` may be any that marl takes, placed as marl places it.

    `settings` are marl's own for groups, placement and reading the env; docs/python.md lists them. Build the
    result with `build_algo()`, or give it and its `algo_class` to Tune.
    """
    if not isinstance(config, AlgorithmConfig) or config.algo_class is None or hasattr(config, "settings"):
        raise TypeError(
            "stock_config takes one of RLlib's own configs, such as ray.rllib.algorithms.PPOConfig()."
        )
    for key in settings.keys() - OURS:
        cure = " Set it on the config." if hasattr(config, key) else nearest(key, OURS)
        raise ConfigError(f"stock_config takes {', '.join(OURS)}; not {key!r}.{cure}")
    checked, folders = Settings.check(settings), Folders(*launch_folders())
    folders = folders.naming(checked.ship_files, config.env_config, config.evaluation_config)
    config, stock = config.copy(copy_frozen=False), type(config)

    def to_dict(self: AlgorithmConfig) -> TuneDict:
        if is_called_by_tune():
            startup.connect(checked.address, checked.simulated_gpus, folders)
        return stock.to_dict(self)

    config.__class__ = type(stock.__name__, (stock,), {"to_dict": to_dict})
    base, attributes = config.algo_class, {"marl_settings": settings, "folders": folders}
    config.algo_class = type(base.__name__, (Placed, base), attributes)
    return config


class Placed(StockAlgorithmInternals, Algorithm):
    """What puts one of RLlib's Algorithms under our plan, as its first base class."""

    marl_settings: ClassVar[Mapping[str, object]]
    folders: ClassVar[Folders]
    config: AlgorithmConfig

    @classmethod
    def prepare_tune(cls, space: TuneDict, stop: object) -> None:
        """In Tune's driver, before any trial: starts our Ray."""
        settings = Settings.check(cls.marl_settings)
        startup.connect(settings.address, settings.simulated_gpus, cls.folders)

    @classmethod
    def default_resource_request(cls, config: AlgorithmConfig | TuneDict) -> PlacementGroupFactory:
        """What Tune must reserve for a trial."""
        config = cls.get_default_config().update_from_dict(config)
        # RLlib counts bundles from the trainer's, and Tune drops one that is empty.
        settings = cls._settings_of(config, trainer_cpus=config.num_cpus_for_main_process or 0.001)
        return trial_bundles(settings, config.placement_strategy)

    def setup(self, config: AlgorithmConfig) -> None:
        """Takes the trainer's share, and then lets RLlib start its runners."""
        config = config.copy(copy_frozen=False)
        settings = self._settings_of(config, trainer_cpus=0)
        packed = creators.pack(settings.env, self.folders.all) if settings.needs_cluster else None
        with ExitStack() as undo:
            self._plan = plan = undo.enter_context(startup.planned(settings, self.folders))
            # RLlib needs Ray even with no runners.
            startup.connect(settings.address, settings.simulated_gpus, self.folders)
            self._assignment = undo.enter_context(set_up_process(settings, self.folders, plan, "trainer", 0))
            if (
                self._assignment.assign("learner", "auto" if settings.num_gpus_per_learner else "cpu")
                == "cpu"
            ):
                config.num_gpus_per_learner = 0
            config.num_gpus_per_env_runner = plan.request.shares["num_gpus_per_env_runner"]
            config.evaluation_num_env_runners = settings.evaluation_num_env_runners
            if settings.evaluation_num_env_runners != self.config.evaluation_num_env_runners:
                logger.warning("Evaluation gets a runner of its own, so that no env is built in the trainer.")
            attributes = {
                "spec": RunnerSpec(settings, plan, self._results_folder() / "logs", creator=packed),
                "folders": self.folders,
                "expected_groups": None if config.is_multi_agent else _share_policies(config, settings),
            }
            config.env_runner_cls = type("StockRunner", (StockRunner,), attributes)
            config.freeze()
            self.config = config
            undo.callback(super().cleanup)
            super().setup(config)
            (self._results_folder() / "placement.json").write_text(json.dumps(self.placement(), indent=1))
            self._undo = undo.pop_all()

    def placement(self) -> Placement:
        """Each process's role, node, GPU share and devices, as it reports them itself."""
        groups = filter(None, [self.env_runner_group, self.eval_env_runner_group])
        reports = [each for group in groups for each in group.foreach_env_runner(methodcaller("report"))]
        return placement_report(self._plan, [self._assignment.report(), *reports])

    def cleanup(self) -> None:
        """Ends every process."""
        self._undo.close()

    @classmethod
    def _settings_of(cls, config: AlgorithmConfig, trainer_cpus: float) -> Settings:
        if config.num_learners:
            raise ConfigError("stock_config cannot place RLlib's remote learners. Set num_learners=0.")
        if config.create_env_on_local_worker and config.num_env_runners:
            raise ConfigError(
                "create_env_on_local_worker would build an env in the trainer, which holds no share."
            )
        values = {key: getattr(config, key) for key in THEIRS}
        overrides = config.evaluation_config if isinstance(config.evaluation_config, dict) else {}
        values["evaluation_config"] = {key: overrides[key] for key in overrides.keys() & Evaluation.fields()}
        if config.evaluation_interval and config.num_env_runners:
            values["evaluation_num_env_runners"] = config.evaluation_num_env_runners or 1
        values |= {**cls.marl_settings, "num_cpus_for_main_process": trainer_cpus}
        return Settings.check(revealed(values))


def _share_policies(config: AlgorithmConfig, settings: Settings) -> set[str]:
    """Gives each group a policy, and returns the groups' names."""
    policies = {
        stock_id(agent_name(id)): module_id(group)
        for group, ids in (settings.groups or {}).items()
        for id in ids
    }
    patterns = [id for ids in (settings.groups or {}).values() for id in ids if is_pattern(id)]

    def policy_of(id: str, *_: object, **__: object) -> str:
        matching = (policies[pattern] for pattern in patterns if fnmatchcase(id, pattern))
        return policies.get(id) or next(matching, LONE)

    names = set(policies.values())
    config.multi_agent(policies=names or {LONE}, policy_mapping_fn=policy_of)
    return names or {DEFAULT_GROUP}

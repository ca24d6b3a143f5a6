"""RLlib's AlgorithmConfig, held to the settings that marl honours."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from marl.envs.groups import Team
from marl.errors import ConfigError
from marl.rllib import cluster
from marl.rllib.old_keys import canonical
from marl.rllib.opponents import learning_groups
from marl.rllib.runner import ArrayEnvRunner
from marl.rllib.settings import Network, Settings
from marl.rllib.site import folders_of, launch_folders

# RLlib's own keys that are honoured in Python, but have no place in a file.
PYTHON_ONLY = {
    "callbacks",
    "class",
    "custom_eval_function",
    "env_runner_cls",
    "in_evaluation",
    "log_level",
    "log_sys_usage",
    "placement_strategy",
    "_learner_class",
    "_model_config",
    "_train_batch_size_per_learner",
    "_import_folders",
    "_log_dir",
    "_working_dir",
}
IGNORED = {"class", "__trial_info__", "__stdout_file__", "__stderr_file__"}
MERGED = {"devices", "model_config"}


def _taking(name: str) -> Callable[..., Any]:
    """One of RLlib's setters, extended to take our settings as keywords too."""

    def setter(self: "TeamConfig", *arguments: Any, **keywords: Any) -> "TeamConfig":
        keywords = canonical(keywords)
        ours = {key: keywords.pop(key) for key in list(keywords) if key in self.settings_class.fields()}
        try:
            getattr(AlgorithmConfig, name)(self, *arguments, **keywords)
        except TypeError as error:
            for key in keywords:
                if f"unexpected keyword argument '{key}'" in str(error):
                    raise ConfigError(self.settings_class.refusal(key)) from None
            raise
        for key, value in ours.items():
            self._set(key, value)
        return self

    setter.__name__, setter.__doc__ = (
        name,
        f"As in RLlib; see docs/settings.md for the keys that `{name}` adds.",
    )
    return setter


class TeamConfig(AlgorithmConfig):
    """Values are checked by `validate`, not as they are set, so that any may be a Tune search space."""

    settings_class: ClassVar[type[Settings]]
    module_class: ClassVar[Any]
    default_learner: ClassVar[type]
    # Set by the algorithm that names this config. Not the class itself: Ray walks class attributes
    # without guarding against a cycle.
    algorithms: ClassVar[list[type]]

    environment = _taking("environment")
    env_runners = _taking("env_runners")
    training = _taking("training")
    resources = _taking("resources")
    rl_module = _taking("rl_module")
    debugging = _taking("debugging")
    multi_agent = _taking("multi_agent")

    def __init__(self, algo_class: type | None = None) -> None:
        super().__init__(algo_class=algo_class or self.algorithms[0])
        self.devices: dict[str, Any] = {}
        for key, field in self.settings_class.fields().items():
            if key not in (*MERGED, "env_config", "evaluation_config"):
                setattr(self, key, field.get_default())
        self.env_runner_cls = ArrayEnvRunner
        self.restart_failed_env_runners = False
        self.validate_env_runners_after_construction = False
        self.log_sys_usage = False
        self._dont_auto_sync_env_runner_states = True  # weights travel with each request
        self._working_dir, self._import_folders = launch_folders()
        self._log_dir: str | None = None

    def update_from_dict(self, config_dict: Mapping[str, Any]) -> Self:
        known, stock = self.settings_class.fields(), {}
        for key, value in canonical(config_dict).items():
            if key in known:
                self._set(key, value)
            elif self._translate_special_keys(key, warn_deprecated=False) in vars(self):
                stock[key] = value  # `validate` refuses it unless it is the default
            elif key not in IGNORED:
                raise ConfigError(self.settings_class.refusal(key))
        return super().update_from_dict(stock)

    def to_dict(self) -> dict[str, Any]:
        cluster.connect_if_tune_asks(
            self.address, self.simulated_gpus if isinstance(self.simulated_gpus, int) else 0, folders_of(self)
        )
        return super().to_dict()

    def get_state(self) -> dict[str, Any]:
        # RLlib drops any value of -1, its mark for "deprecated", so a share of -1 would pass as the default.
        return super().get_state() | {
            k: v for k, v in vars(self).items() if k in self.settings_class.fields()
        }

    def settings(self) -> Settings:
        """The checked values."""
        values = {key: getattr(self, key) for key in self.settings_class.fields()}
        return self.settings_class.check(values)

    def validate(self) -> None:
        settings = self.settings()
        if not isinstance(settings.env, str | type):
            raise ConfigError(
                f"env must be a name or a class, not {settings.env!r}. Envs are built on the runners: call "
                "marl.register_env(name, creator), then config.environment(name)."
            )
        honoured, default = {*self.settings_class.fields(), *PYTHON_ONLY}, canonical(type(self)().to_dict())
        for key, value in canonical(self.to_dict()).items():
            if key not in honoured and not key.startswith("callbacks_on_") and value != default.get(key):
                raise ConfigError(self.settings_class.refusal(key))

    def get_default_learner_class(self) -> type:
        return self.default_learner

    def get_default_rl_module_spec(self) -> RLModuleSpec:
        return RLModuleSpec(module_class=self.module_class)

    def module_spec(self, team: Team, inference_only: bool) -> MultiRLModuleSpec:
        """One RLModule for each group that learns."""
        module_class, settings = self.module_class, self.settings()
        specs = {
            group.name: RLModuleSpec(
                module_class=module_class,
                inference_only=inference_only,
                model_config={"group": group, "settings": settings},
                **module_class.spaces(group),
            )
            for group in learning_groups(team, settings)
        }
        return MultiRLModuleSpec(rl_module_specs=specs)

    def _set(self, key: str, value: Any) -> None:
        if key == "model_config" and dataclasses.is_dataclass(value) and not isinstance(value, type):
            stock = dataclasses.asdict(type(value)())  # RLlib's DefaultModelConfig
            value = {
                k: v for k, v in dataclasses.asdict(value).items() if v != stock[k] or k in Network.fields()
            }
        if key in (*MERGED, "env_config") and isinstance(value, dict) and "grid_search" not in value:
            value = {**getattr(self, key), **value}
        setattr(self, "_model_config" if key == "model_config" else key, value)

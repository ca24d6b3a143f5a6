"""RLlib's AlgorithmConfig, held to the settings that marl honours."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import ClassVar, Self

from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core.rl_module.rl_module import RLModule, RLModuleSpec
from ray.rllib.utils import force_list

from marl.cluster import startup
from marl.cluster.compat import ConfigInternals, TuneDict, is_called_by_tune, is_search_space
from marl.cluster.process_setup import folders_of, launch_folders
from marl.config.old_keys import ALIASES, COUNTERPARTS, SECTIONS, is_old
from marl.config.settings import Network, Settings
from marl.config.translation import translate
from marl.errors import ConfigError, Refused
from marl.learning.parts import Parts
from marl.rllib.chosen_default import ChosenDefault, given_values, values_in_use, without_shown
from marl.rllib.learner import as_rllib_learner
from marl.rllib.runner import ArrayEnvRunner
from marl.runs.checkpoint import plain
from marl.schema import secrets
from marl.schema.secret_store import revealed
from marl.schema.yaml_text import Keys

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
    *ConfigInternals.PRIVATE_KEYS,
    "_import_folders",
    "_log_dir",
    "_searched",
    "_working_dir",
}
IGNORED = {"class", "__trial_info__", "__stdout_file__", "__stderr_file__"}
MERGED = {"devices", "model_config"}
MULTIAGENT = {"policies", "policy_mapping_fn", "policies_to_train"}  # which only make sense together
OLD_ARGUMENTS = {"worker", "base_env", "policies", "trainer"}  # of Ray 1.x's callbacks


def _differs(value: object, default: object) -> bool:
    """Tune stores a trial's config as JSON, so a restored one has lists for tuples."""
    return value != default and plain(value) != plain(default)


def _taking(name: str) -> Callable[..., "TeamConfig"]:
    """One of RLlib's setters, extended to take our settings as keywords too."""

    def setter(self: "TeamConfig", *arguments: object, **keywords: object) -> "TeamConfig":
        if name == "multi_agent" and (together := {k: keywords.pop(k) for k in keywords.keys() & MULTIAGENT}):
            keywords["multiagent"] = together
        stock_setter = getattr(AlgorithmConfig, name)
        ours, theirs = self._sort(keywords, inspect.signature(stock_setter).parameters.__contains__)
        if name == "evaluation" and "evaluation_config" in ours:  # RLlib lays it over the earlier one
            theirs["evaluation_config"] = ours.pop("evaluation_config")
        stock_setter(self, *arguments, **theirs)
        for key, value in ours.items():
            self._set(key, value)
        return self

    setter.__name__ = name
    setter.__doc__ = f"As in RLlib; see docs/settings.md for the keys that `{name}` adds."
    return setter


class TeamConfig(ConfigInternals, AlgorithmConfig):
    """An algorithm's config. Values are checked by `validate`, so that any may be a Tune search space."""

    settings_class: ClassVar[type[Settings]]
    module_class: ClassVar[type[RLModule]]
    parts: ClassVar[Parts]
    # Set by the algorithm that names this config. Not the class itself: Ray walks class attributes
    # without guarding against a cycle.
    algorithms: ClassVar[list[type[Algorithm]]]

    environment = _taking("environment")
    env_runners = _taking("env_runners")
    training = _taking("training")
    resources = _taking("resources")
    rl_module = _taking("rl_module")
    debugging = _taking("debugging")
    multi_agent = _taking("multi_agent")
    evaluation = _taking("evaluation")
    reporting = _taking("reporting")
    rollouts = exploration = env_runners  # its parts in Ray 1.13
    td_lambda, tau, target_network_update_freq = ChosenDefault(), ChosenDefault(), ChosenDefault()
    sequence_length, env_stepping = ChosenDefault(), ChosenDefault()
    entropy_coeff, lambda_, num_epochs = ChosenDefault(), ChosenDefault(), ChosenDefault()
    train_batch_size_per_learner = ChosenDefault(ConfigInternals.BATCH_SIZE_KEY)

    def __init__(self, algo_class: type | None = None) -> None:
        super().__init__(algo_class=algo_class or self.algorithms[0])
        self.devices: dict[str, object] = {}
        for key, field in self.settings_class.fields().items():
            if key not in (*MERGED, "env_config", "evaluation_config"):
                is_chosen_later = key in self.settings_class.self_play_defaults
                setattr(self, key, None if is_chosen_later else field.get_default())
        self.env_runner_cls = ArrayEnvRunner
        self.restart_failed_env_runners = False
        self.validate_env_runners_after_construction = False
        self.log_sys_usage = False
        self._turn_off_weight_syncing()  # weights travel with each request
        self._working_dir, self._import_folders = launch_folders()
        self._log_dir: str | None = None
        self._searched: dict[str, object] = {}  # old keys that hold search spaces, until Tune has chosen

    def update_from_dict(self, config_dict: Mapping[str, object]) -> Self:
        """Takes older RLlib's keys too. Whatever it cannot take is refused in one message."""
        given = revealed({key: value for key, value in config_dict.items() if key not in IGNORED})
        given = without_shown(given)
        if "_working_dir" in given:
            given = self._without_old_defaults(given)
        ours, theirs = self._sort(given, self._has_key)
        super().update_from_dict(theirs)
        for key, value in ours.items():
            self._set(key, value)
        return self

    def __setitem__(self, key: str, value: object) -> None:
        if key in COUNTERPARTS or key in SECTIONS:
            self.update_from_dict({key: value})
        else:
            super().__setitem__(key, value)

    def to_dict(self) -> TuneDict:
        """Its keys. A Tuner asks for them first of all, whatever its trainable, so our Ray starts here."""
        whole = self._as_held()
        shown = values_in_use(self, whole)
        whole |= {key: value for key, value in shown.items() if key not in self._searched}
        if is_called_by_tune():
            self.connect()
            # A scheduler cannot scale a schedule. Where its key is missing, it draws a first value.
            for key in shown.keys() - self._searched.keys():
                if shown[key] is None or isinstance(shown[key], list):
                    del whole[key]
        return whole | {"_shown": shown}

    def get_state(self) -> TuneDict:
        """Its attributes. RLlib drops any -1, its mark for "deprecated", which would pass as a default."""
        own = {k: v for k, v in vars(self).items() if k in self.settings_class.fields()}
        return super().get_state() | own

    def connect(self) -> None:
        """Starts or joins the Ray that all trials share."""
        simulated = self.simulated_gpus if isinstance(self.simulated_gpus, int) else 0
        startup.connect(self.address, simulated, folders_of(self))

    def settings(self) -> Settings:
        """The checked values."""
        if self._searched:
            raise ConfigError(f"{', '.join(self._searched)}: a search space is for Tune. Give one value.")
        secrets.note(values := revealed(given_values(self)))
        return self.settings_class.check(values)

    def validate(self) -> None:
        """Refuses, in one message, every value that is wrong or would not be honoured."""
        problems = self._unhonoured(self._as_held()) | self._old_callbacks()
        try:
            settings = self.settings()
        except Refused as error:
            problems |= error.problems
        if problems:
            raise Refused(problems)
        if not isinstance(settings.env, str | type):
            raise ConfigError(
                f"env must be a name or a class, not {settings.env!r}. Envs are built on the runners: call "
                "marl.register_env(name, creator), then config.environment(name)."
            )

    def get_default_learner_class(self) -> type:
        """The algorithm's Learner."""
        return as_rllib_learner(self.parts.learner)

    def get_default_rl_module_spec(self) -> RLModuleSpec:
        """The algorithm's kind of RLModule."""
        return RLModuleSpec(module_class=self.module_class)

    def _sort(
        self, given: Mapping[str, object], is_rllibs: Callable[[str], bool]
    ) -> tuple[TuneDict, TuneDict]:
        """What `_set` takes, with old keys translated, and what is left to RLlib."""
        kind, fields = self.settings_class, self.settings_class.fields()
        old = {key for key in given if is_old(key) and key not in PYTHON_ONLY}
        waiting = {key for key in old - ALIASES.keys() if is_search_space(given[key])}
        # RLlib sets `explore` on its copy for evaluation, so `validate` is the one to refuse it.
        theirs = {key: given[key] for key in given.keys() & {*PYTHON_ONLY, "explore"}}
        rest = {key: value for key, value in given.items() if key not in waiting and key not in theirs}
        values, _, problems = translate(rest, self.algorithms[0].name, kind, given_values(self))
        if problems:  # the defaults of today's RLlib have always passed
            defaults = self._defaults()
            problems = {
                text: keys
                for text, keys in problems.items()
                if keys[0] not in defaults or given[keys[0]] != defaults[keys[0]]
            }
        theirs |= {key: value for key, value in values.items() if key not in fields}
        problems |= {kind.refusal(key): (key,) for key in theirs if not is_rllibs(key)}
        ours = {key: value for key, value in values.items() if key in fields}
        if problems:  # with what `validate` would go on to find
            problems |= self._unhonoured({key: value for key, value in theirs.items() if is_rllibs(key)})
            raise Refused(problems | self._invalid(ours))
        searched = {key: value for key, value in self._searched.items() if key not in old}
        searched |= {key: given[key] for key in waiting}
        return ours | {"_searched": searched}, theirs

    def _without_old_defaults(self, whole: TuneDict) -> TuneDict:
        """A whole config has RLlib's own `model`, `num_gpus` and so on, though nobody set them.

        Nor do our keys count as given while they have their defaults, if an old one says otherwise.
        """
        defaults, searched, kept = self._defaults(), whole.get("_searched", ()), {}
        for key, value in whole.items():
            default = defaults.get(key, ...)
            if key in searched or key in PYTHON_ONLY or key in ALIASES or not is_old(key):
                kept[key] = value
            elif isinstance(value, dict) and isinstance(default, dict):
                if changed := {k: v for k, v in value.items() if _differs(v, default.get(k, ...))}:
                    kept[key] = changed
            elif _differs(value, default):
                kept[key] = value
        kept.pop("_searched", None)
        old = {key: value for key, value in kept.items() if is_old(key) and key != "lambda"}
        taken = translate(old, self.algorithms[0].name, self.settings_class, {}).values
        return {k: v for k, v in kept.items() if k in old or k not in taken or v != defaults.get(k, ...)}

    def _defaults(self) -> TuneDict:
        fresh = type(self)()
        return vars(fresh) | fresh._as_held()

    def _as_held(self) -> TuneDict:
        # Search spaces go at the top, where a trial's config is read. The names tell them from defaults.
        return super().to_dict() | self._searched | {"_searched": list(self._searched)}

    def _unhonoured(self, values: Mapping[str, object]) -> dict[str, Keys]:
        """RLlib's own settings that are off their defaults. Being no slips, they get no spelling hint."""
        kind, defaults = self.settings_class, self._defaults()
        honoured = {*kind.fields(), *PYTHON_ONLY, "callbacks_class", "lambda"}
        return {
            kind.refusal(key) if is_old(key) else f"{key!r} is not a setting that marl honours here.": (key,)
            for key, value in values.items()
            if key not in honoured
            and not key.startswith("callbacks_on_")
            and _differs(value, defaults.get(key))
        }

    def _invalid(self, values: Mapping[str, object]) -> dict[str, Keys]:
        """The problems of single values, other than search spaces."""
        try:
            self.settings_class.check({k: v for k, v in values.items() if not is_search_space(v)})
        except Refused as error:
            return {text: keys for text, keys in error.problems.items() if keys}
        return {}

    def _old_callbacks(self) -> dict[str, Keys]:
        """Those that would fail when first called, after the simulators have started."""
        problems: dict[str, Keys] = {}
        for kind in force_list(self.callbacks_class):
            if isinstance(kind, Mapping):
                return {"callbacks must be a subclass of RLlibCallback, not a dict.": ("callbacks",)}
            for event, method in inspect.getmembers(kind, inspect.isfunction):
                arguments = inspect.signature(method).parameters.values()
                needed = [a.name for a in arguments if a.name in OLD_ARGUMENTS and a.default is a.empty]
                if needed and event.startswith("on_") and not method.__module__.startswith("ray."):
                    text = (
                        f"callbacks: {event} needs {', '.join(needed)}, as in Ray 1.x. Callbacks now get "
                        "`episode` and `env`, or `algorithm`, and log to `metrics_logger`."
                    )
                    problems[text] = ("callbacks",)
        return problems

    def _set(self, key: str, value: object) -> None:
        if key == "model_config" and dataclasses.is_dataclass(value) and not isinstance(value, type):
            stock = dataclasses.asdict(type(value)())  # RLlib's DefaultModelConfig
            value = {
                k: v for k, v in dataclasses.asdict(value).items() if v != stock[k] or k in Network.fields()
            }
        if key in (*MERGED, "env_config") and isinstance(value, dict) and "grid_search" not in value:
            value = {**getattr(self, key), **value}
        self._set_key(key, value)

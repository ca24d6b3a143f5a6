"""RLlib's AlgorithmConfig, restricted to the settings that marl supports."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core.rl_module.rl_module import RLModule, RLModuleSpec
from ray.rllib.utils import force_list

from marl.cluster import startup
from marl.cluster.compat import ConfigInternals, TuneDict, is_called_by_tune, is_search_space
from marl.cluster.process_setup import folders_of, launch_folders
from marl.config.old_keys import ALIASES, COUNTERPARTS, SECTIONS, has_old_keys, is_old
from marl.config.settings import NULL_IS_DEFAULT, Network, Settings
from marl.config.translation import translate
from marl.errors import ConfigError, Refused
from marl.learning.parts import Parts
from marl.rllib.learner import as_rllib_learner
from marl.rllib.runner import ArrayEnvRunner
from marl.runs.checkpoint import plain
from marl.schema import secrets
from marl.schema.secret_store import revealed
from marl.schema.section import Keys, Values, keys_of

# RLlib's own keys that work in Python, but have no place in a file.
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
MERGED = ("devices", "env_config", "model_config")  # a setter adds to these, and does not replace them
MULTIAGENT = {"policies", "policy_mapping_fn", "policies_to_train"}  # which only make sense together
OLD_ARGUMENTS = {"worker", "base_env", "policies", "trainer"}  # of Ray 1.x's callbacks
RLLIB_BATCH_SIZE = 32  # RLlib's default `train_batch_size`, which marl does not use
# Settings whose default depends on others, and the member of `Settings` that gives the value in use.
DEPENDENT = {
    "advantage_learning": "advantage_learning",
    "entropy_coeff": "entropy_bonus",
    "env_stepping": "stepping",
    "epsilon": "epsilon",
    "lambda_": "lambda_",
    "n_step": "n_step",
    "num_epochs": "num_epochs",
    "sequence_length": "unroll_length",
    "target_network_update_freq": "target_interval",
    "tau": "target_step",
    "td_lambda": "trace_decay",
    "temperature": "softmax_temperature",
}
DECIDING = (
    "self_play",
    "input",
    "mixer",
    "recurrent",
    "n_step",
    "epsilon",
    "tau",
    "target_network_update_freq",
    "sampling",
    "env_python",
)


def _differs(value: object, default: object) -> bool:
    """Compares as JSON does, since a config that Tune has restored has lists in place of tuples."""
    return value != default and plain(value) != plain(default)


def _fingerprint(values: Values) -> str:
    """Text that changes whenever a setting does, even in place. Objects count by identity."""
    scalar = str | int | float | None
    return repr(secrets.map_leaves(values, lambda leaf, _: leaf if isinstance(leaf, scalar) else id(leaf)))


def _setter(name: str) -> Callable[..., "TeamConfig"]:
    """One of RLlib's setters, extended to take marl's settings and Ray 1.x's keys as keywords."""

    def setter(self: "TeamConfig", *arguments: object, **keywords: object) -> "TeamConfig":
        if name == "multi_agent" and (together := {k: keywords.pop(k) for k in keywords.keys() & MULTIAGENT}):
            keywords["multiagent"] = together
        stock_setter = getattr(AlgorithmConfig, name)
        ours, theirs = self._split(keywords, inspect.signature(stock_setter).parameters.__contains__)
        if name == "evaluation" and "evaluation_config" in ours:  # RLlib merges it into the earlier one
            theirs["evaluation_config"] = ours.pop("evaluation_config")
        stock_setter(self, *arguments, **theirs)
        for key, value in ours.items():
            self._set(key, value)
        return self

    setter.__name__ = name
    setter.__doc__ = f"RLlib's `{name}`, which also takes any key of docs/settings.md."
    return setter


class TeamConfig(ConfigInternals, AlgorithmConfig):
    """An algorithm's config. Values are checked only when it is built, so any may be a Tune search space."""

    settings_class: ClassVar[type[Settings]]
    module_class: ClassVar[type[RLModule]]
    parts: ClassVar[Parts]
    # Set by the algorithm that names this config. It is a list, since Ray walks class attributes without
    # guarding against a cycle.
    algorithms: ClassVar[list[type[Algorithm]]]

    environment = _setter("environment")
    env_runners = _setter("env_runners")
    training = _setter("training")
    resources = _setter("resources")
    rl_module = _setter("rl_module")
    debugging = _setter("debugging")
    multi_agent = _setter("multi_agent")
    evaluation = _setter("evaluation")
    reporting = _setter("reporting")
    rollouts = exploration = env_runners  # its names in Ray 1.13
    _offline_data = _setter("offline_data")

    def __init__(self, algo_class: type | None = None) -> None:
        super().__init__(algo_class=algo_class or self.algorithms[0])
        self.devices: dict[str, object] = {}
        for key, field in self.settings_class.fields().items():
            if key not in (*MERGED, "evaluation_config"):
                setattr(self, key, field.get_default())
        for key in self.settings_class.fields().keys() & DEPENDENT:
            setattr(self, key, None)
        self.env_runner_cls = ArrayEnvRunner
        self.restart_failed_env_runners = False
        self.validate_env_runners_after_construction = False
        self.log_sys_usage = False
        self._working_dir, self._import_folders = launch_folders()
        self._log_dir: str | None = None
        self._searched: Values = {}  # old keys that hold search spaces, until Tune has chosen their values
        self._checked: dict[str, Settings] = {}  # the latest checked settings, by their fingerprint

    def offline_data(self, **keywords: object) -> Self:
        """RLlib's `offline_data`, whose `input_` and `output` are marl's recordings."""
        self._offline_data(**{"input" if key == "input_" else key: each for key, each in keywords.items()})
        return self

    def with_settings(self, settings: Settings) -> Self:
        """Takes all its values from checked settings, which `settings()` then returns with no new check."""
        for key, value in settings.model_dump(by_alias=True).items():
            self._set_key(key, value)
        self._checked = {_fingerprint(self._given()): settings}
        return self

    def settings(self) -> Settings:
        """The checked settings. They are checked again only after a change."""
        if self._searched:
            raise ConfigError(f"{', '.join(self._searched)}: a search space is for Tune. Give one value.")
        secrets.note(values := revealed(self._given()))
        if (fingerprint := _fingerprint(values)) not in self._checked:
            checked = {fingerprint: self.settings_class.check(values)}
            object.__setattr__(self, "_checked", checked)  # the config may be frozen
        return self._checked[fingerprint]

    def validate(self) -> None:
        """Refuses, in one message, every value that is wrong or that marl would ignore."""
        problems = self._unsupported(self._stored()) | self._old_callbacks()
        try:
            settings = self.settings()
        except Refused as error:
            problems |= error.problems
        if problems:
            raise Refused(problems)
        if not (isinstance(settings.env, str | type) or (settings.env is None and settings.is_offline)):
            raise ConfigError(
                f"env must be a name or a class, not {settings.env!r}. Envs are built on the runners: call "
                "marl.register_env(name, creator), then config.environment(name)."
            )

    def update_from_dict(self, config_dict: Mapping[str, object]) -> Self:
        """Takes marl's keys, Ray 1.x's, or a dict from `to_dict`. Any others are refused in one message."""
        given = revealed({key: value for key, value in config_dict.items() if key not in IGNORED})
        if "_working_dir" in given:
            given = self._take_defaults(given)
        ours, theirs = self._split(given, self._has_key)
        super().update_from_dict(theirs)
        for key, value in ours.items():
            self._set(key, value)
        return self

    def to_dict(self) -> TuneDict:
        """Its keys, with the values that training would use. Population-based training scales these.

        A Tuner calls this before anything else, whatever its trainable, so marl's Ray also starts here.
        """
        shown = {key: value for key, value in self._derived_values().items() if key not in self._searched}
        whole = self._stored() | shown | {"_shown": shown}
        if is_called_by_tune():
            self.connect()
            # A scheduler cannot scale a schedule or None. For a missing key, it draws a first value.
            for key in [key for key, value in shown.items() if isinstance(value, list | None)]:
                del whole[key]
        return whole

    def get_state(self) -> TuneDict:
        """Its attributes. RLlib's own drops any -1, its mark for "deprecated", which must be refused."""
        own = {k: v for k, v in vars(self).items() if k in self.settings_class.fields()}
        return super().get_state() | own

    def connect(self) -> None:
        """Starts or joins the Ray cluster that all trials share."""
        simulated = self.simulated_gpus if isinstance(self.simulated_gpus, int) else 0
        startup.connect(self.address, simulated, folders_of(self))

    def get_default_learner_class(self) -> type:
        """The algorithm's Learner."""
        return as_rllib_learner(self.parts.learner)

    def get_default_rl_module_spec(self) -> RLModuleSpec:
        """The spec of the algorithm's RLModule."""
        return RLModuleSpec(module_class=self.module_class)

    def __setitem__(self, key: str, value: object) -> None:
        if key in COUNTERPARTS or key in SECTIONS:
            self.update_from_dict({key: value})
        else:
            super().__setitem__(key, value)

    def __setattr__(self, key: str, value: object) -> None:
        """None restores the default of a setting for which a file may give null."""
        if (
            value is None
            and key in NULL_IS_DEFAULT - DEPENDENT.keys()
            and key in self.settings_class.fields()
        ):
            value = self.settings_class.fields()[key].get_default()
        super().__setattr__(key, value)
        if value is None and key in DEPENDENT:
            delattr(self, key)

    def __getattr__(self, key: str) -> Any:
        """A `DEPENDENT` setting that is unset reads as its default, given the other settings."""
        if key not in DEPENDENT or key not in self.settings_class.fields():
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {key!r}")
        kind = self.settings_class
        unchecked = kind.model_construct(**kind.with_defaults(self._given()))  # some may be search spaces
        value = getattr(unchecked, DEPENDENT[key], None)
        return value() if callable(value) else value

    def _given(self) -> Values:
        """The values of its settings, with None for the `DEPENDENT` ones that are unset."""
        stored = vars(self) | {"model_config": self.model_config}
        stored["train_batch_size_per_learner"] = stored[self.BATCH_SIZE_KEY]
        return {key: stored.get(key) for key in self.settings_class.fields()}

    def _stored(self) -> TuneDict:
        """RLlib's dict of its attributes. Search spaces go at the top, where Tune looks for them."""
        whole = super().to_dict() | self._searched | {"_searched": list(self._searched)}
        whole["input"] = self._searched.get("input", self.input)  # RLlib writes its own `input_` there
        del whole["_checked"]
        return whole

    def _defaults(self) -> TuneDict:
        fresh = type(self)()
        return vars(fresh) | fresh._stored()

    def _derived_values(self) -> Values:
        """The values in use for keys that `_stored` lacks. One that depends on a search space is None."""
        given = self._given()
        is_searched = any(is_search_space(given.get(key)) for key in DECIDING)
        unset = [key for key in DEPENDENT if key in given and given[key] is None]
        values = {key.removesuffix("_"): None if is_searched else getattr(self, key) for key in unset}
        size = given["train_batch_size_per_learner"]  # which RLlib stores under a private key
        values["train_batch_size_per_learner"] = size = size if isinstance(size, int) else None
        if self.train_batch_size == RLLIB_BATCH_SIZE:
            values["train_batch_size"] = size if given["num_learners"] in (0, 1) else None
        return values

    def _take_defaults(self, whole: TuneDict) -> TuneDict:
        """Takes the values that nobody has set in a dict from `to_dict`, and returns the others.

        Otherwise RLlib's defaults for `model`, `num_gpus` and so on would be translated as Ray 1.x's keys,
        and marl's defaults would clash with any such key that the user has added.
        """
        whole, defaults, fields = dict(whole), self._defaults(), self.settings_class.fields()
        shown, searched, changed = whole.pop("_shown", {}), whole.pop("_searched", ()), {}
        for key in [key for key in DEPENDENT if key.removesuffix("_") in shown]:
            setattr(self, key, None)
        for key, value in whole.items():
            default = shown.get(key, defaults.get(key, ...))
            if key in searched or key in PYTHON_ONLY or not (key in fields or key in shown or is_old(key)):
                changed[key] = value
            elif is_old(key) and isinstance(value, dict) and isinstance(default, dict):
                if inner := {k: v for k, v in value.items() if _differs(v, default.get(k, ...))}:
                    changed[key] = inner
            elif _differs(value, default):
                changed[key] = value
            elif key in fields and key not in shown:
                self._set(key, value)
        return changed

    def _split(
        self, given: Mapping[str, object], is_rllibs: Callable[[str], bool]
    ) -> tuple[TuneDict, TuneDict]:
        """marl's settings among `given`, with old keys translated, and the keys that are left to RLlib."""
        kind, fields = self.settings_class, self.settings_class.fields()
        old = {key for key in given if is_old(key) and key not in PYTHON_ONLY}
        waiting = {key: given[key] for key in old - ALIASES.keys() if is_search_space(given[key])}
        # RLlib sets `explore` on its copy for evaluation, so only `validate` may refuse it.
        theirs = {key: given[key] for key in given.keys() & {*PYTHON_ONLY, "explore"}}
        values = {key: value for key, value in given.items() if key not in waiting and key not in theirs}
        problems: dict[str, Keys] = {}
        if has_old_keys(keys_of(values), kind):
            values, problems = translate(values, self.algorithms[0].name, kind, self._given())
        if problems:  # a key that today's RLlib also has may keep its default
            defaults = self._defaults()
            problems = {
                text: keys
                for text, keys in problems.items()
                if keys[0] not in defaults or given[keys[0]] != defaults[keys[0]]
            }
        theirs |= {key: value for key, value in values.items() if key not in fields}
        problems |= {kind.refusal(key): (key,) for key in theirs if not is_rllibs(key)}
        ours = {key: value for key, value in values.items() if key in fields}
        if problems:  # list what `validate` would find next too, so that all can be fixed at once
            problems |= self._unsupported({key: value for key, value in theirs.items() if is_rllibs(key)})
            raise Refused(problems | self._invalid(ours))
        searched = {key: value for key, value in self._searched.items() if key not in old}
        return ours | {"_searched": searched | waiting}, theirs

    def _unsupported(self, values: Mapping[str, object]) -> dict[str, Keys]:
        """Refusals of RLlib's own settings that were changed, and that marl would ignore."""
        kind, defaults = self.settings_class, self._defaults()
        supported = {*kind.fields(), *PYTHON_ONLY, "callbacks_class", "lambda"}
        return {
            kind.refusal(key) if is_old(key) else f"{key!r} is not a setting that marl honours here.": (key,)
            for key, value in values.items()
            if key not in supported
            and not key.startswith("callbacks_on_")
            and _differs(value, defaults.get(key))
        }

    def _invalid(self, values: Mapping[str, object]) -> dict[str, Keys]:
        """Refusals of single values, other than search spaces."""
        try:
            self.settings_class.check({k: v for k, v in values.items() if not is_search_space(v)})
        except Refused as error:
            return {text: keys for text, keys in error.problems.items() if keys}
        return {}

    def _old_callbacks(self) -> dict[str, Keys]:
        """Refusals of Ray 1.x's callbacks, which would otherwise fail after the simulators have started."""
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
        if key in MERGED and isinstance(value, dict) and "grid_search" not in value:
            value = {**getattr(self, key), **value}
        self._set_key(key, value)

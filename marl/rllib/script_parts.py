"""What a Python config can hold besides its settings, as a run folder records it."""

from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.utils import force_list

from marl.config.own_code import CODE_KEYS, importable_name, named_code
from marl.rllib.config import TeamConfig
from marl.rllib.runner import ArrayEnvRunner
from marl.schema.section import Values


def script_parts(config: TeamConfig, algorithm: str | None) -> Values:
    """The `algorithm`, `callbacks` and `learner_class` by name. `script_only` lists the parts with none."""
    callbacks = [importable_name(each) for each in callback_classes(config)]
    learner = None if config.learner_class is config.get_default_learner_class() else config.learner_class
    learner_name = importable_name(learner) if learner else None
    settings = named_code(config.settings().to_json())
    is_unnamed = {
        "algorithm": algorithm is None,
        **{key: callable(settings.get(key)) for key in CODE_KEYS},
        "callbacks": None in callbacks,
        "learner_class": learner and not learner_name,
        "custom_evaluation_function": config.custom_evaluation_function,
        "env_runner_cls": config.env_runner_cls is not ArrayEnvRunner,
        **callback_functions(config),
    }
    return {
        "algorithm": algorithm or config.algorithms[0].name,
        "callbacks": [] if None in callbacks else callbacks,
        "learner_class": learner_name,
        "script_only": [key for key, unnamed in is_unnamed.items() if unnamed],
    }


def part_names(config: TeamConfig) -> list[str]:
    """The keys of all such parts that a config has, and its settings do not show."""
    parts = script_parts(config, None)
    named = [key for key in ("callbacks", "learner_class") if parts[key]]
    return [key for key in [*named, *parts["script_only"]] if key not in ("algorithm", *CODE_KEYS)]


def callback_classes(config: TeamConfig) -> list[type]:
    """The user's callback classes."""
    return [each for each in force_list(config.callbacks_class) if each is not RLlibCallback]


def callback_functions(config: TeamConfig) -> Values:
    """The user's callback functions, by event."""
    given = {key: each for key, each in vars(config).items() if key.startswith("callbacks_on_") and each}
    return {key.removeprefix("callbacks_"): each for key, each in given.items()}

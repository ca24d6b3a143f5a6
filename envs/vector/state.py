"""Where a single env's global state comes from."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from gymnasium import spaces

from marl.envs.adapters.base import Adapter
from marl.envs.adapters.old_gym import as_gymnasium
from marl.envs.adapters.results import Outcome
from marl.envs.specs.options import EnvOptions
from marl.envs.specs.spaces import EnvValue, carries_state, sample_of, space_like
from marl.errors import ConfigError

StateReader = Callable[[Adapter, Outcome], object]
WHICH_STATE = (
    "Say what it is: `observed_state: own` for each agent's own reading, which its policy sees, or "
    "`observed_state: global` for the global state, which only mixers and critics see."
)


def observes_global_state(
    adapter: Adapter, observed: Sequence[spaces.Space], first: Outcome, options: EnvOptions
) -> bool:
    """Whether a `state` beside `obs` is the global state. Refuses an env that could mean either."""
    if options.observed_state:
        return options.observed_state == "global"
    if len(observed) == 1 or not any(map(carries_state, observed)):
        return False
    # The convention of RLlib's former QMIX.
    if not (adapter.is_rllibs and (adapter.groups or options.mixes) and all(map(carries_state, observed))):
        raise ConfigError(f"The agents observe a `state` beside `obs`. {WHICH_STATE}")
    seen = [each for each in first.observations.values() if isinstance(each, Mapping)]
    states = [sample_of(each.get("state"), "state") for each in seen]
    if not all(np.array_equal(part, each.get(key, ())) for each in states for key, part in states[0].items()):
        raise ConfigError(f"The `state` beside `obs` differs from agent to agent. {WHICH_STATE}")
    return True


def find_state(
    adapter: Adapter, observed: list[EnvValue], is_observed: bool
) -> tuple[StateReader | None, spaces.Space]:
    """A function that reads the env's global state, if it has one, and the state's space."""
    if is_observed and observed and all(map(carries_state, observed)):
        return lambda _, outcome: next(iter(outcome.observations.values()))["state"], observed[0]["state"]
    try:
        state = adapter.inner.state() if callable(getattr(adapter.inner, "state", None)) else None
    except (NotImplementedError, AttributeError) as error:
        # PettingZoo's stub reads `metadata` to word its refusal, and many envs have none.
        if getattr(error, "name", "metadata") != "metadata":
            raise
        state = None
    if state is None:
        return None, spaces.Tuple([])
    declared = as_gymnasium(getattr(adapter.inner, "state_space", None))
    space = declared if isinstance(declared, spaces.Space) else space_like(state)
    return lambda adapter, _: adapter.state(), space

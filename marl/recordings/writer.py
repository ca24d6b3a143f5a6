"""`marl.RecordingWriter`: a recording of the user's own episodes."""

from collections.abc import Hashable, Mapping
from functools import partial
from pathlib import Path
from typing import Literal, Self

import numpy as np
from gymnasium import spaces

from marl.envs.adapters import results
from marl.envs.adapters.results import NOT_AGENTS, ByAgent, OneReward, Outcome, Results
from marl.envs.hosting.commands import WHICH_STATE
from marl.envs.specs.actions import Actions
from marl.envs.specs.encoding import Encoder, ObsBatch, Slots, writer_of
from marl.envs.specs.groups import Agent, agent_names, form_team
from marl.envs.specs.options import MAX_OBSERVED_ROWS
from marl.envs.specs.spaces import NOTHING, EnvValue, carries_state, layout_of
from marl.envs.vector.pool import Transition
from marl.errors import ConfigError, EnvError
from marl.recordings.folder import Appender
from marl.recordings.format import Header
from marl.recordings.tap import EpisodeTap


class RecordingWriter:
    """Writes episodes, step by step, in the form of PettingZoo's parallel API. Use it in a `with` block.

    Each episode is on disk once it has ended. An existing recording of the same team is added to.

    Args:
        folder: The recording.
        observation_spaces: Each agent's Gymnasium space, by id, in the env's order of agents.
        action_spaces: The same for actions.
        state_space: The space of the env's global state, if it has one.
        max_observed_rows: As the setting of that name.
        observed_state: As the setting of that name. With `global`, the state is taken from the observations.
    """

    def __init__(
        self,
        folder: str | Path,
        observation_spaces: Mapping[Hashable, spaces.Space],
        action_spaces: Mapping[Hashable, spaces.Space],
        state_space: spaces.Space | None = None,
        max_observed_rows: int = MAX_OBSERVED_ROWS,
        observed_state: Literal["global", "own"] | None = None,
    ) -> None:
        for name, given in (("observation_spaces", observation_spaces), ("action_spaces", action_spaces)):
            if not isinstance(given, Mapping) or isinstance(given, spaces.Space):
                raise TypeError(
                    f"{name} is a dict from agent to space, not a {type(given).__name__}. The one agent of "
                    "a Gymnasium env is 'agent_0'."
                )
        self._ids = ids = list(observation_spaces)
        if set(ids) != set(action_spaces):
            raise ConfigError(f"The two mappings of spaces name other agents: {ids} and {[*action_spaces]}.")
        observed, hides_state = list(observation_spaces.values()), observed_state == "global"
        if observed_state not in ("global", "own") and len(ids) > 1 and any(map(carries_state, observed)):
            raise ConfigError(f"The agents observe a `state` beside `obs`. {WHICH_STATE}")
        self._observes_state = hides_state and all(map(carries_state, observed))
        if self._observes_state:
            state_space = observed[0]["state"]  # type: ignore[index]
        layout = partial(layout_of, rows=max_observed_rows, hides_state=hides_state)
        agents = [
            Agent(name, layout(observation_spaces[id]), Actions.of(action_spaces[id]))
            for id, name in zip(ids, agent_names(ids), strict=True)
        ]
        state = NOTHING if state_space is None else layout(state_space)
        self._team = team = form_team(agents, None, state)
        self._appender = Appender(folder, Header.of(team, observed))
        self._tap, self._encoder, self._slots = EpisodeTap(team), Encoder(team), Slots(team, ids)
        self._write_state = writer_of(state)
        self._acting: ByAgent = {}  # the observations of those who act next

    def reset(self, observations: ByAgent, infos: ByAgent | None = None, *, state: EnvValue = None) -> None:
        """Begins an episode, with what the env's `reset` returned. Action masks are found as in an env."""
        if not isinstance(observations, Mapping):
            raise TypeError(
                f"reset() takes a dict from agent to observation, not a {type(observations).__name__}. Give "
                "the infos apart: reset(observations, infos)."
            )
        # A copy, since some envs fill the same dict at each step.
        observations = {id: seen for id, seen in observations.items() if id not in NOT_AGENTS}
        outcome = Outcome(observations, results.infos_by_agent(infos, self._ids), state=state)
        self._tap.see(self._transition(outcome))
        self._tap.begin(0)
        self._acting = observations

    def step(
        self,
        actions: ByAgent,
        observations: ByAgent,
        rewards: ByAgent | float,
        terminations: ByAgent | bool,
        truncations: ByAgent | bool,
        infos: ByAgent | None = None,
        *,
        state: EnvValue = None,
    ) -> None:
        """Adds the `actions` that were taken, and what the env's `step` returned for them."""
        ids, acted = self._ids, list(self._acting)
        if not acted:
            raise ConfigError("No episode is under way. Call reset(observations) before its first step.")
        if missing := [id for id in acted if id not in actions]:
            raise ConfigError(f"{missing[0]!r} had an observation, so it needs an action.")
        given = Results(
            observations,
            results.rewards_by_agent(rewards, ids, acted),
            results.flags_by_agent(terminations, ids, acted, "termination"),
            results.flags_by_agent(truncations, ids, acted, "truncation"),
            results.infos_by_agent(infos, ids, acted),
        ).with_all_spread(ids)
        going_on = [id for id in ids if id in observations] or acted  # any others wait for their turn
        outcome = given.outcome_by_flags(acted, going_on)._replace(state=state)
        if outcome.truncated and not outcome.observations:  # the nearest there is to bootstrap from
            outcome = outcome._replace(observations=self._acting)
        step = self._transition(outcome)
        try:
            self._tap.override(0, self._slots, {id: actions[id] for id in acted})
        except ValueError as error:
            raise ConfigError(str(error)) from None
        self._tap.see(step)
        self._tap.add(step, np.zeros((1, *self._team.everyone.continuous.shape)))
        self._acting = {} if outcome.terminated or outcome.truncated else outcome.observations
        self._appender.append(self._tap.take(wait=True))

    def close(self) -> None:
        """Writes any episode that is under way, as an unfinished one."""
        self._acting = {}
        self._appender.append(self._tap.take_all())
        self._tap.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _transition(self, outcome: Outcome) -> Transition:
        seen, is_over = ObsBatch.empty(self._team, 1), outcome.terminated or outcome.truncated
        self._encoder.write(seen, 0, self._slots, outcome.cut, outcome.infos, over=True)
        seen.cut[:], seen.present[:] = seen.present, False
        self._encoder.write(seen, 0, self._slots, outcome.observations, outcome.infos, is_over)
        if not outcome.terminated:
            if self._observes_state:
                outcome = outcome._replace(state=next(iter(outcome.observations.values()))["state"])
            if (outcome.state is None) != (self._team.state == NOTHING):
                raise ConfigError("Give `state` in every call if the writer has a state_space, else in none.")
            try:
                self._write_state(outcome.state, seen.state[0], seen.state_pixels[0])
            except (ValueError, LookupError, TypeError) as error:
                raise EnvError(f"The global state does not fit its space: {error}.") from error
        step = Transition.blank(self._team, np.zeros(1, int), seen)
        step.terminated[0], step.truncated[0] = outcome.terminated, outcome.truncated
        step.one_reward[0] = type(outcome.rewards) is OneReward
        for id in self._slots.keys() & outcome.rewards.keys():
            step.reward[0, self._slots[id]] = results.number(id, outcome.rewards[id])
        has_nan = np.isnan(seen.obs[seen.present]).any() or np.isnan(seen.state).any()
        if not np.isfinite(step.reward).all() or (has_nan and not is_over):
            raise EnvError("An observation or the state holds a NaN, or a reward is not finite.")
        return step

"""Reading what was saved with a lower `max_observed_rows` as if it had been saved with the present one."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from marl.config.migrations import upgrade_optimizer
from marl.config.settings import Settings
from marl.envs.specs.groups import Group, Team
from marl.envs.specs.rows import added_columns, rows_of, with_rows
from marl.files import Json
from marl.learning.parts import Parts
from marl.learning.shared_frames import with_whole_columns
from marl.runs.checkpoint import Checkpoint, SavedActor


def with_more_rows(saved: Checkpoint, parts: Parts, settings: Settings, team: Team) -> Checkpoint:
    """The checkpoint, widened if its Sequences are shorter than those of `team`."""
    then, now = rows_of(saved.team), rows_of(team)
    return _Widened(saved, parts, settings, team, then) if then and now and then < now else saved


def actor_with_more_rows(saved: SavedActor, parts: Parts, settings: Settings) -> SavedActor:
    """A fixed group's saved policy, widened if its Sequences are shorter than the settings allow."""
    if not (rows := rows_of(saved.group)) or rows >= settings.max_observed_rows:
        return saved
    kind, wide = parts.module, replace(saved, group=with_rows(saved.group, settings.max_observed_rows))
    widening = kind.widening(kind.blank_actor(wide, settings.network.encoder, parts.actor), rows, "actor.")
    return replace(wide, weights=widening.weights(saved.weights))


class _Widened(Checkpoint):
    """An open checkpoint, whose parts are widened as they are read."""

    def __init__(self, saved: Checkpoint, parts: Parts, settings: Settings, team: Team, rows: int) -> None:
        vars(self).update(vars(saved))
        self.team = with_rows(saved.team, settings.max_observed_rows)
        self._saved, self._parts, self._rows = saved, parts, rows
        self._build = partial(parts.build_modules, team, settings, inference_only=False)

    def read(self, part: str) -> Json:
        found = self._saved.read(part)
        if part not in ("policy", "training"):
            return found
        for name, module in self._build().items():
            widening = self._parts.module.widening(module, self._rows)
            if part == "policy":
                found[name] = widening.weights(found[name])
            else:
                self._widen_training(found, self.team.group(name), widening)
        return found

    def _widen_training(self, state: Json, group: Group, widening: Any) -> None:
        learner, name = state["learner_group"]["learner"], group.name
        learner["optimizer"][name] = widening.optimizer(upgrade_optimizer(learner, name, widening.trained))
        past = [version["weights"] for version in state.get("self_play", {}).get("versions", {}).values()]
        for by_group in (learner["rl_module"], *past):
            by_group[name] = widening.weights(by_group[name])
        for streams in (learner.get("replay", {}), state.get("unlearned", {}).get("streams", {})):
            if stream := streams.get(name):
                streams[name] = stream = with_whole_columns(stream)
                stream["obs"] = self._spread(stream["obs"], group)
                kept = ~added_columns(group.state, self._rows)
                before, stream["state"] = (
                    stream["state"],
                    np.zeros((len(stream["obs"]), len(kept)), np.float32),
                )
                stream["state"][:, kept] = before

    def _spread(self, obs: np.ndarray, group: Group) -> np.ndarray:
        wide = np.zeros((*obs.shape[:2], group.obs_size), obs.dtype)
        for member, agent in enumerate(group.agents):
            kept = np.flatnonzero(~added_columns(agent.observation, self._rows))
            wide[:, member, kept] = obs[:, member, : len(kept)]
        return wide

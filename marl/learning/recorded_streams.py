"""From recorded episodes, or a saved replay, to the streams that sampling would have given."""

from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np

from marl.config.migrations import upgrade_rows
from marl.config.settings import Settings
from marl.envs.specs.encoding import ObsBatch
from marl.envs.specs.groups import Group, Team
from marl.envs.specs.preprocessing import Preprocessor, See
from marl.envs.specs.rewards import TeamRewards
from marl.envs.vector.absences import Absences
from marl.envs.vector.pool import Transition
from marl.errors import ConfigError
from marl.learning.shared_frames import SharedFrames
from marl.recordings.actions import ActionUnits
from marl.recordings.format import Columns
from marl.sampling.batch import Batch, columns, map_columns
from marl.sampling.opponents import learning_groups
from marl.sampling.rollout_buffer import group_stream

Streams = dict[str, Batch[np.ndarray]]  # by group
CHUNK_BYTES = 2**24  # of steps that are converted together


def streams_of(
    episodes: Sequence[Columns], team: Team, settings: Settings, see: See | None = None
) -> Streams:
    """Each learning group's stream. `team` has the policy's layouts, and `see` is the run's `perception`.

    The episodes are stepped side by side, through the parts that a sampler uses for its envs.
    """
    sizes = np.array([len(each["step"]) for each in episodes])
    raw = {name: np.concatenate([each[name] for each in episodes]) for name in episodes[0]}
    firsts, total = sizes.cumsum() - sizes, int(sizes.sum())
    acted, fresh = np.ones(total, bool), np.zeros(total, bool)
    acted[firsts + sizes - 1], fresh[firsts] = False, True
    action = _actions(raw, acted, team)
    given = ObsBatch(**{name: raw[name] for name in ObsBatch.__dataclass_fields__})

    groups = learning_groups(team, settings)
    rewards = TeamRewards(team, [each.name for each in groups], len(sizes), settings.team_reward)
    preprocessor, absences = Preprocessor(team, len(sizes), see), Absences(team, len(sizes))
    seen, waited = ObsBatch.empty(team, total), np.zeros(given.present.shape, np.int32)
    last_action = np.zeros(action.shape, np.float32)
    team_rewards = np.zeros((total, len(team.groups) + 1), np.float32)
    seen.put(firsts, preprocessor.begin(given.rows(firsts), np.arange(len(sizes))))
    for time in range(sizes.max() - 1):
        envs = np.flatnonzero(sizes > time + 1)
        now = firsts[envs] + time
        before, after = seen.rows(now), preprocessor.advance(given.rows(now + 1), envs)
        step = Transition.blank(team, envs, after)
        step.terminated[:], step.truncated[:] = raw["terminated"][now], raw["truncated"][now]
        step.replace_bad_ends(before)
        team_rewards[now] = rewards.combine(before.present, raw["reward"][now], raw["one_reward"][now], envs)
        absences.advance(before, action[now], step)
        seen.put(now + 1, after)
        waited[now + 1], last_action[now + 1] = absences.waited[envs], absences.last_action[envs]
    if np.isnan(seen.obs).any() or np.isnan(seen.state).any() or not np.isfinite(raw["reward"]).all():
        raise ConfigError("An observation or a state holds a NaN, or a reward is not finite.")

    rows = raw | vars(seen) | {"action": action, "acted": acted, "fresh": fresh, "waited": waited}
    rows |= {"last_action": last_action, "memory": np.zeros((*waited.shape, 0), np.float32)}
    rows |= {"log_prob": np.zeros(waited.shape, np.float32), "seam": np.zeros(total, int)}
    kept = acted | ~np.roll(raw["terminated"], 1)  # nothing is bootstrapped from after a termination
    streams = {}
    for group in groups:
        paid = None if settings.pays_agents else team_rewards[:, team.groups.index(group)]
        streams[group.name] = map_columns(lambda column: column[kept], group_stream(rows, group, paid, 0))
    return streams


def replayed_streams(replay: Batch[np.ndarray], group: Group) -> Iterator[Batch[np.ndarray]]:
    """A checkpoint's replay of one group, in chunks of whole fragments."""
    frames = SharedFrames(group)
    packed = upgrade_rows(cast("Batch[np.ndarray]", frames.packed(columns(replay))))
    row_bytes = frames.whole_bytes + sum(each[:1].nbytes for each in packed.values())
    total, size = len(packed["acted"]), max(CHUNK_BYTES // row_bytes, 1)
    for start in range(0, total, size):
        chunk = frames.unpacked({name: each[start : start + size] for name, each in packed.items()})
        yield cast("Batch[np.ndarray]", chunk)


def _actions(raw: Columns, acted: np.ndarray, team: Team) -> np.ndarray:
    """The actions on a policy's scale. One that its mask forbids becomes legal, since the env took it."""
    units, everyone, acting = ActionUnits(team), team.everyone, raw["present"] & acted[:, None]
    if len(wrong := np.argwhere(units.are_invalid(raw["action"]) & acting)):
        row, slot = wrong[0]
        action = raw["action"][row, slot].tolist()
        raise ConfigError(f"The action {action} of {team.agents[slot].name} does not fit its space.")
    action = np.where(acting[..., None], units.to_policy(raw["action"]), 0)
    if everyone.choices:
        row, slot, entry = np.nonzero(acting[..., None] & ~everyone.continuous)
        raw["action_mask"][row, slot, entry, action[row, slot, entry].astype(int)] = True
    return action.astype(np.int64 if everyone.is_discrete else np.float32)

"""Between one env's dicts and the rows of the team's arrays."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from marl.envs.specs.actions import Actions, pick
from marl.envs.specs.groups import Group, Team, agent_name, is_nameless
from marl.envs.specs.spaces import find_mask, plain_array, sample_of
from marl.envs.specs.writers import writer_of
from marl.errors import BadSample, ConfigError, EnvError


@dataclass
class ObsBatch:
    """What E envs show, flat and padded."""

    obs: np.ndarray  # float32 [E, N, D]
    pixels: np.ndarray  # uint8 [E, N, P]: the images in the observations
    state: np.ndarray  # float32 [E, S]
    state_pixels: np.ndarray  # uint8 [E, Q]
    present: np.ndarray  # bool [E, N]: who acts
    cut: np.ndarray  # bool [E, N]: who was just truncated while others go on; `obs` holds their last
    action_mask: np.ndarray  # bool [E, N, K, A]; padded actions are illegal

    @classmethod
    def empty(cls, team: Team, count: int) -> "ObsBatch":
        everyone, shape = team.everyone, (count, len(team.agents))
        return cls(
            np.zeros((*shape, everyone.obs_size), np.float32),
            np.zeros((*shape, everyone.image_bytes), np.uint8),
            np.zeros((count, team.state_sizes[0]), np.float32),
            np.zeros((count, team.state_sizes[1]), np.uint8),
            np.zeros(shape, bool),
            np.zeros(shape, bool),
            everyone.real_actions[None].repeat(count, 0),
        )

    def rows(self, indices: np.ndarray) -> "ObsBatch":
        return ObsBatch(*(array[indices] for array in vars(self).values()))

    def put(self, indices: np.ndarray | slice, rows: "ObsBatch") -> None:
        for name, array in vars(self).items():
            array[indices] = getattr(rows, name)

    def of(self, group: Group) -> dict[str, np.ndarray]:
        """What one group's actor may know, without the other groups' padding."""
        own = group.index
        return {
            "obs": self.obs[:, own, : group.obs_size],
            "pixels": self.pixels[:, own, : group.image_bytes],
            "present": self.present[:, own],
            "action_mask": self.action_mask[:, own, : group.action_width, : group.choices],
        }


def random_choices(mask: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """`[..., K]`, uniform over what a mask `[..., K, A]` allows."""
    return np.where(mask, rng.random(mask.shape), -1).argmax(-1)


def random_actions(group: Group, mask: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """`[..., N, K]`: uniform choices, and continuous values from -1 to 1."""
    if group.is_discrete:
        return random_choices(mask, rng)
    values = rng.uniform(-1, 1, mask.shape[:-1])
    return np.where(group.continuous, values, random_choices(mask, rng)) if group.choices else values


class Slots(dict[Hashable, int]):
    """Agent ids to slots. A team knows only names, since it may come from a checkpoint."""

    def __init__(self, team: Team, ids: Sequence[Hashable] = ()) -> None:
        super().__init__({id: slot for slot, id in enumerate(ids)})
        self.ids = list(ids) or None
        self._by_name = {agent.name: slot for slot, agent in enumerate(team.agents)}

    def __missing__(self, id: Hashable) -> int:
        if is_nameless(id):  # these take the free slots in the order in which they appear
            found = [s for name, s in self._by_name.items() if name[0] == "#" and s not in self.values()]
        else:
            found = [slot for name, slot in self._by_name.items() if name == agent_name(id)]
        if not found:
            raise EnvError(f"There is no agent {id!r}. The possible agents are: {', '.join(self._by_name)}.")
        self[id] = found[0]
        return found[0]


class Encoder:
    def __init__(self, team: Team) -> None:
        self._writers = [writer_of(agent.observation) for agent in team.agents]
        kinds: dict[str, list[int]] = {}
        for slot, agent in enumerate(team.agents):
            kinds.setdefault(repr(agent.actions), []).append(slot)
        self._decoders = [(slots, team.agents[slots[0]].actions.decoder()) for slots in kinds.values()]
        first = team.agents[0].observation
        alike = first.keys() == {"shape"} and all(agent.observation == first for agent in team.agents)
        self._stacked = (len(team.agents), *first["shape"]) if alike else None
        self._actions = [agent.actions for agent in team.agents]

    def write(
        self,
        obs_batch: ObsBatch,
        env: int,
        slots: Slots,
        observations: Mapping[Any, Any],
        infos: Mapping[Any, Any],
        over: bool = False,
    ) -> None:
        """`over` says that these agents will not act, so an empty mask is no fault."""
        if (
            self._stacked
            and list(observations) == slots.ids
            and self._write_all(obs_batch, env, observations)
        ):
            for agent, info in infos.items():
                if info and (mask := find_mask(None, info)) is not None and agent in slots:
                    slot = slots[agent]
                    _write_mask(agent, mask, self._actions[slot], obs_batch.action_mask[env, slot], over)
            return
        obs, pixels, present = obs_batch.obs[env], obs_batch.pixels[env], obs_batch.present[env]
        for agent, observation in observations.items():
            slot = slots[agent]
            try:
                self._writers[slot](observation, obs[slot], pixels[slot])
            except ConfigError:
                raise
            except (ValueError, KeyError, IndexError, TypeError) as error:
                problem = f"it lacks the key {error}" if isinstance(error, KeyError) else error
                message = f"The observation of {agent!r} does not fit its space: {problem}."
                raise BadSample(message, sample_of(observation, "observation")) from error
            present[slot] = True
            if (mask := find_mask(observation, infos.get(agent))) is not None:
                _write_mask(agent, mask, self._actions[slot], obs_batch.action_mask[env, slot], over)

    def decode(self, actions: np.ndarray) -> Sequence[Sequence[Any]]:
        """The envs' own actions, by env and slot, from the team's `[E, N, width]`."""
        columns: list[Any] = [None] * actions.shape[1]
        for slots, decode in self._decoders:
            decoded = decode(actions[:, slots].swapaxes(0, 1))
            if not isinstance(decoded, np.ndarray):
                envs = range(len(actions))
                decoded = [[pick(decoded, (member, env)) for env in envs] for member in range(len(slots))]
            elif decoded.ndim == 2 and decoded.dtype.kind != "f":
                decoded = decoded.tolist()  # Discrete: Python's own ints
            for slot, column in zip(slots, decoded, strict=True):
                columns[slot] = column
        return list(zip(*columns, strict=True))

    def _write_all(self, obs_batch: ObsBatch, env: int, observations: Mapping[Any, Any]) -> bool:
        """The usual case, in one copy. Anything odd is left to the agents' own writers to explain."""
        values = list(observations.values())
        try:
            if type(values[0]) is not np.ndarray or (rows := np.array(values)).shape != self._stacked:
                return False
            obs_batch.obs[env] = rows if rows.ndim == 2 else rows.reshape(len(rows), -1)
        except (ValueError, TypeError, RuntimeError):
            return False
        obs_batch.present[env] = True
        return True


def _flat_mask(mask: Any, actions: Actions) -> np.ndarray:
    """With several choices, a mask is an array for each, as in Gymnasium, or those joined, as in RLlib."""
    if mask is None:  # Gymnasium's, for a part that has no mask
        return np.ones(sum(actions.choices))
    nested = isinstance(mask, tuple | list) and any(each is None or np.iterable(each) for each in mask[:1])
    if actions.parts and isinstance(mask, Mapping):
        return np.concatenate([_flat_mask(mask.get(key), part) for key, part in actions.parts])
    if actions.parts and nested and len(mask) == len(actions.parts):
        return np.concatenate(
            [_flat_mask(own, part) for own, (_, part) in zip(mask, actions.parts, strict=True)]
        )
    return np.concatenate(list(map(plain_array, mask))) if nested else plain_array(mask).reshape(-1)


def _write_mask(agent: Any, mask: Any, actions: Actions, rows: np.ndarray, over: bool) -> None:
    flat, choices = _flat_mask(mask, actions), actions.choices
    if len(flat) != sum(choices):
        wanted = f"{sum(choices)}, one for each action" if choices else "a discrete action space"
        raise BadSample(
            f"The action mask of {agent!r} has {len(flat)} values; it needs {wanted}.",
            sample_of(flat, "mask"),
        )
    start = 0
    for row, count in zip(rows, choices, strict=False):
        allowed, start = flat[start : start + count], start + count
        if allowed.any():
            row[:count] = allowed
        elif not over:
            message = f"The action mask of {agent!r} allows no action, yet that agent must act."
            raise BadSample(message, sample_of(flat, "mask"))

"""Converts between an env's own observations and actions, and the flat arrays that marl uses."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from marl.envs.specs.actions import Actions, pick
from marl.envs.specs.groups import Group, Team, agent_name, is_nameless
from marl.envs.specs.spaces import (
    MASK_KEY,
    MASK_KEYS,
    EnvValue,
    Layout,
    bytes_of,
    find_mask,
    plain_array,
    sample_of,
    size_of,
)
from marl.errors import BadSample, EnvError, TooManyRows

Writer = Callable[[object, np.ndarray, np.ndarray], None]


@dataclass
class ObsBatch:
    """The observations of E envs, flattened and padded to the same size for all N agents."""

    obs: np.ndarray  # float32 [E, N, D]
    pixels: np.ndarray  # uint8 [E, N, P]: the images in the observations
    state: np.ndarray  # float32 [E, S]
    state_pixels: np.ndarray  # uint8 [E, Q]
    present: np.ndarray  # bool [E, N]: who acts
    cut: np.ndarray  # bool [E, N]: who was just truncated mid-episode; `obs` has their final observation
    action_mask: np.ndarray  # bool [E, N, K, A]; padded actions are illegal

    @classmethod
    def empty(cls, team: Team, count: int) -> "ObsBatch":
        """Zeros for `count` envs, with no agent present and every real action allowed."""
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
        """A copy of the envs at `indices`."""
        return ObsBatch(*(array[indices] for array in vars(self).values()))

    def put(self, indices: np.ndarray | slice, rows: "ObsBatch") -> None:
        """Overwrites the envs at `indices` with `rows`."""
        for name, array in vars(self).items():
            array[indices] = getattr(rows, name)

    def of(self, group: Group) -> dict[str, np.ndarray]:
        """The observations and masks of one group's actor, trimmed to that group's sizes."""
        own = group.index
        return {
            "obs": self.obs[:, own, : group.obs_size],
            "pixels": self.pixels[:, own, : group.image_bytes],
            "present": self.present[:, own],
            "action_mask": self.action_mask[:, own, : group.action_width, : group.choices],
        }


def random_choices(mask: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Samples `[..., K]` choices uniformly from the legal ones in a mask `[..., K, A]`."""
    return np.where(mask, rng.random(mask.shape), -1).argmax(-1)


def random_actions(group: Group, mask: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Random actions `[..., N, K]` for a group: legal choices, and continuous values in [-1, 1]."""
    if group.is_discrete:
        return random_choices(mask, rng)
    values = rng.uniform(-1, 1, mask.shape[:-1])
    return np.where(group.continuous, values, random_choices(mask, rng)) if group.choices else values


def random_team_actions(team: Team, obs_batch: ObsBatch, rng: np.random.Generator) -> np.ndarray:
    """Random actions `[E, N, K]` for every agent."""
    actions = np.zeros((*obs_batch.present.shape, team.everyone.action_width))
    for group in team.groups:
        mask = obs_batch.of(group)["action_mask"]
        actions[:, group.index, : group.action_width] = random_actions(group, mask, rng)
    return actions


class Slots(dict[Hashable, int]):
    """Maps agent ids to slots on the agent axis, by name: a team from a checkpoint has only names."""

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
    """Writes an env's observations into an ObsBatch, and decodes action rows into the env's actions."""

    def __init__(self, team: Team, mask_keys: Sequence[str] = MASK_KEYS) -> None:
        self._writers = [writer_of(agent.observation) for agent in team.agents]
        kinds: dict[str, list[int]] = {}
        for slot, agent in enumerate(team.agents):
            kinds.setdefault(repr(agent.actions), []).append(slot)
        self._decoders = [(slots, team.agents[slots[0]].actions.decoder()) for slots in kinds.values()]
        first = team.agents[0].observation
        alike = first.keys() == {"shape"} and all(agent.observation == first for agent in team.agents)
        self._stacked = (len(team.agents), *first["shape"]) if alike else None
        self._actions = [agent.actions for agent in team.agents]
        # Envs made for SMAC's trainers give `avail_actions` for continuous actions too.
        self._mask_keys = [mask_keys if each.choices else (MASK_KEY,) for each in self._actions]

    def write(
        self,
        obs_batch: ObsBatch,
        env: int,
        slots: Slots,
        observations: Mapping[Hashable, object],
        infos: Mapping[Hashable, object],
        over: bool = False,
    ) -> None:
        """Writes one env's observations and masks. If the episode is `over`, an empty mask is allowed."""
        if self._stacked and list(observations) == slots.ids and self._stack(obs_batch, env, observations):
            for agent, info in infos.items():
                if info and agent in slots:
                    slot = slots[agent]
                    self._write_mask(agent, slot, None, info, obs_batch.action_mask[env, slot], over)
            return
        obs, pixels, present = obs_batch.obs[env], obs_batch.pixels[env], obs_batch.present[env]
        for agent, observation in observations.items():
            slot = slots[agent]
            try:
                self._writers[slot](observation, obs[slot], pixels[slot])
            except TooManyRows:
                raise
            except (ValueError, KeyError, IndexError, TypeError) as error:
                problem = f"it lacks the key {error}" if isinstance(error, KeyError) else error
                message = f"The observation of {agent!r} does not fit its space: {problem}."
                raise BadSample(message, sample_of(observation, "observation")) from error
            present[slot] = True
            if (info := infos.get(agent)) or type(observation) is not np.ndarray:
                self._write_mask(agent, slot, observation, info, obs_batch.action_mask[env, slot], over)

    def decode(self, actions: np.ndarray) -> Sequence[Sequence[EnvValue]]:
        """Decodes action rows `[E, N, width]` into the envs' own actions, indexed by env and then slot."""
        columns: list[Sequence[object]] = [()] * actions.shape[1]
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

    def _write_mask(
        self, agent: Hashable, slot: int, observation: object, info: object, rows: np.ndarray, over: bool
    ) -> None:
        if (mask := find_mask(observation, info, self._mask_keys[slot])) is None:
            return
        flat = flat_mask(mask, self._actions[slot])
        if flat.dtype.kind in "iuf" and not ((flat == 0) | (flat == 1)).all():
            # It could be logits, or a list of the legal actions. Only `action_mask` may hold counts.
            holds_counts = (flat >= 0).all() and find_mask(observation, info, (MASK_KEY,)) is not None
            if not holds_counts:
                message = f"The action mask of {agent!r} must hold 1 for a legal action and 0 for any other."
                raise BadSample(message, sample_of(flat, "mask"))
        _write_choices(agent, flat, self._actions[slot].choices, rows, over)

    def _stack(self, obs_batch: ObsBatch, env: int, observations: Mapping[Hashable, object]) -> bool:
        """The fast path for equal-shaped arrays: writes all agents' in one copy. Returns whether it could."""
        values = list(observations.values())
        try:
            if type(values[0]) is not np.ndarray or (rows := np.array(values)).shape != self._stacked:
                return False
            obs_batch.obs[env] = rows if rows.ndim == 2 else rows.reshape(len(rows), -1)
        except (ValueError, TypeError, RuntimeError):
            return False
        obs_batch.present[env] = True
        return True


def flat_mask(mask: EnvValue, actions: Actions) -> np.ndarray:
    """Flattens a mask, given either as one array per choice (Gymnasium) or concatenated (RLlib)."""
    if mask is None:  # Gymnasium's way to say that a part has no mask
        return np.ones(sum(actions.choices))
    nested = isinstance(mask, tuple | list) and any(each is None or np.iterable(each) for each in mask[:1])
    if actions.parts and isinstance(mask, Mapping):
        return np.concatenate([flat_mask(mask.get(key), part) for key, part in actions.parts])
    if actions.parts and nested and len(mask) == len(actions.parts):
        pairs = zip(mask, actions.parts, strict=True)
        return np.concatenate([flat_mask(own, part) for own, (_, part) in pairs])
    return np.concatenate(list(map(plain_array, mask))) if nested else plain_array(mask).reshape(-1)


def _write_choices(
    agent: Hashable, flat: np.ndarray, choices: list[int], rows: np.ndarray, over: bool
) -> None:
    if len(flat) != sum(choices):
        wanted = f"{sum(choices)}, one for each action" if choices else "a discrete action space"
        message = f"The action mask of {agent!r} has {len(flat)} values; it needs {wanted}."
        raise BadSample(message, sample_of(flat, "mask"))
    start = 0
    for row, count in zip(rows, choices, strict=False):
        allowed = flat[start : start + count]
        start += count
        if allowed.any():
            row[:count] = allowed
        elif not over:
            message = f"The action mask of {agent!r} allows no action, yet that agent must act."
            raise BadSample(message, sample_of(flat, "mask"))


def writer_of(layout: Layout, offset: int = 0, byte_offset: int = 0) -> Writer:
    """Builds a function that flattens a value into zeroed float and byte rows, one-hot if it is discrete."""
    size = size_of(layout)
    if "image" in layout:
        place, wanted = slice(byte_offset, byte_offset + bytes_of(layout)), tuple(layout["image"])

        def write_image(value: object, row: np.ndarray, pixels: np.ndarray) -> None:
            value = plain_array(value)
            if value.shape != wanted or value.dtype.kind == "f":  # a cast would turn 0.9 into 0
                raise ValueError(f"it is {value.dtype} {value.shape}, but its space is uint8 {wanted}")
            pixels[place].reshape(wanted)[...] = value

        return write_image

    if "row" in layout:
        return _sequence_writer(layout, offset)

    if "shape" in layout:
        span, shape = slice(offset, offset + size), (size,)

        def write_box(value: object, row: np.ndarray, pixels: np.ndarray) -> None:
            if type(value) is not np.ndarray or value.shape != shape:
                value = plain_array(value).reshape(-1)
                if value.size != size:
                    raise ValueError(f"it has {value.size} values, but its space has shape {layout['shape']}")
            row[span] = value

        return write_box

    if "sizes" in layout:
        ranges = list(zip(layout["starts"], layout["sizes"], strict=True))

        def write_one_hot(value: object, row: np.ndarray, pixels: np.ndarray) -> None:
            position = offset
            for choice, (start, count) in zip(plain_array(value).reshape(-1).tolist(), ranges, strict=True):
                if not start <= choice < start + count:
                    raise ValueError(f"{choice} is outside its space, {start} to {start + count - 1}")
                row[position + int(choice) - start] = 1
                position += count

        return write_one_hot

    writers = []
    for key, inner in layout["entries"]:
        writers.append((key, writer_of(inner, offset, byte_offset)))
        offset, byte_offset = offset + size_of(inner), byte_offset + bytes_of(inner)

    def write_entries(value: EnvValue, row: np.ndarray, pixels: np.ndarray) -> None:
        for key, write in writers:
            write(value[key], row, pixels)

    return write_entries


def _sequence_writer(layout: Layout, offset: int) -> Writer:
    (most, width), write_item = layout["shape"], writer_of(layout["row"])

    def write_sequence(value: EnvValue, row: np.ndarray, pixels: np.ndarray) -> None:
        items = _unstacked(layout["row"], value) if layout["stacked"] else value
        if len(items) > most:
            raise TooManyRows(
                f"An observed Sequence has {len(items)} rows, but max_observed_rows is {most}. Raise it; "
                "resuming and `start_from` both keep the trained weights."
            )
        for item, own in zip(items, row[offset : offset + most * width].reshape(most, width), strict=False):
            write_item(item, own, pixels)
            own[-1] = 1

    return write_sequence


def _unstacked(layout: Layout, value: EnvValue) -> list[object]:
    """Splits a Sequence that stores each field as one stacked array into a list of items."""
    if "entries" not in layout:
        return list(value)
    parts = {key: _unstacked(inner, value[key]) for key, inner in layout["entries"]}
    return [dict(zip(parts, item, strict=True)) for item in zip(*parts.values(), strict=True)]

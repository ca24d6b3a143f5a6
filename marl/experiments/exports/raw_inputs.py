"""An exported team that takes observations as the env gives them: the Preprocessor's work, in torch."""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import make_fx

from marl.algorithms.nn.exported import ExportedTeam, example_inputs
from marl.envs.specs.frames import channels_last, frame_shape
from marl.envs.specs.groups import Team
from marl.envs.specs.preprocessing import MOST_CHANNELS, parts_of, raw_team, resizing
from marl.envs.specs.spaces import Layout
from marl.perception.backbone.extractor import FeatureExtractor
from marl.perception.backbone.inputs import resampled

Rows = dict[str, Tensor]  # one agent's `obs` and `pixels`, each [B, size]


def differs_from_raw(team: Team) -> bool:
    """Whether the policy's inputs are resized, perceived or stacked forms of the env's observations."""
    leaves = [part.leaf for agent in team.agents for part in parts_of(agent)]
    return any(resizing(leaf) or "frame" in leaf or leaf.get("frames", 1) > 1 for leaf in leaves)


class WithRawInputs(nn.Module):
    """Resizes raw observations, puts them through the `extractor` of `perception`, and stacks them.

    Each agent's stack is in its `memory`, after any GRU's state and a flag that says whether it has one yet.
    """

    def __init__(self, team: Team, actors: ExportedTeam, extractor: nn.Module | None) -> None:
        super().__init__()
        self._raw, self._parts = raw_team(team), list(map(parts_of, team.agents))
        self._alike: dict[str, list[tuple[int, int]]] = {}  # the slots and places of each kind of frame
        for slot, parts in enumerate(self._parts):
            for place, part in enumerate(parts):
                if "frame" in part.leaf:
                    self._alike.setdefault(repr(part.leaf["frame"]), []).append((slot, place))
        self.actors, self.readers = actors, nn.ModuleList()
        for keys in self._alike.values():
            assert isinstance(extractor, FeatureExtractor)
            self.readers.append(
                _reader(extractor, self._parts[keys[0][0]][keys[0][1]].leaf["frame"], len(keys))
            )
        self._sizes = {"obs": team.everyone.obs_size, "pixels": team.everyone.image_bytes}
        self._own_memory = actors.memory_size
        self._stacks = any(leaf.get("frames", 1) > 1 for leaf in team.leaves)
        self._weights = {repr(leaf): _area_weights(leaf) for leaf in team.leaves if resizing(leaf)}
        self.eval().requires_grad_(False)

    def example(self, rows: int) -> dict[str, Tensor]:
        """The inputs that it takes, in order: those that are not empty for this team."""
        memory_size = self._own_memory + self._stacks * (1 + sum(self._sizes.values()))
        return example_inputs(self._raw, rows, memory_size)

    def forward(
        self,
        *,  # torch.export needs each input by name
        present: Tensor,
        obs: Tensor | None = None,
        pixels: Tensor | None = None,
        action_mask: Tensor | None = None,
        memory: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """What `ExportedTeam` gives, for inputs like those of `example`."""
        empty = torch.zeros_like(present, dtype=torch.float32).unsqueeze(-1)[..., :0]
        raw = {"obs": empty if obs is None else obs, "pixels": empty if pixels is None else pixels}
        memory = empty if memory is None else memory
        own, held = memory[..., : self._own_memory], memory[..., self._own_memory :]
        newest = self._newest(raw)
        stacks = [
            self._stacked(slot, frames, held[:, slot], empty[:, slot]) for slot, frames in enumerate(newest)
        ]
        seen = {name: torch.stack([each[name] for each in stacks], 1) for name in self._sizes}
        outputs = self.actors(
            present=present,
            obs=seen["obs"] if self._sizes["obs"] else None,
            pixels=seen["pixels"].to(torch.uint8) if self._sizes["pixels"] else None,
            action_mask=action_mask,
            memory=own if self._own_memory else None,
        )
        if not self._stacks:
            return outputs
        latest = torch.cat(
            [torch.ones_like(held[..., :1]), *(each for each in seen.values() if each.shape[-1])], -1
        )
        latest = latest.where(present.unsqueeze(-1), held)  # an absent agent's stack stays as it is
        return outputs | {
            "next_memory": torch.cat([outputs["next_memory"], latest], -1) if self._own_memory else latest
        }

    def _newest(self, raw: dict[str, Tensor]) -> list[list[Tensor]]:
        """By agent and part: this step's values as floats `[B, size]`. Alike frames share one model pass."""
        newest = [
            [self._resized(raw[part.raw_column][:, slot, part.raw_span].float(), part.leaf) for part in parts]
            for slot, parts in enumerate(self._parts)
        ]
        for keys, reader in zip(self._alike.values(), self.readers, strict=True):
            features = reader(torch.stack([newest[slot][place] for slot, place in keys], 1).flatten(0, 1))
            features = features.reshape(-1, len(keys), features.shape[1])
            for (slot, place), own in zip(keys, features.unbind(1), strict=True):
                newest[slot][place] = own
        return newest

    def _stacked(self, slot: int, newest: list[Tensor], held: Tensor, empty: Tensor) -> Rows:
        """An agent's padded rows, from its newest values and what it `held` in its memory."""
        found: dict[str, list[Tensor]] = {name: [] for name in self._sizes}
        for part, frame in zip(self._parts[slot], newest, strict=True):
            if (count := part.leaf.get("frames", 1)) > 1:
                start = 1 + (self._sizes["obs"] if part.column == "pixels" else 0)
                older = held[:, start + part.span.start + frame.shape[1] : start + part.span.stop]
                found[part.column].append(older.where(held[:, :1] > 0, frame.repeat(1, count - 1)))
            found[part.column].append(frame)
        rows = {name: torch.cat(parts, 1) if parts else empty for name, parts in found.items()}
        return {
            name: nn.functional.pad(row, (0, self._sizes[name] - row.shape[1])) for name, row in rows.items()
        }

    def _resized(self, rows: Tensor, leaf: Layout) -> Tensor:
        """As training resizes, with OpenCV. A uint8 pixel may differ by 1, from rounding."""
        if not (change := resizing(leaf)):
            return rows
        (shape, axes, size), weights = change, self._weights[repr(leaf)]
        images = rows.unflatten(1, shape).movedim(axes, [-2, -1])
        if "image" in leaf["source"]:
            small = resampled(images, *weights)
            halves = [shape[axis] for axis in axes] == [
                2 * side for side in size
            ]  # only then does .5 round up
            small = (small + 0.5).floor() if halves else small.round()
        else:
            planes = images.reshape(-1, math.prod(images.shape[1:-2]), *images.shape[-2:])
            small = torch.cat([_resized_floats(each, weights) for each in planes.split(MOST_CHANNELS, 1)], 1)
            small = small.reshape(-1, *images.shape[1:-2], *size)
        return small.movedim([-2, -1], axes).flatten(1)


class _Reader(nn.Module):
    """From flat frames of one kind `[B, size]` to their flat features."""

    def __init__(self, extractor: FeatureExtractor, frame: Layout) -> None:
        super().__init__()
        self.extractor, self._frame = extractor, frame

    def forward(self, rows: Tensor) -> Tensor:
        return self.extractor(channels_last(rows, self._frame), *self._frame["range"]).flatten(1)


def _reader(extractor: FeatureExtractor, frame: Layout, count: int) -> nn.Module:
    """A _Reader of `count` frames a step, in a form that torch.export takes."""
    reader, is_script = _Reader(extractor, frame), isinstance(extractor.core, torch.jit.ScriptModule)
    if not (is_script or extractor.stops_early):
        return reader
    # It can follow neither TorchScript nor a forward pass that is left halfway, so those are traced first.
    rows = torch.zeros(count if is_script else 3 * count, math.prod(frame_shape(frame)))
    trace = make_fx(reader, tracing_mode="real" if is_script else "symbolic", _allow_non_fake_inputs=True)
    with torch.jit.optimized_execution(False):
        return trace(rows)


def _resized_floats(planes: Tensor, weights: list[np.ndarray]) -> Tensor:
    """Planes `[B, C, H, W]` averaged, or where one has an infinity, taken from the nearest pixels."""
    nearest, is_finite = planes, planes.abs() < math.inf
    for axis, (after, before) in enumerate((each.shape for each in weights), 2):
        places = np.minimum(np.floor(np.arange(after) * (1 / (after / before))), before - 1).astype(np.int64)
        nearest = nearest.index_select(axis, torch.from_numpy(places))
    return resampled(planes.where(is_finite, 0), *weights).where(
        is_finite.flatten(1).all(1)[:, None, None, None], nearest
    )


def _area_weights(leaf: Layout) -> list[np.ndarray]:
    """The weights `[after, before]` by which OpenCV resizes the leaf's rows, and its columns."""
    import cv2  # slow to load

    change = resizing(leaf)
    assert change
    (shape, axes, size), found = change, []
    before = [shape[axis] for axis in axes]
    for axis in (0, 1):  # each with the other axis resized too, on which OpenCV's choice of method depends
        lines = np.eye(before[axis], dtype=np.float32)
        pictures = (
            np.ascontiguousarray(np.broadcast_to(np.expand_dims(each, 1 - axis), before)) for each in lines
        )
        resized = [cv2.resize(each, size[::-1], interpolation=cv2.INTER_AREA) for each in pictures]
        found.append(np.stack([each.take(0, 1 - axis) for each in resized], 1))
    return found

"""Fine-tuning `perception`: the learner computes a batch's features anew, from the frames in its rows."""

import math
from collections.abc import Callable, Mapping
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from marl.config.settings import Settings
from marl.devices.transfer import all_to_host, to_device
from marl.envs.specs.frames import channels_last, frame_shape
from marl.envs.specs.groups import Group
from marl.envs.specs.preprocessing import Part, parts_of
from marl.envs.specs.spaces import Layout
from marl.errors import ConfigError
from marl.learning.optimizer import ParameterGroup
from marl.perception.backbone.extractor import SEALED, FeatureExtractor, find_submodule, no_such_part
from marl.perception.backbone.settings import FINE_TUNING_LR
from marl.runs.perception import TUNED, own_copy
from marl.sampling.batch import Batch

MOST_PIXELS = 2**21  # of the model's inputs whose activations are held at once: 41 frames of 224 x 224


class TunedPerception(nn.Module):
    """The one copy of the model that all of a group's networks read. Its state is the `tuned` parameters.

    The model stays in inference mode, so that its features are those that the runners computed.
    """

    def __init__(self, group: Group, settings: Settings) -> None:
        super().__init__()
        assert settings.perception
        self._lr = FINE_TUNING_LR if settings.perception.lr is None else settings.perception.lr
        self._parts: dict[str, list[tuple[int, Part]]] = {}  # by kind of frame, with each one's agent
        for member, agent in enumerate(group.agents):
            for part in parts_of(agent):
                if part.kept:
                    self._parts.setdefault(repr(part.leaf["frame"]), []).append((member, part))
        if not self._parts:
            raise ConfigError(f"perception.fine_tune: the group {group.name!r} learns, but sees no image.")
        extractor = own_copy(settings.perception, settings.resize_images).module.float()
        assert isinstance(extractor, FeatureExtractor)
        self._extractors = [extractor]  # in a list, so that its frozen weights are neither saved nor sent
        chosen = self._reaching_features(settings.perception.fine_tune)
        self.tuned = nn.ParameterDict([(name.replace(".", "/"), each) for name, each in chosen.items()])

    def parameter_group(self) -> ParameterGroup:
        """Its parameters, with their own learning rate and gradient clip."""
        return ParameterGroup(self.parameters(), self._lr)

    def forward(self, rows: Batch[Tensor]) -> Batch[Tensor]:
        """The rows `[..., N, ...]`, with features that have a gradient. Each distinct frame is seen once."""
        obs, pixels = rows["obs"].clone(), all_to_host([rows["pixels"]])[0].numpy()
        is_seen = rows["present"] | (rows["waited"] > 0) if "waited" in rows else rows["present"]
        for parts in self._parts.values():
            leaf = parts[0][1].leaf
            stacks = np.stack([pixels[..., member, part.kept] for member, part in parts])
            frames, places = _distinct(stacks.reshape(-1, stacks.shape[-1] // leaf["frames"]))
            features = self._features(frames, leaf["frame"], obs.device)
            features = features.index_select(0, to_device(places, obs.device)).view(*stacks.shape[:-1], -1)
            for (member, part), own in zip(parts, features, strict=True):
                obs[..., member, part.span] = own.where(is_seen[..., member, None], 0)
        return rows | {"obs": obs}

    def load(self, weights: Mapping[str, np.ndarray]) -> None:
        """Loads its parameters from a group's weights. Those of a frozen model's policy have none."""
        with torch.no_grad():
            for name, parameter in self.tuned.items():
                if (saved := weights.get(TUNED + name)) is not None:
                    parameter.copy_(torch.tensor(saved))

    def _apply(self, function: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Moves the whole model with the parameters that are its own."""
        extractor = self._extractors[0]._apply(function)
        for name in self.tuned:  # moving may have replaced them
            self.tuned[name] = extractor.core.get_parameter(name.replace("/", "."))
        return self

    def _features(self, rows: np.ndarray, frame: Layout, device: torch.device) -> Tensor:
        """The features `[R, ...]` of frames that are given as rows of bytes."""
        values = rows if "image" in frame else np.nan_to_num(rows.view(np.float32))
        frames, (extractor,) = (
            to_device(torch.from_numpy(channels_last(values, frame)), device),
            self._extractors,
        )
        most = max(MOST_PIXELS // math.prod(extractor.form.size or frames.shape[1:3]), 1)
        if len(frames) <= most:
            return extractor(frames, *frame["range"])
        # The backward pass runs each piece again, in place of holding all their activations.
        pieces = frames.split(most)
        return torch.cat(
            [checkpoint(extractor, each, *frame["range"], use_reentrant=False) for each in pieces]
        )

    def _reaching_features(self, wanted: bool | list[str]) -> dict[str, Tensor]:
        """The parameters of the `wanted` submodules that the features depend on. Only they take gradients."""
        core, frame = self._extractors[0].core, next(iter(self._parts.values()))[0][1].leaf["frame"]
        if isinstance(core, SEALED):
            raise ConfigError(
                "perception.fine_tune cannot train a TorchScript, torch.export or ONNX file. Name the model "
                "as module:callable, with its perception.weights."
            )
        prefixes = {"the model": ""} if isinstance(wanted, bool) else {}
        for name in wanted if isinstance(wanted, list) else ():
            if (found := find_submodule(core, name)) is None:
                raise ConfigError(f"perception.fine_tune: {no_such_part(core, name, [])}")
            prefixes[repr(name)] = f"{found}."
        chosen = {
            name: each.requires_grad_()
            for name, each in core.named_parameters()
            if name.startswith(tuple(prefixes.values())) and each.is_floating_point()
        }
        blank = np.zeros((2, math.prod(frame_shape(frame))), np.uint8 if "image" in frame else np.float32)
        with torch.enable_grad():
            if (
                total := self._features(blank.view(np.uint8), frame, torch.device("cpu")).sum()
            ).requires_grad:
                total.backward()
        reached = {name: each for name, each in chosen.items() if each.grad is not None}
        for name, each in chosen.items():
            each.requires_grad_(name in reached).grad = None
        for label, prefix in prefixes.items():
            if not any(name.startswith(prefix) for name in reached):
                raise ConfigError(
                    f"perception.fine_tune: {label} has no parameter that the features depend on. Name a "
                    "part at or before perception.layer."
                )
        return reached


def _distinct(rows: np.ndarray) -> tuple[np.ndarray, Tensor]:
    """The distinct rows, and each row's place among them."""
    known: dict[bytes, int] = {}
    places = np.array([known.setdefault(row.tobytes(), len(known)) for row in rows])
    return rows[np.unique(places, return_index=True)[1]], torch.from_numpy(places)

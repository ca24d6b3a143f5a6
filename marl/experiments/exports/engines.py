"""One agent's policy as the ONNX file that Godot RL Agents or Unity's ML-Agents loads."""

import importlib.util
import io
import math
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, pad
from torch.overrides import TorchFunctionMode

from marl.algorithms.nn.exported import ExportedTeam
from marl.algorithms.restoring import restore_actor
from marl.envs.specs.actions import Actions
from marl.envs.specs.groups import Group, Team
from marl.envs.specs.spaces import MASK_KEY, NOTHING, Layout, image_axes
from marl.errors import ConfigError, MarlError, nearest
from marl.files import local_path, replacing
from marl.processes.events import cause_of
from marl.runs.checkpoint import Checkpoint
from marl.runs.results import unquoted
from marl.sampling.acting import Policy

OPSET = 13  # the engines' runtimes lag behind ONNX
CERTAIN = 100.0  # the logit of the chosen option, so that the plugin takes it whether or not it samples
UNITY_VERSION = 3  # of ML-Agents' model format


def export_for_engine(
    run: Path, out: Path, engine: str, agent: str | None, encoder: str | None = None, actor: str | None = None
) -> tuple[str, list[str], list[str]]:
    """Writes an agent's policy to `out`. Returns the agent's name, and those of the inputs and outputs."""
    if (kind := LAYOUTS.get(engine.lower())) is None:
        raise ConfigError(f"--engine must be {' or '.join(LAYOUTS)}, not {engine!r}.")
    out = local_path(out)
    if out.suffix.lower() != ".onnx":
        raise ConfigError(f"--out {out.name} must end in .onnx, which is what the engines load.")
    if not importlib.util.find_spec("onnx"):
        raise ConfigError("ONNX needs onnx. Run: pip install 'marl-sim[export]'")
    saved = Checkpoint(run)
    actors = saved.actors()
    name, group, member = _chosen([saved.team.group(each) for each in actors], agent)
    if actors[group.name].network.get("communication"):
        raise ConfigError("With `communication`, no agent can act alone. Export the team, without --engine.")
    if encoder or actor:
        sys.path.append(os.getcwd())
    module = kind(group, member, restore_actor(actors[group.name], encoder, actor))
    inputs, file = module.example(), io.BytesIO()
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            outputs = module.outputs(inputs)
            batched = {key: {0: "batch"} for key in [*inputs, *outputs] if module.has_batch(key)}
            # The newer exporter writes no opset below 18.
            torch.onnx.export(
                module,
                tuple(inputs.values()),
                file,  # type: ignore[arg-type]
                input_names=list(inputs),
                output_names=list(outputs),
                dynamic_axes=batched,
                opset_version=OPSET,
                dynamo=False,
            )
    except Exception as error:
        raise MarlError(f"torch cannot export this policy. {cause_of(error)}") from error
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with replacing(out) as partial:
            partial.write_bytes(file.getvalue())
    except OSError as error:
        raise ConfigError(f"Cannot write {out}: {error.strerror}.") from None
    return name, list(inputs), list(outputs)


def _chosen(groups: list[Group], wanted: str | None) -> tuple[str, Group, int]:
    """The named agent's plain name, its group, and its place in that group."""
    found = {unquoted(each.name): (group, n) for group in groups for n, each in enumerate(group.agents)}
    if wanted is None and len(found) == 1:
        (wanted,) = found
    if wanted is None or wanted not in found:
        raise ConfigError(
            f"An engine loads one agent's policy. Set --agent to one of: {', '.join(found)}."
            + nearest(wanted or "", found)
        )
    return wanted, *found[wanted]


def _layer_norm(
    values: Tensor, shape: Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    axes = list(range(-len(shape), 0))
    centred = values - values.mean(axes, keepdim=True)
    result = centred / (centred.square().mean(axes, keepdim=True) + eps).sqrt()
    return result * (1 if weight is None else weight) + (0 if bias is None else bias)


def _unflatten(values: Tensor, axis: int, sizes: Sequence[int]) -> Tensor:
    axis %= values.dim()
    return values.reshape(*values.shape[:axis], *sizes, *values.shape[axis + 1 :])


class _AnyBatchSize(TorchFunctionMode):
    """Spells out the two functions that the exporter handles only at a fixed batch size."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        plain: dict[Any, Any] = {layer_norm: _layer_norm, Tensor.unflatten: _unflatten}
        return plain.get(function, function)(*args, **(kwargs or {}))


class _OneAgent(nn.Module):
    """One agent of a group, with a tensor for each entry of its observation."""

    def __init__(self, group: Group, member: int, actor: Policy) -> None:
        super().__init__()
        self._group, self._member, self._agent = group, member, group.agents[member]
        layout = self._agent.observation
        self._entries: list[Any] = layout.get("entries") or [["obs", layout]]
        for key, leaf in self._entries:
            _check_leaf(key, leaf)
        alone = Team(group.agents, {group.name: list(range(len(group.agents)))}, NOTHING)
        self.team = ExportedTeam(alone, {group.name: actor})
        self._memory_size, self._samples = actor.memory_size, actor.samples
        self.eval()

    def example(self) -> dict[str, Tensor]:
        """The inputs, in order."""
        raise NotImplementedError

    def outputs(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """The outputs, in order."""
        raise NotImplementedError

    def has_batch(self, name: str) -> bool:
        """Whether the first axis of this input or output may have any size."""
        return False

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        """`outputs`, by position."""
        with _AnyBatchSize():
            return tuple(self.outputs(dict(zip(self.example(), inputs, strict=True))).values())

    def _act(
        self, seen: list[Tensor], mask: Tensor | None, memory: Tensor | None, samples: bool
    ) -> dict[str, Tensor]:
        """The agent's row of actions `[B, K]`, and any next memory. Pixels run from 0 to 255."""
        group, rows = self._group, dict[str, Tensor]()
        for name, kind, size in (("obs", "shape", group.obs_size), ("pixels", "image", group.image_bytes)):
            parts = [
                each.flatten(1) for each, (_, leaf) in zip(seen, self._entries, strict=True) if kind in leaf
            ]
            used = sum(math.prod(leaf[kind]) for _, leaf in self._entries if kind in leaf)
            if size > used:
                parts.append(seen[0].flatten(1)[:, :1].repeat(1, size - used) * 0)
            if parts:
                rows[name] = torch.cat(parts, 1)
        if mask is not None and (choices := self._agent.actions.choices):
            padded = [
                pad(each, (0, group.choices - n))
                for each, n in zip(mask.split(choices, 1), choices, strict=True)
            ]
            rows["action_mask"] = pad(
                torch.stack(padded, 1), (0, 0, 0, group.action_width - len(choices)), value=1
            )
        if memory is not None:
            rows["memory"] = memory
        rows["present"] = torch.ones_like(seen[0].flatten(1)[:, 0])
        # The group's network tells its agents apart by their rows, so every row gets this agent's inputs.
        rows = {name: torch.stack([each] * len(group.agents), 1) for name, each in rows.items()}
        rows |= {name: rows[name] > 0.5 for name in ("present", "action_mask") if name in rows}
        self.team.actors[0].samples = samples
        return {name: each[:, self._member] for name, each in self.team(**rows).items()}


class _ForGodot(_OneAgent):
    """The plugin's layout: a float `[1, n]` for each key, and all logits or means in the game's order."""

    def __init__(self, group: Group, member: int, actor: Policy) -> None:
        super().__init__(group, member, actor)
        if actor.memory_size:
            raise ConfigError("Godot RL Agents carries no memory between steps. Train with recurrent=false.")
        self._takes_mask = self._agent.masks == "observation"
        if not self._takes_mask and (self._agent.masks or actor.met_masks > 0):
            raise ConfigError(
                "This policy needs action masks, and Godot RL Agents feeds it only observations. Give the "
                f"masks as the observation's key {MASK_KEY!r}, and train again."
            )

    def example(self) -> dict[str, Tensor]:
        sizes = {str(key): math.prod(leaf.get("image") or leaf["shape"]) for key, leaf in self._entries}
        sizes |= {MASK_KEY: sum(self._agent.actions.choices)} if self._takes_mask else {}
        return {key: torch.ones(1, size) for key, size in sizes.items()} | {"state_ins": torch.ones(1)}

    def outputs(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        seen, actions = [inputs[str(key)] for key, _ in self._entries], self._agent.actions
        row = self._act(seen, inputs.get(MASK_KEY), None, self._samples)["actions"].float()
        parts, choice, value = [], 0, len(actions.choices)  # a row has its choices first
        for leaf in _leaves(actions):
            for count, low in zip(leaf.choices, leaf.low, strict=False):
                options = torch.from_numpy(np.arange(count, dtype=np.float32) + (low or 0))
                parts.append((row[:, choice : choice + 1] == options).float() * CERTAIN)
                choice += 1
            if not leaf.choices:
                # Beside discrete actions, the plugin skips a log standard deviation after each mean.
                parts.append(pad(row[:, value : value + leaf.width], (0, leaf.width * bool(actions.choices))))
                value += leaf.width
        width = sum(actions.choices) + (actions.width - len(actions.choices)) * (1 + bool(actions.choices))
        return {"output": torch.cat(parts, 1).reshape(1, width), "state_outs": inputs["state_ins"] + 0}


class _ForUnity(_OneAgent):
    """ML-Agents' layout: `obs_0` and so on, with images as `[B, C, H, W]` from 0 to 1."""

    def has_batch(self, name: str) -> bool:
        return not (name in ("version_number", "memory_size") or name.endswith("_output_shape"))

    def example(self) -> dict[str, Tensor]:
        shapes = {}
        for index, (_, leaf) in enumerate(self._entries):
            shape = leaf.get("image") or leaf["shape"]
            shapes[f"obs_{index}"] = [shape[2], *shape[:2]] if _is_channels_last(leaf) else shape
        if choices := self._agent.actions.choices:
            shapes["action_masks"] = [sum(choices)]
        if self._memory_size:
            shapes["recurrent_in"] = [1, self._memory_size]
        return {name: torch.ones(2, *shape) for name, shape in shapes.items()}

    def outputs(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        seen, actions = [], self._agent.actions
        for index, (_, leaf) in enumerate(self._entries):
            given = inputs[f"obs_{index}"] * 255 if "image" in leaf else inputs[f"obs_{index}"]
            seen.append(given.permute(0, 2, 3, 1) if _is_channels_last(leaf) else given)
        memory = inputs["recurrent_in"][:, 0] if self._memory_size else None
        greedy = self._act(seen, inputs.get("action_masks"), memory, samples=False)
        usual = self._act(seen, inputs.get("action_masks"), memory, samples=True) if self._samples else greedy
        results = {
            "version_number": _constant([UNITY_VERSION]),
            "memory_size": _constant([self._memory_size]),
        }
        count = len(actions.choices)
        for kind, span, shape, dtype in (
            ("continuous", slice(count, actions.width), [actions.width - count], torch.float32),
            ("discrete", slice(count), [actions.choices], torch.int64),
        ):
            if np.any(shape):
                results[f"{kind}_actions"] = usual["actions"][:, span].to(dtype)
                results[f"{kind}_action_output_shape"] = _constant(shape)
                results[f"deterministic_{kind}_actions"] = greedy["actions"][:, span].to(dtype)
        return results | ({"recurrent_out": greedy["next_memory"][:, None]} if self._memory_size else {})


LAYOUTS: dict[str, type[_OneAgent]] = {"godot": _ForGodot, "unity": _ForUnity}


def _check_leaf(key: object, leaf: Layout) -> None:
    """Raises ConfigError unless an engine can feed this entry of an observation to the policy as it is."""
    source = leaf.get("source", leaf)
    if leaf.get("frames", 1) > 1 or any(leaf.get(kind) != source.get(kind) for kind in ("shape", "image")):
        raise ConfigError(
            f"The observation {key!r} goes through frame_stack, resize_images or perception, which an "
            "engine's file does not hold. Stack or resize in the game, or export without --engine."
        )
    if "row" in leaf or not ("shape" in leaf or "image" in leaf):
        raise ConfigError(f"An engine feeds a policy only arrays, and the observation {key!r} is not a Box.")


def _is_channels_last(leaf: Layout) -> bool:
    return len(shape := leaf.get("image", ())) == 3 and image_axes(shape) == (0, 1)


def _leaves(actions: Actions) -> Iterator[Actions]:
    if not actions.parts:
        yield actions
    for _, part in actions.parts or ():
        yield from _leaves(part)


def _constant(values: list) -> Tensor:
    return torch.tensor(values, dtype=torch.float32)

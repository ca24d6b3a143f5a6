"""A policy as an ONNX or a `torch.export` file. docs/formats.md describes them."""

import importlib.util
import json
import logging
import os
import sys
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from marl import activity
from marl.algorithms.nn.exported import ExportedTeam
from marl.algorithms.restoring import restore_actor
from marl.envs.specs.preprocessing import raw_team
from marl.errors import ConfigError, MarlError
from marl.experiments.exports.onnx_splicing import opset_for, spliced
from marl.experiments.exports.raw_inputs import WithRawInputs, differs_from_raw
from marl.files import Json, local_path, replacing
from marl.perception.formats import Onnx
from marl.perception.model import core_of
from marl.processes.events import cause_of
from marl.runs.checkpoint import Checkpoint
from marl.runs.perception import saved_model
from marl.runs.results import unquoted
from marl.version import __version__

FORMAT, RAW_INPUTS_FORMAT = 1, 2  # the second only where observations are resized, perceived or stacked


def export_policy(
    run: Path, out: Path, encoder: str | None = None, actor: str | None = None, perception: str | None = None
) -> Json:
    """Writes a run's policy to `out`, and returns the description that is stored in it."""
    out = local_path(out)
    if (kind := out.suffix.lower()) not in (".onnx", ".pt2"):
        raise ConfigError(f"--out {out.name} must end in .onnx, or in .pt2 for torch.export.")
    if kind == ".onnx" and not importlib.util.find_spec("onnxscript"):
        raise ConfigError("ONNX needs onnxscript. Run: pip install 'marl-sim[export]'")
    activity.begin("Exporting the policy")
    saved = Checkpoint(run)
    if encoder or actor or perception:
        sys.path.append(os.getcwd())
    actors = {name: restore_actor(each, encoder, actor) for name, each in saved.actors().items()}
    model, raw = saved_model(saved, perception), raw_team(saved.team)
    vision = core_of(model.module) if model else None
    if isinstance(vision, Onnx) and kind == ".pt2":
        raise ConfigError(
            "This policy's `perception` is an ONNX file, which a .pt2 cannot hold. Export to .onnx."
        )
    module: ExportedTeam | WithRawInputs = ExportedTeam(saved.team, actors)
    if isinstance(module, ExportedTeam) and differs_from_raw(saved.team):
        module = WithRawInputs(saved.team, module, model.module if model else None)
    # Tracing fixes the batch size of TorchScript, and of a model that was saved with one.
    is_fixed = (
        isinstance(vision, torch.jit.ScriptModule) or type(getattr(vision, "input_shape", [0.0])[0]) is int
    )
    inputs = module.example(rows=1 if is_fixed else 3)
    outputs = module(**inputs)
    about: Json = {
        "format": FORMAT if isinstance(module, ExportedTeam) else RAW_INPUTS_FORMAT,
        "marl": __version__,
        "agents": [agent.to_json() | {"name": unquoted(agent.name)} for agent in raw.agents],
        "inputs": _kinds(inputs, is_fixed),
        "outputs": _kinds(outputs, is_fixed),
    }
    if any(each.samples for each in actors.values()):
        about["acting"] = "sampling"
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with warnings.catch_warnings(action="ignore"), replacing(out) as partial:
            shapes = None if is_fixed else {name: {0: torch.export.Dim.DYNAMIC} for name in inputs}
            program = torch.export.export(module, (), inputs, dynamic_shapes=shapes)
            if kind == ".pt2":
                _drop_source_lines(program)
                with partial.open("wb") as file:
                    torch.export.save(program, file, extra_files={"marl": json.dumps(about)})
            else:
                partial.write_bytes(
                    _as_onnx(program, about, vision.path if isinstance(vision, Onnx) else None)
                )
    except OSError as error:
        raise ConfigError(f"Cannot write {out}: {error.strerror}.") from None
    except Exception as error:
        raise MarlError(f"torch cannot export this policy. {cause_of(error)}") from error
    return about


def _as_onnx(program: torch.export.ExportedProgram, about: Json, vision: Path | None) -> bytes:
    """The content of the ONNX file. `vision` is an ONNX model that the program has a placeholder for."""
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    graph: Any = torch.onnx.export(
        program,
        input_names=list(about["inputs"]),
        output_names=list(about["outputs"]),
        opset_version=opset_for(vision) if vision else None,
        verbose=False,
    )
    ClearMetadataAndDocStringPass()(graph.model)  # they hold this machine's paths
    graph.model.metadata_props["marl"] = json.dumps(about)
    return (spliced(graph.model_proto, vision) if vision else graph.model_proto).SerializeToString()


def _drop_source_lines(program: torch.export.ExportedProgram) -> None:
    """Removes each node's stack trace, which holds this machine's paths."""
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else []:
            node.meta.pop("stack_trace", None)


def _kinds(tensors: Mapping[str, torch.Tensor], is_fixed: bool) -> dict[str, str]:
    rows = 1 if is_fixed else "batch"
    return {
        name: f"{str(each.dtype).removeprefix('torch.')} [{', '.join(map(str, [rows, *each.shape[1:]]))}]"
        for name, each in tensors.items()
    }

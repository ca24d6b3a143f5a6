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

from marl.algorithms.nn.exported import ExportedTeam
from marl.algorithms.restoring import restore_actor
from marl.errors import ConfigError, MarlError
from marl.files import Json, replacing
from marl.processes.events import cause_of
from marl.runs.checkpoint import Checkpoint
from marl.version import __version__

FORMAT = 1


def export_policy(run: Path, out: Path, encoder: str | None = None, actor: str | None = None) -> Json:
    """Writes a run's policy to `out`, and returns the description that is stored in it."""
    if (kind := out.suffix.lower()) not in (".onnx", ".pt2"):
        raise ConfigError(f"--out {out.name} must end in .onnx, or in .pt2 for torch.export.")
    if kind == ".onnx" and not importlib.util.find_spec("onnxscript"):
        raise ConfigError("ONNX needs onnxscript. Run: pip install 'marl-sim[export]'")
    saved = Checkpoint(run)
    if encoder or actor:
        sys.path.append(os.getcwd())
    actors = {name: restore_actor(each, encoder, actor) for name, each in saved.actors().items()}
    module = ExportedTeam(saved.team, actors)
    inputs = module.example(rows=3)
    outputs = module(**inputs)
    agents = [agent.to_json() for agent in saved.team.agents]
    signature = {"inputs": _kinds(inputs), "outputs": _kinds(outputs)}
    about = {"format": FORMAT, "marl": __version__, "agents": agents, **signature}
    if any(each.samples for each in actors.values()):
        about["acting"] = "sampling"
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with warnings.catch_warnings(action="ignore"), replacing(out) as partial:
            shapes = {name: {0: torch.export.Dim.DYNAMIC} for name in inputs}
            program = torch.export.export(module, (), inputs, dynamic_shapes=shapes)
            if kind == ".pt2":
                _drop_source_lines(program)
                with partial.open("wb") as file:
                    torch.export.save(program, file, extra_files={"marl": json.dumps(about)})
            else:
                from onnx_ir.passes.common import ClearMetadataAndDocStringPass

                logging.getLogger("torch.onnx").setLevel(logging.ERROR)
                graph: Any = torch.onnx.export(
                    program, input_names=list(inputs), output_names=list(outputs), verbose=False
                )
                ClearMetadataAndDocStringPass()(graph.model)  # they hold this machine's paths
                graph.model.metadata_props["marl"] = json.dumps(about)
                partial.write_bytes(graph.model_proto.SerializeToString())
    except OSError as error:
        raise ConfigError(f"Cannot write {out}: {error.strerror}.") from None
    except Exception as error:
        raise MarlError(f"torch cannot export this policy. {cause_of(error)}") from error
    return about


def _drop_source_lines(program: torch.export.ExportedProgram) -> None:
    """Removes each node's stack trace, which holds this machine's paths."""
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else []:
            node.meta.pop("stack_trace", None)


def _kinds(tensors: Mapping[str, torch.Tensor]) -> dict[str, str]:
    return {
        name: f"{str(each.dtype).removeprefix('torch.')} [{', '.join(map(str, ['batch', *each.shape[1:]]))}]"
        for name, each in tensors.items()
    }

"""Putting an ONNX vision model into an exported policy's graph, where torch has left a placeholder."""

from pathlib import Path
from typing import Any

from marl.perception.formats import ONNX_PLACEHOLDER

LEAST_OPSET = 20  # that torch exports by default


def opset_for(vision: Path) -> int:
    """The opset in which to export a policy that will hold this model."""
    import onnx  # an extra

    imports = onnx.load(vision, load_external_data=False).opset_import
    return max([LEAST_OPSET, *(each.version for each in imports if each.domain in ("", "ai.onnx"))])


def spliced(policy: Any, vision: Path) -> Any:
    """The policy's ModelProto, with the model's own nodes in place of each placeholder."""
    import onnx.inliner

    model = onnx.inliner.inline_local_functions(onnx.load(vision))
    model = onnx.version_converter.convert_version(model, opset_for(vision))
    graph = onnx.compose.add_prefix(model, "perception/").graph
    weights = [each.name for each in graph.initializer]
    inputs = [each.name for each in graph.input if each.name not in weights]
    domain, name = ONNX_PLACEHOLDER.split("::")
    for node in graph.node:  # they may hold the paths of the machine that made the model
        node.ClearField("doc_string")
        node.ClearField("metadata_props")
    outputs, nodes, opsets = [each.name for each in graph.output], list(graph.node), list(model.opset_import)
    policy.functions.append(
        onnx.helper.make_function(domain, name, [*inputs, *weights], outputs, nodes, opsets)
    )
    policy.graph.initializer.extend(graph.initializer)
    known = {each.domain for each in policy.opset_import}
    policy.opset_import.extend(each for each in opsets if each.domain not in known)
    for node in policy.graph.node:
        if node.domain == domain:
            node.input.extend(weights)
    return onnx.inliner.inline_local_functions(policy)

"""Moving a TorchScript module whole. `Module.to` reaches its parameters, but not its graphs."""

import io
import warnings
from contextlib import suppress

import torch
from torch import nn


def with_constants_on(device: str, module: nn.Module) -> nn.Module:
    """The module, with the constants of any TorchScript in it on `device`. A frozen one is all constants."""
    if not isinstance(module, torch.jit.ScriptModule):
        for name, child in module.named_children():
            if (moved := with_constants_on(device, child)) is not child:
                module.add_module(name, moved)
        return module
    saved, original = io.BytesIO(), module
    # One that calls back into Python cannot be saved, and stays as it is.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning), suppress(RuntimeError):
        torch.jit.save(original, saved)
        module = torch.jit.load(io.BytesIO(saved.getvalue()), map_location=device)
    for name, value in vars(original).items():  # what the factory gave it in Python
        if "hooks" in name or not (name.startswith("_") or hasattr(module, name)):
            vars(module)[name] = value
    # A trace also holds the device on which it made each new tensor.
    for part in module.modules():
        for method in part._c._method_names():  # type: ignore[union-attr, operator]
            for node in getattr(part, method).graph.findAllNodes("prim::Constant"):
                if node.output().type().kind() == "DeviceObjType" and node.hasAttribute("value"):
                    node.s_("value", device)
    return module

"""Moves a TorchScript module to a device. `Module.to` moves its parameters, but not its graph's constants."""

import io
import warnings
from contextlib import suppress

import torch
from torch import nn


def with_constants_on(device: str, module: nn.Module) -> nn.Module:
    """The module, with all TorchScript constants on `device`. In a frozen module, weights are constants."""
    if not isinstance(module, torch.jit.ScriptModule):
        for name, child in module.named_children():
            if (moved := with_constants_on(device, child)) is not child:
                module.add_module(name, moved)
        return module
    saved, original = io.BytesIO(), module
    # A module that calls back into Python cannot be saved, so it is left unchanged.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning), suppress(RuntimeError):
        torch.jit.save(original, saved)
        module = torch.jit.load(io.BytesIO(saved.getvalue()), map_location=device)
    for name, value in vars(original).items():  # attributes that the factory set in Python
        if "hooks" in name or not (name.startswith("_") or hasattr(module, name)):
            vars(module)[name] = value
    # A traced graph also hard-codes the device of each tensor that it creates.
    for part in module.modules():
        for method in part._c._method_names():  # type: ignore[union-attr, operator]
            for node in getattr(part, method).graph.findAllNodes("prim::Constant"):
                if node.output().type().kind() == "DeviceObjType" and node.hasAttribute("value"):
                    node.s_("value", device)
    return module

"""Gives back their precision to the constants that transformers makes in the weights' type."""

import copy
from typing import Any

import torch
from torch import nn


def unround_constants(model: Any) -> None:
    """Gemma's scale of its embeddings is one. In bfloat16 it moves logprobs by 0.04.

    They become parameters, so that a backend converts them to the type that it computes in.
    """
    saved = model.state_dict()
    rounded = {
        name: buffer
        for name, buffer in model.named_buffers()
        if name not in saved and buffer.dtype in (torch.bfloat16, torch.float16)
    }
    if not rounded:
        return
    with nn.modules.module.register_module_parameter_registration_hook(_without_values):
        twin = type(model)(copy.deepcopy(model.config))
    for name, buffer in rounded.items():
        exact = twin.get_buffer(name)
        if torch.equal(exact.to(buffer.dtype), buffer):
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, nn.Parameter(exact))


def _without_values(_module: nn.Module, _name: str, parameter: nn.Parameter) -> Any:
    return nn.Parameter(parameter.to("meta"), requires_grad=False)

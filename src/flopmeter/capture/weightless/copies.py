"""A copy of a model on the meta device, which can run at any size and leaves the original alone."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from flopmeter._torch.tensors import children_of, unshared_state
from flopmeter.capture.weightless.contents import Contents
from flopmeter.capture.weightless.recipes import LARGEST


@dataclass(frozen=True)
class WeightlessCopy:
    model: nn.Module
    known: list[tuple[torch.Tensor, torch.Tensor]]

    def share_values(self, contents: Contents) -> None:
        """Buffers such as a causal mask keep the original's values."""
        for stand_in, values in self.known:
            contents.give(stand_in, values)


def weightless_copy(model: nn.Module) -> WeightlessCopy:
    while (inner := next((child for name, child in children_of(model) if not name), None)) is not None:
        model = inner  # a compile or DDP wrapper holds things that cannot be copied
    stand_ins: dict[int, Any] = {}
    known = []
    for module in model.modules():
        stand_ins |= unshared_state(module)
        attributes = [value for value in vars(module).values() if isinstance(value, torch.Tensor)]
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False), *attributes):
            if id(tensor) in stand_ins or nn.parameter.is_lazy(tensor):
                continue
            stand_in = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
            if isinstance(tensor, nn.Parameter):
                stand_in = nn.Parameter(stand_in, tensor.requires_grad)
            elif not tensor.is_meta and tensor.numel() <= LARGEST and type(tensor) is torch.Tensor:
                known.append((stand_in, tensor.detach()))
            stand_ins[id(tensor)] = stand_in
            if tensor.layout != torch.strided:
                raise NotImplementedError("sparse weights have no stand-in on the meta device")
    return WeightlessCopy(copy.deepcopy(model, stand_ins), known)

"""What a quantised weight really holds. Its tensor shows either the packed bytes, or the float that it stands for."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import nn

from flopmeter._torch import tensors
from flopmeter._torch.dispatch import without_modes
from flopmeter.core.precision import precision_name
from flopmeter.core.rows import Shape

LAZY_SHAPE = (-1,)

# Where GPTQ, AWQ, compressed-tensors and HQQ keep a linear layer's packed weight, and what goes with it.
_PACKED = ("qweight", "weight_packed", "W_q")
_WITH_THE_PACKED = (
    *("qzeros", "scales", "g_idx", "weight_scale", "weight_zero_point", "weight_shape", "weight_global_scale"),
    "weight_g_idx",
)
_WITH_AN_FP8_WEIGHT = ("weight_scale", "weight_scale_inv", "input_scale", "activation_scale")


class StoredWeight(NamedTuple):
    """A weight's true shape, the format that it is stored in, and its bytes with its scales."""

    shape: Shape
    precision: str
    bytes: int


def is_quantised(tensor: torch.Tensor) -> bool:
    """Whether a tensor is one of bitsandbytes' packed weights, or wraps narrower ones, as torchao's do."""
    if type(tensor) in (torch.Tensor, nn.Parameter):
        return False
    if getattr(tensor, "quant_state", None) is not None or getattr(tensor, "SCB", None) is not None:
        return True
    return any(part.dtype.itemsize < tensor.dtype.itemsize for part in _leaves(tensor))


def weights_of(module: nn.Module) -> list[tuple[str, torch.Tensor | None, StoredWeight]]:
    """A module's own weights, each with its name and any parameter that holds it. Scales are no weights."""
    weights: list[tuple[str, torch.Tensor | None, StoredWeight]] = []
    parameters = tensors.parameters_of(module)
    in_the_packed: list[str] = []
    is_linear = "in_features" in vars(module) or "infeatures" in vars(module)
    if is_linear and (packed := _packed_weight(module, dict(parameters, **tensors.buffers_of(module)))):
        in_the_packed, weight = packed
        weights.append(("weight", dict(parameters).get(in_the_packed[0]), weight))
    for name, tensor in parameters:
        if name not in in_the_packed:
            weights.append((name, tensor, _stored(tensor, module)))
    if tensors.is_torchs_quantised_layer(module):
        with without_modes():
            weights += [(name, None, _stored(one, module)) for name, one in tensors.unpacked_weights(module).items()]
    return weights


def _stored(tensor: Any, module: nn.Module) -> StoredWeight:
    if type(tensor) is nn.Parameter:
        return _plainly_stored(tensor.shape, tensor.dtype)
    if nn.parameter.is_lazy(tensor):
        return StoredWeight(LAZY_SHAPE, precision_name(tensor.dtype), 0)
    shape, own_bytes = tuple(tensor.shape), tensor.numel() * tensor.dtype.itemsize
    if (state := getattr(tensor, "quant_state", None)) is not None:  # bitsandbytes, in four bits
        nested = getattr(state.state2, "absmax", None)
        return StoredWeight(tuple(state.shape), "fp4", math.prod(state.shape) // 2 + _bytes([state.absmax, nested]))
    if hasattr(tensor, "SCB"):  # bitsandbytes, in eight bits. The first call moves the scales to the module.
        scales = tensor.SCB if tensor.SCB is not None else getattr(getattr(module, "state", None), "SCB", None)
        return StoredWeight(shape, precision_name(tensor.dtype), own_bytes + _bytes([scales]))
    if not is_quantised(tensor):
        return StoredWeight(shape, precision_name(tensor.dtype), own_bytes)
    local = tensors.local_shard(tensor)
    parts = _leaves(local)
    largest = max(parts, key=lambda part: part.numel() * part.dtype.itemsize)
    whole_bytes = _bytes(parts) * tensor.numel() // max(local.numel(), 1)
    return StoredWeight(shape, _format_of(largest, local.numel()), whole_bytes)


@functools.lru_cache(maxsize=1024)  # a model has few shapes of weight
def _plainly_stored(shape: torch.Size, dtype: torch.dtype) -> StoredWeight:
    return StoredWeight(tuple(shape), precision_name(dtype), math.prod(shape) * dtype.itemsize)


def _packed_weight(module: Any, held: dict[str, Any]) -> tuple[list[str], StoredWeight] | None:
    """A linear layer's weight that lies in several tensors, with their names, of which its own is the first."""
    companions: tuple[str, ...] = _WITH_THE_PACKED
    for name in _PACKED:
        if held.get(name) is not None:
            break
    else:
        name, companions = "weight", _WITH_AN_FP8_WEIGHT
        if held.get(name) is None or precision_name(held[name].dtype) != "fp8":
            return None
    names = [name, *(companion for companion in companions if held.get(companion) is not None)]
    is_spelt_out = hasattr(module, "in_features")
    shape = (module.out_features, module.in_features) if is_spelt_out else (module.outfeatures, module.infeatures)
    return names, StoredWeight(shape, _format_of(held[name], math.prod(shape)), _bytes([held[one] for one in names]))


def _format_of(data: torch.Tensor, elements: int) -> str:
    """The format of weights that may be packed several to an element of `data`."""
    bits = round(8 * _bytes([data]) / max(elements, 1))
    if bits >= 8 * data.dtype.itemsize or bits not in (2, 4, 8):
        return precision_name(data.dtype)
    return "fp4" if data.is_floating_point() else f"int{bits}"


def _leaves(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The plain tensors that a subclass wraps, however deep."""
    inner = tensors.wrapped_tensors(tensor)
    return [leaf for part in inner for leaf in _leaves(part)] if inner else [tensor]


def _bytes(parts: list[Any]) -> int:
    return sum(part.numel() * part.dtype.itemsize for part in parts if part is not None)

"""The narrow matrix products that torch offers only under private names."""

from __future__ import annotations

import warnings
from collections.abc import Callable

import torch


def int8_product(left: torch.Tensor, right: torch.Tensor) -> Callable[[], torch.Tensor]:
    return lambda: torch._int_mm(left, right)


def quantised_product(left: torch.Tensor, right: torch.Tensor) -> Callable[[], torch.Tensor]:
    """What a quantised `Linear` runs on a CPU, which can be many times as fast as `_int_mm`."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        inputs = torch._make_per_tensor_quantized_tensor(left.to(torch.uint8), 1.0, 0)
        weight = torch.ops.quantized.linear_prepack(torch._make_per_tensor_quantized_tensor(right.t(), 1.0, 0), None)
    return lambda: torch.ops.quantized.linear(inputs, weight, 1.0, 0)


def fp8_product(left: torch.Tensor, right: torch.Tensor) -> Callable[[], torch.Tensor]:
    one = torch.ones((), dtype=torch.float32, device=left.device)
    return lambda: torch._scaled_mm(left, right, one, one, out_dtype=torch.bfloat16)

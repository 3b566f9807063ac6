"""Reads a tensor's sizes, whether they are plain, symbolic or ragged."""

from __future__ import annotations

from typing import Any

import torch

from flopmeter._torch import tensors
from flopmeter._torch.dispatch import unobserved
from flopmeter.core.rows import Shape


def size_of(size: Any) -> Any:
    """A plain integer, or flopmeter's symbolic size in place of torch's wrapper around one."""
    if isinstance(size, torch.SymInt):
        symbolic = tensors.value_behind(size)
        return int(size) if symbolic is None else symbolic
    return size


def shape_of(tensor: torch.Tensor) -> Shape:
    """The shape, with a nested tensor's ragged axes at their longest."""
    if not tensor.is_nested:
        shape = tuple(tensor.shape)
        return tuple(map(size_of, shape)) if torch.SymInt in map(type, shape) else shape
    if tensor.layout == torch.jagged:
        return tuple(size if isinstance(size, int) else -1 for size in tensor.shape)
    with unobserved():
        members = tensors.nested_shapes(tensor)
    return (len(members), *map(max, zip(*members, strict=True)))

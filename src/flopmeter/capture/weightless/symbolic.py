"""Runs an op on meta tensors whose sizes are symbolic."""

from __future__ import annotations

from typing import Any

import torch

from flopmeter._torch.symbolic import symbolic_int, symbolic_kernels
from flopmeter.capture.plans import Plan
from flopmeter.capture.trees import map_tensors
from flopmeter.capture.weightless.contents import Contents
from flopmeter.core.symbolic import Trace

_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)


def symbolic_sizes(trace: Trace) -> dict[str, Any]:
    """The trace's sizes, as values that torch takes wherever it takes an integer."""
    return {name: symbolic_int(trace.size(name)) for name in trace.sizes}


def run_symbolic(plan: Plan, args: tuple[Any, ...], kwargs: dict[str, Any], contents: Contents) -> Any:
    if not _has_symbols([args, list(kwargs.values())]):
        return plan.op(*args, **kwargs)
    # Only a meta tensor can have symbolic sizes, whichever device the program asks for.
    if "device" in plan.schema.arguments:
        kwargs = kwargs | {"device": torch.device("meta")}
    if not plan.written:
        args = map_tensors(lambda t: t if t.is_meta or not t.ndim else contents.moved(t), args)
    if "pointwise" in plan.schema.tags:
        args = tuple(arg.node.hint if isinstance(arg, _SYMBOLS) else arg for arg in args)  # a value, not a size
    with symbolic_kernels():
        return plan.op(*args, **kwargs)


def _has_symbols(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return _has_symbols([*value.shape, *value.stride()]) if value.layout == torch.strided else False
    if isinstance(value, (list, tuple)):
        return any(map(_has_symbols, value))
    return isinstance(value, _SYMBOLS)

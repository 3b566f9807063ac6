"""What is worked out once for each op, and the key under which its calls are remembered."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from flopmeter._torch.dispatch import Op, schema_of
from flopmeter.capture.operands import size_of
from flopmeter.rules import free
from flopmeter.rules.pricing import find_rule

_FUSED_BACKWARDS = ("attention", "rnn", "lstm", "deform", "batch_norm")
_CHOICES = ("aten::topk", "aten::argmax", "aten::max")
_DATA_DEPENDENT = frozenset({"dynamic_output_shape", "data_dependent_output"})
_RUNNING_STATISTICS = ("running_mean", "running_var")
_SIGNIFICANT_SCALARS = (0.0, 1.0, 2.0, float("inf"), float("-inf"))


def label_of(name: str) -> str:
    return name.replace("::", ".")


class Plan:
    def __init__(self, op: Op) -> None:
        self.op = op  # keeps its id, which is this plan's key, from being reused
        self.schema = schema = schema_of(op)
        self.label = label_of(schema.name)
        self.rule = find_rule(schema.name, schema.overload)
        is_aten = schema.name.startswith("aten::")
        function = self.rule.function if self.rule else None
        self.allocates = function is free.allocation and "empty" in schema.name
        self.is_free = function in (free.view, free.allocation, free.question, free.bookkeeping) or (
            function is None and is_aten and schema.is_view
        )
        self.is_composite = schema.is_composite
        self.is_choice = schema.name in _CHOICES
        self.is_fused_backward = "backward" in schema.name and any(k in schema.name for k in _FUSED_BACKWARDS)
        self.is_data_dependent = bool(schema.tags & _DATA_DEPENDENT)
        # A library's op may size its results from its values, with no tag to say so.
        self.has_dynamic_results = not is_aten or self.is_data_dependent or "pack" in schema.name
        self.reads_only_shape = is_aten and (schema.name.endswith("_like") or "::new_" in schema.name)
        # An optimizer's step size changes at every step, and makes no difference to the cost.
        self.ignores_scalars = is_aten and ("pointwise" in schema.tags or "_foreach_" in schema.name)
        # Batch norm updates its statistics without declaring it.
        statistics = [name for name in _RUNNING_STATISTICS if name in schema.arguments]
        self.written = (*schema.mutated, *schema.outs, *statistics)

    def written_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        given = dict(zip(self.schema.arguments, args, strict=False)) | kwargs
        return [given.get(name) for name in self.written]


def signature(values: Iterable[Any], ignores_scalars: bool) -> tuple[Any, ...]:
    """All that a call's cost can depend on, but for the values in its tensors. Raises for odd layouts."""
    key: list[Any] = []
    for value in values:
        kind = type(value)
        if isinstance(value, torch.Tensor):
            key += (value.shape, value.stride(), value.dtype, value.device, value.layout, value.requires_grad)
        elif kind is list or kind is tuple:
            key.append(signature(value, ignores_scalars))
        elif kind is float and ignores_scalars and value not in _SIGNIFICANT_SCALARS:
            key.append(kind)
        else:
            key += (kind, value)  # 1 == 1.0 == True, and they promote differently
    return tuple(key)


def with_symbols_hashable(key: Any) -> Any:
    """The key with each symbolic size as its polynomial."""
    if isinstance(key, tuple):
        return tuple(map(with_symbols_hashable, key))
    return getattr(size_of(key), "polynomial", key)

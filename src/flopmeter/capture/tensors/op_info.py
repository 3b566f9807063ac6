"""What is worked out once for each op, and the key under which its calls are remembered."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from flopmeter._torch.autograd import gradient_is_required
from flopmeter._torch.bindings import quickest_runner_of
from flopmeter._torch.dispatch import Op, runner_of, schema_of
from flopmeter.capture.tensors.shapes import size_of
from flopmeter.capture.tensors.trees import tensors_in
from flopmeter.core.rows import label_of
from flopmeter.rules.ops import free
from flopmeter.rules.pricing import find_rule

_FUSED_BACKWARDS = ("attention", "rnn", "lstm", "deform", "batch_norm")
_CHOICES = ("aten::topk", "aten::argmax", "aten::max", "aten::multinomial")
_COPIES = ("aten::clone", "aten::_to_copy")
_MAKE_OR_COPY_ZEROS = ("aten::zeros", *_COPIES)
_DATA_DEPENDENT = frozenset({"dynamic_output_shape", "data_dependent_output"})
_PLAIN = frozenset({int, bool, float, list, tuple, type(None), torch.dtype, torch.device, torch.layout})
_RUNNING_STATISTICS = ("running_mean", "running_var")
_SIGNIFICANT_SCALARS = frozenset({0.0, 1.0, 2.0, float("inf"), float("-inf")})


class OpInfo:
    """What is worked out once for each op: its schema, its rule, and how the mode must treat it."""

    def __init__(self, op: Op) -> None:
        self.op = op  # keeps its id, which is the key to this, from being reused
        self.run = runner_of(op)
        self.run_quickly = quickest_runner_of(op)
        self.schema = schema = schema_of(op)
        self.label = label_of(schema.name)
        self.rule = find_rule(schema.name, schema.overload)
        is_aten = schema.name.startswith("aten::")
        function = self.rule.function if self.rule else None
        self.allocates = function is free.allocation and "empty" in schema.name
        self.is_free = function in (free.view, free.allocation, free.question, free.bookkeeping) or (
            function is None and is_aten and schema.is_view
        )
        self.free_cost: Any = None  # the one `OpCost` of all calls, which the mode gives an op that `is_free`
        self.ends_a_range = schema.name == "profiler::_record_function_exit"
        self.is_composite = schema.is_composite
        self.may_make_zeros = schema.name in _MAKE_OR_COPY_ZEROS
        self.is_copy = schema.name in _COPIES
        self.is_seeded = "nondeterministic_seeded" in schema.tags
        self.is_choice = schema.name in _CHOICES
        is_fused_backward = "backward" in schema.name and any(k in schema.name for k in _FUSED_BACKWARDS)
        # Other backward ops are told which gradients to make. A user's rule may ask about anything.
        is_built_in = self.rule is not None and self.rule.is_built_in
        self.asks_for_gradients = is_fused_backward or not (is_aten and is_built_in)
        self.is_data_dependent = bool(schema.tags & _DATA_DEPENDENT)
        # A library's op may size its results from its values, with no tag to say so.
        self.has_dynamic_results = not is_aten or "dynamic_output_shape" in schema.tags or "pack" in schema.name
        self.reads_only_shape = is_aten and (schema.name.endswith("_like") or "::new_" in schema.name)
        # An optimizer's step size changes at every step, and makes no difference to the cost.
        self.ignores_scalars = is_aten and ("pointwise" in schema.tags or "_foreach_" in schema.name)
        # Batch norm updates its statistics without declaring it.
        statistics = [name for name in _RUNNING_STATISTICS if name in schema.arguments]
        self.written = (*schema.mutated, *schema.outs, *statistics)

    def written_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        given = dict(zip(self.schema.arguments, args, strict=False)) | kwargs
        return [given.get(name) for name in self.written]


def key_of(info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any], is_symbolic: bool) -> object:
    """All that a call's cost can depend on, but for the values in its tensors. Raises for odd layouts."""
    key = plain_key_of(info, args, kwargs)
    if info.asks_for_gradients:
        key = key, *map(gradient_is_required, tensors_in([args, kwargs]))
    return _with_symbols_hashable(key) if is_symbolic else key


def plain_key_of(info: OpInfo, args: Sequence[Any], kwargs: dict[str, Any] | None = None) -> object:
    """The key of a call whose sizes are plain numbers, and whose rule does not ask about gradients.

    Each argument's tuple holds the key so far, which is quicker than joining them.
    """
    key: object = info
    if kwargs:
        key, args = (info, *kwargs), (*args, *kwargs.values())
    for value in args:
        kind = type(value)
        if kind is Tensor or kind is Parameter or (kind not in _PLAIN and isinstance(value, Tensor)):
            key = key, value.shape, value.stride(), value.dtype, value.layout, value.is_cpu or value.device
        elif kind is float and info.ignores_scalars:
            key = key, value if value in _SIGNIFICANT_SCALARS else kind
        elif kind is not list and kind is not tuple:
            key = key, kind, value  # 1 == 1.0 == True, and they promote differently
        elif value and type(value[0]) is int and not info.ignores_scalars:  # sizes or axes
            key = key, list, tuple(value)
        else:
            key = key, list, tuple([plain_key_of(info, (item,)) for item in value])
    return key


def _with_symbols_hashable(key: Any) -> Any:
    """The key with each symbolic size as its polynomial."""
    if isinstance(key, tuple):
        return tuple(map(_with_symbols_hashable, key))
    return getattr(size_of(key), "polynomial", key)

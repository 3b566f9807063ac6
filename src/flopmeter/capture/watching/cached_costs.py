"""Prices the ops that a meter sees, with the same rules as a count. A call that repeats is looked up."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import torch

from flopmeter._torch import dispatch, taps
from flopmeter.capture.costing.op_cost import (
    OpCost,
    charges_of_steps,
    described_call,
    device_of,
    free_op_cost,
    op_cost_for,
    op_cost_of_call,
    uses_tf32,
)
from flopmeter.capture.tensors.op_info import OpInfo, key_of, plain_key_of
from flopmeter.capture.tensors.trees import tensors_in
from flopmeter.capture.watching.deferred import Deferred, DeferringDescriber
from flopmeter.capture.weightless.meta_values import MetaValues
from flopmeter.rules.operand import Operand
from flopmeter.rules.pricing import OpCall, combined
from flopmeter.rules.registry import REGISTRY, Rule

PendingCost = OpCost | Deferred[OpCost]
# For a backward op in a compiled graph, where tensors do not say so: the arguments that need no gradient.
WithoutGradients = tuple[str, ...] | None

_MOST_REMEMBERED = 16_384
_op_infos: dict[Any, OpInfo] = {}
_op_costs: dict[object, OpCost] = {}
_other_costs: dict[object, PendingCost] = {}


def forget_costs() -> None:
    _op_infos.clear()
    _op_costs.clear()
    _other_costs.clear()


REGISTRY.on_change.append(forget_costs)


def op_info_of(op: Any) -> OpInfo:
    info = _op_infos.get(op)
    if info is None:
        info = _op_infos[op] = OpInfo(op)
    return info


def cost_of(
    info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any, without_gradients: WithoutGradients = None
) -> PendingCost:
    """What one call that has just run costs."""
    key: object
    try:
        key = key_of(info, args, kwargs, False), without_gradients
        if info.has_dynamic_results:
            key = key, key_of(info, tuple(tensors_in(result)), {}, False)
        known = _op_costs.get(key)
    except (RuntimeError, TypeError):  # a layout with no strides, or an argument with no hash
        key = known = None
    if known is not None:
        return at_running_precision(known)
    cost, is_repeatable = _new_cost(info, args, kwargs, result, without_gradients)
    if is_repeatable and key is not None and isinstance(cost, OpCost):
        if len(_op_costs) >= _MOST_REMEMBERED:
            _op_costs.clear()
        _op_costs[key] = cost
    return at_running_precision(cost)


def cost_of_any_op(
    info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any, is_product: bool
) -> PendingCost:
    """Prices any op of a fully watched step. Most are priced later, since that step meets hundreds of new calls.

    Their values are gone by then. A product's may matter, and its tap has priced it already.
    """
    if info.rule is None or info.asks_for_gradients or info.has_dynamic_results or is_product:
        return cost_of(info, args, kwargs, result)
    try:
        key = plain_key_of(info, args, kwargs)
        known = _other_costs.get(key)
        if known is None:
            stand_ins = _stand_in(args), {name: _stand_in(value) for name, value in kwargs.items()}, _stand_in(result)
            if len(_other_costs) >= _MOST_REMEMBERED:
                _other_costs.clear()
            known = _other_costs[key] = Deferred(lambda: op_cost_for(info, *stand_ins, MetaValues())[0], waits=False)
    except (RuntimeError, TypeError):  # a layout with no strides, or an argument with no hash
        return cost_of(info, args, kwargs, result)
    return known


def _stand_in(value: Any) -> Any:
    """An op's argument with meta tensors in place of the program's."""
    if isinstance(value, (list, tuple)):
        return [_stand_in(item) for item in value]
    if not isinstance(value, torch.Tensor):
        return value
    if value.layout != torch.strided:
        raise TypeError("only a strided tensor has a stand-in")
    return _meta_tensor(value.shape, value.stride(), value.dtype)


@functools.lru_cache(maxsize=256)
def _meta_tensor(shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    with dispatch.unobserved():  # a tracer of the program's would record it
        return torch.empty_strided(shape, strides, dtype=dtype, device="meta")


def learn_torchs_own_ops() -> None:
    """Works out what is known of torch's ops now, so that the first step is not held up by it."""
    for name, rule in REGISTRY.built_in.items():
        rule.read_its_signature()
        if name.startswith("aten::"):
            for op in (*taps.overloads_of(name), *taps.overloads_of(f"{name}_")):
                if "out" not in op.name().partition(".")[2]:
                    op_info_of(op)


def at_running_precision(cost: PendingCost) -> PendingCost:
    """A cost at the precision that its products run in now.

    fp32 products may run as tf32, by a switch that the program can set at any time.
    """
    if isinstance(cost, OpCost) and cost.in_tf32 is not None and uses_tf32(cost.op):
        return cost.in_tf32
    return cost


def _new_cost(
    info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any, without_gradients: WithoutGradients
) -> tuple[PendingCost, bool]:
    if info.rule is None:
        return _without_a_rule(info, args, kwargs, result), True
    describe, device = DeferringDescriber(), device_of([args, kwargs, result])
    call = with_gradients(described_call(info, args, kwargs, result, describe), without_gradients)
    cost = describe.now_or_later(lambda: op_cost_of_call(call, info.rule, device))
    return cost, describe.is_repeatable


def _without_a_rule(info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> OpCost:
    if not info.is_composite:
        return op_cost_for(info, args, kwargs, result, MetaValues())[0]
    # In inference mode a composite arrives whole. A count runs it step by step, which can change its rounding.
    tensors = list(tensors_in(args))
    can_run_on_meta = info.label.startswith("aten.") and tensors and "device" not in info.schema.arguments
    steps = dispatch.composite_for(info.op, tensors) if can_run_on_meta else None
    charges = None if steps is None else charges_of_steps(steps, args, kwargs)
    return OpCost(info.label, (), combined(charges)) if charges else free_op_cost(info.label)


def with_gradients(call: OpCall, without_gradients: WithoutGradients) -> OpCall:
    """Marks each floating argument as needing a gradient, but for those named."""
    if without_gradients is None:
        return call
    marked = {
        name: replace(operand, requires_grad=name not in without_gradients)
        for name, operand in call.arguments.items()
        if isinstance(operand, Operand) and operand.is_floating
    }
    return replace(call, arguments=call.arguments | marked)


def cost_of_named(name: str, arguments: dict[str, Any], rule: Rule, result: Any) -> PendingCost:
    """The cost of work that is no op of the dispatcher, such as a declared function."""
    describe, device = DeferringDescriber(), device_of(arguments)
    call = OpCall(name, {key: describe(value) for key, value in arguments.items()}, describe(result))
    return at_running_precision(describe.now_or_later(lambda: op_cost_of_call(call, rule, device)))

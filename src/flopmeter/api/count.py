"""`count`: runs a callable once, and puts back what that changed."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from flopmeter.api.inputs import describe_inputs, prepare_inputs
from flopmeter.api.programs import captured_by, describe_mode, is_weightless, module_behind
from flopmeter.api.running import Loss, ignored, run_once
from flopmeter.capture.recorder import Recorder
from flopmeter.capture.state import StateGuard
from flopmeter.capture.trees import tensors_in
from flopmeter.core.errors import InputError
from flopmeter.core.tables import Provenance
from flopmeter.results.report import Report

_OPTIONS = ("kwargs", "backward", "loss", "target", "strict")


def count(
    fn: Callable[..., Any],
    /,
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    backward: bool = False,
    loss: Loss | None = None,
    target: str | None = None,
    strict: bool = False,
    **unexpected: Any,
) -> Report:
    """Counts one call of a module or any other callable.

    Args:
        fn: What to call. Its weights may be real or on the meta device.
        args: Its positional arguments.
        kwargs: Its keyword arguments. Every other keyword here is flopmeter's.
        backward: Also count the backward pass.
        loss: A function of the output, which is counted. Without one, backward starts from the output's
            own `loss` if it has one, and otherwise from every output that requires a gradient.
        target: The device whose kernels a weightless run assumes.
        strict: Raise `UnknownOpError` if an op has no rule.

    Gradients, buffers, random state and train or eval mode are left as they were found.
    """
    if unexpected:
        name = next(iter(unexpected))
        nearest = difflib.get_close_matches(name, _OPTIONS, n=1, cutoff=0.75)
        advice = f"Did you mean {nearest[0]}?" if nearest else f"Pass the model's keywords as kwargs={{{name!r}: ...}}."
        raise TypeError(f"count() has no option {name!r}. {advice}")
    check_options(fn, kwargs, backward, loss)
    model, nearby = module_behind(fn), [*captured_by(fn), *args, kwargs]
    moves_inputs = is_weightless(model)
    weightless = moves_inputs or any(map(is_weightless, nearby)) or any(t.is_meta for t in tensors_in(nearby))
    guard = StateGuard()
    _protect(guard, nearby)
    recorder = Recorder(model, guard=guard, weightless=weightless)
    if target is not None:
        recorder.note(f"target={target!r} does not change this count: one flash attention kernel stands for all.")

    def call() -> Any:
        with ignored():
            call_args, call_kwargs = prepare_inputs(fn, args, dict(kwargs or {}), recorder.contents, moves_inputs)
        return fn(*call_args, **call_kwargs)

    run_once(call, recorder, backward, loss)
    provenance = Provenance(
        model="" if model is not None else _function_name(fn),
        mode=describe_mode(model, backward),
        inputs=describe_inputs(args, kwargs or {}),
    )
    report = recorder.report(provenance)
    if strict:
        report.require_complete()
    return report


def check_options(fn: object, kwargs: object, backward: bool, loss: Loss | None) -> None:
    if not callable(fn):
        raise InputError(
            f"count takes a module or a function and then its inputs, but was given {type(fn).__name__} first. "
            "Write count(model, x), not count(model(x))."
        )
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise InputError(f"kwargs must be a dict of the model's keyword arguments, not {type(kwargs).__name__}.")
    if loss is not None and not backward:
        raise InputError("loss is where a backward pass starts. Pass backward=True with it.")
    if loss is not None and not callable(loss):
        raise InputError("loss must be a function of the model's output, such as lambda output: output.mean().")


def _protect(guard: StateGuard, nearby: list[object]) -> None:
    """Modules are also protected when they first run, but `zero_grad` may come before that."""
    for item in nearby:
        if isinstance(item, nn.Module):
            for module in item.modules():
                guard.protect_module(module)
        leaves = item.param_groups if isinstance(item, torch.optim.Optimizer) else item
        for tensor in tensors_in(leaves):
            if tensor.requires_grad:
                guard.protect_gradient(tensor)


def _function_name(fn: object) -> str:
    name = getattr(fn, "__name__", "")
    return name if name.isidentifier() else ""

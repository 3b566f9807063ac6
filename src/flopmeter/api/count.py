"""`count`: runs a callable once, and puts back what that changed."""

from __future__ import annotations

import contextlib
import difflib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from flopmeter.api.inputs import describe_inputs, prepare_inputs
from flopmeter.api.programs import captured_by, describe_mode, is_meta, is_weightless, module_behind
from flopmeter.api.shape_errors import as_shape_error
from flopmeter.capture.attribution import IGNORED
from flopmeter.capture.mode import active_recorders, scoped
from flopmeter.capture.recorder import Recorder, SymbolicRunner
from flopmeter.capture.state import StateGuard
from flopmeter.capture.trees import tensors_in
from flopmeter.core.errors import InputError
from flopmeter.core.tables import Provenance, Tables
from flopmeter.results.report import Report

Loss = Callable[[Any], Any]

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
    report = Report(trace(fn, args, kwargs, backward=backward, loss=loss, target=target)[0])
    if strict:
        report.require_complete()
    return report


def trace(
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None,
    *,
    backward: bool = False,
    loss: Loss | None = None,
    target: str | None = None,
    model: nn.Module | None = None,
    symbolic: SymbolicRunner | None = None,
) -> tuple[Tables, Recorder]:
    """`count` without the report. `model` names the modules when `fn` is only a function around it."""
    _check(fn, kwargs, backward, loss)
    model = module_behind(fn) if model is None else model
    nearby = [*captured_by(fn), *args]
    moves_inputs = is_weightless(model)
    weightless = moves_inputs or any(map(is_weightless, nearby)) or any(map(is_meta, tensors_in([nearby, kwargs])))
    guard = StateGuard()
    _protect(guard, [*nearby, kwargs])
    recorder = Recorder(model, guard=guard, weightless=weightless, symbolic=symbolic)
    provenance = Provenance(
        model="" if model is not None else _function_name(fn),
        mode=describe_mode(model, backward),
        inputs=describe_inputs(args, kwargs or {}),
    )
    with guard.restoring(), _recording_gradients() if backward else contextlib.nullcontext():
        call_args, call_kwargs = prepare_inputs(fn, args, dict(kwargs or {}), recorder.contents, moves_inputs)
        try:
            with recorder.watching():
                output = fn(*call_args, **call_kwargs)
                recorder.unseen.check_outputs(output, recorder.index.outside)
                if backward:
                    _run_backward(loss(output) if loss else _own_loss(output), guard)
        except Exception as error:
            shape_error = as_shape_error(error, recorder)
            if shape_error is None:
                raise
            raise shape_error from error
    return recorder.tables(provenance), recorder


def _check(fn: object, kwargs: object, backward: bool, loss: Loss | None) -> None:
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


def _recording_gradients() -> contextlib.AbstractContextManager[Any]:
    return torch.inference_mode(False) if torch.is_inference_mode_enabled() else torch.enable_grad()


def _own_loss(output: Any) -> Any:
    own = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    return own if isinstance(own, torch.Tensor) else output


def _run_backward(start: Any, guard: StateGuard) -> None:
    roots = list({id(tensor): tensor for tensor in tensors_in(start) if tensor.requires_grad}.values())
    if not roots:
        raise InputError(
            "backward=True, but no output requires a gradient. Unfreeze some parameters or call "
            "requires_grad_() on an input, and check that the model does not run under no_grad."
        )
    guard.hide_gradients()
    with scoped(active_recorders(), IGNORED):
        seeds = [torch.ones_like(root) for root in roots]
    torch.autograd.backward(roots, seeds)

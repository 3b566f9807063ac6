"""What can be learnt about a callable before it runs."""

from __future__ import annotations

import contextlib
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

from torch import nn

from flopmeter.capture.attribution.modules import first_weight_in
from flopmeter.capture.special.autocast import Autocast
from flopmeter.core.precision import precision_name


def module_behind(program: object) -> nn.Module | None:
    """The module that a callable is, or is a method of, as `model.generate` is."""
    for _ in range(8):
        if program is None or isinstance(program, nn.Module):
            return program
        if isinstance(program, functools.partial):
            program = program.func
        else:
            program = (
                getattr(program, "__self__", None)
                if inspect.ismethod(program)
                else getattr(program, "__wrapped__", None)
            )
    return None


def captured_by(program: object) -> list[object]:
    """What a function refers to by name, such as the model and optimizer in `lambda: step(model, optimizer)`."""
    function = inspect.unwrap(program) if inspect.isfunction(program) else None
    if not inspect.isfunction(function):
        return []
    captured = [function.__globals__[name] for name in function.__code__.co_names if name in function.__globals__]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # not assigned yet
            captured.append(cell.cell_contents)
    return captured


def is_weightless(model: object) -> bool:
    """Whether all of a model's weights are on the meta device. Offloading leaves them there too, but runs for real."""
    if not isinstance(model, nn.Module):
        return False
    first = first_weight_in(model)
    if first is None:
        first = next(model.buffers(), None)
    if first is None or not first.is_meta or not all(tensor.is_meta for tensor in model.parameters()):
        return False
    return not any(hasattr(module, "_hf_hook") for module in model.modules())


def is_partly_weightless(model: nn.Module | None) -> bool:
    """Whether a model has weights both on the meta device and off it, and not because it is offloaded."""
    if model is None or {weight.is_meta for weight in model.parameters()} != {True, False}:
        return False
    return not any(hasattr(module, "_hf_hook") for module in model.modules())


def describe_autocast(autocast: Autocast | None) -> str:
    return "" if autocast is None else f", under autocast to {precision_name(autocast.dtype)}"


def describe_mode(model: nn.Module | None, backward: bool, autocast: Autocast | None = None) -> str:
    passes = ("forward and backward" if backward else "forward") + describe_autocast(autocast)
    if model is None:
        return passes if backward or autocast else ""
    with contextlib.suppress(AttributeError):  # a frozen TorchScript module has no mode
        return f"{'train' if model.training else 'eval'} mode, {passes}"
    return passes


def rebound(program: Callable[..., Any], model: nn.Module) -> Callable[..., Any]:
    """The same callable, on another module in place of the one behind it."""
    if isinstance(program, nn.Module):
        return model
    if isinstance(program, functools.partial):
        return functools.partial(rebound(program.func, model), *program.args, **program.keywords)
    if inspect.ismethod(program):
        return types.MethodType(program.__func__, model)
    return rebound(inspect.unwrap(program), model)

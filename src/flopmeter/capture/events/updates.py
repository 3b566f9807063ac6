"""Tells of each optimizer's step, in a program that does not mark its steps."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Protocol

import torch
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import register_optimizer_step_post_hook

from flopmeter._torch import compiled, hooks
from flopmeter._torch.autograd import current_backward_pass
from flopmeter._torch.callers import is_a_helper_process as is_a_helper_process
from flopmeter._torch.hooks import is_nested_step
from flopmeter.capture.events.model_calls import CompiledCall, named_by


class UpdateListener(Protocol):
    """What is told of the program's optimizer steps."""

    def stepped(self, optimizer: torch.optim.Optimizer) -> None: ...

    def fault(self, error: Exception) -> None: ...


_listeners: list[UpdateListener] = []
# By the id of each optimizer that a running compiled call can reach: the writes to its weights before the call.
_unheard: dict[int, int] = {}


def follow_updates(listener: UpdateListener | None) -> None:
    """Tells this listener of every update from now on, in place of any other."""
    _install()
    _listeners[:] = [] if listener is None else [listener]


@functools.cache
def _install() -> None:
    """Puts the hooks in, once.

    The hook stays, since a compiled optimizer would be compiled again without it.
    """
    register_optimizer_step_post_hook(_after_step)
    compiled.around_compiled_calls(_compiled_call_starts)


def _after_step(optimizer: torch.optim.Optimizer, args: object, kwargs: object) -> None:
    """Runs after each optimizer's step.

    The compiler traces this into nothing, so that the program's graphs stay as they are.
    """
    if not is_dynamo_compiling():
        _tell(optimizer, False)


@hooks.never_compile
def _tell(optimizer: torch.optim.Optimizer, is_compiled: bool) -> None:
    if _unheard:
        _unheard.pop(id(optimizer), None)
    # An optimizer that steps inside backward has one parameter.
    if current_backward_pass() == -1 and (is_compiled or not is_nested_step(2)):
        for listener in _listeners:
            try:
                listener.stepped(optimizer)
            except Exception as error:
                listener.fault(error)


def _compiled_call_starts(call: CompiledCall) -> Callable[[], None]:
    """Looks out for an optimizer's step inside a compiled call.

    No hook runs for a compiled step. It shows in the weights of the optimizers that the function can reach.
    """
    optimizers = []
    try:
        for optimizer in named_by(call, torch.optim.Optimizer) if _listeners else ():
            if id(optimizer) not in _unheard:
                is_its_step = getattr(call.function, "__self__", None) is optimizer
                _unheard[id(optimizer)] = -1 if is_its_step else _writes_to(optimizer)
                optimizers.append(optimizer)
    except Exception as error:
        for listener in _listeners:
            listener.fault(error)

    def ended() -> None:
        for optimizer in optimizers:
            before = _unheard.pop(id(optimizer), None)
            if before is not None and _writes_to(optimizer) != before:
                _tell(optimizer, is_compiled=True)

    return ended


def _writes_to(optimizer: torch.optim.Optimizer) -> int:
    """Counts the writes to the first and the last weight of each group, of which some will have a gradient."""
    ends = (weight for group in optimizer.param_groups for weight in (*group["params"][:1], *group["params"][-1:]))
    with hooks.without_torch_functions():
        return sum(map(hooks.times_written, ends))

"""Tells meters when a backward pass starts and ends."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Protocol

from flopmeter._torch import autograd, hooks
from flopmeter._torch.collectives import when_gradients_are_computed
from flopmeter.capture.watching.audience import HERE


class BackwardListener(Protocol):
    """What is told of the program's backward passes."""

    def backward_starts(self, fills_grads: bool) -> bool:
        """A backward pass is starting. Returns whether to be told when its gradients are computed.

        `fills_grads` is True for `backward`, and False for `autograd.grad`.
        """

    def gradients_computed(self) -> None:
        """All that is left of the pass is to exchange them with other ranks. This may come from another thread."""

    def backward_ended(self) -> None: ...

    def fault(self, error: Exception) -> None: ...


# A meter joins and leaves this in every step. The values mean nothing: a dictionary does both in one operation.
LISTENERS: dict[BackwardListener, None] = {}


@functools.cache
def follow_backward_passes() -> None:
    """Tells those in `LISTENERS` of every backward pass from now on."""
    hooks.around_backward_passes(_around_backward, LISTENERS)


@hooks.compile_only_its_callees
def _around_backward(run: Callable[[], Any], makes_a_graph: bool, fills_grads: bool) -> Any:
    # One that makes a graph is part of a forward pass, as in a gradient penalty. One inside another is recompute, and
    # a hidden one is the compiler's.
    if makes_a_graph or autograd.current_backward_pass() != -1 or HERE.is_hidden:
        return run()
    hooks_to_remove = _tell_of_the_start(run, fills_grads)
    try:
        result = run()
    finally:
        for remove in hooks_to_remove:
            remove()
    _tell_of_the_end()
    return result


@hooks.never_compile
def _tell_of_the_start(run: Callable[[], Any], fills_grads: bool) -> list[Callable[[], None]]:
    hooks_to_remove = []
    for listener in tuple(LISTENERS):
        try:
            if listener.backward_starts(fills_grads) and (
                remove := when_gradients_are_computed(run, functools.partial(_tell_of_the_gradients, listener))
            ):
                hooks_to_remove.append(remove)
        except Exception as error:
            listener.fault(error)
    return hooks_to_remove


@hooks.never_compile
def _tell_of_the_gradients(listener: BackwardListener) -> None:
    try:
        listener.gradients_computed()
    except Exception as error:
        listener.fault(error)


@hooks.never_compile
def _tell_of_the_end() -> None:
    for listener in tuple(LISTENERS):
        try:
            listener.backward_ended()
        except Exception as error:
            listener.fault(error)

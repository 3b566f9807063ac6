"""Applies the costs that `flopmeter.declare` was given, in a watched step."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from flopmeter._torch import hooks
from flopmeter._torch.autograd import python_frames
from flopmeter.capture.scopes.declarations import Declaration, any_module_is_declared, declaration_of
from flopmeter.capture.tensors.trees import tensors_in
from flopmeter.capture.watching.audience import AUDIENCE, HERE, OwnWork
from flopmeter.capture.watching.cached_costs import PendingCost, cost_of_named
from flopmeter.capture.watching.scopes import phase_and_scope, run_in_scope
from flopmeter.core.rows import Phase


@hooks.compile_only_its_callees
def run_declared(
    declaration: Declaration, node: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Runs the program's call of a declared function. In a watched step, the declared cost takes its ops' place."""
    if not _is_charged(is_module=False):
        return function(*args, **kwargs)
    result = run_in_scope(declaration, function, *args, **kwargs)
    _charge(declaration, args, kwargs, result, node)
    return result


@hooks.never_compile
def _is_charged(is_module: bool) -> bool:
    """Whether a declared call that starts now adds its cost to a watched step.

    A declared cost covers the declared calls inside it, but for a declared module's children.
    """
    if not AUDIENCE.watches or HERE.is_hidden:
        return False
    phase, outer = phase_and_scope(next(python_frames()))
    if not isinstance(outer, Declaration):
        return True
    return (phase == "backward" and outer.backward is None) or (is_module and outer.leaves_out_children)


@hooks.never_compile
def _charge(
    declaration: Declaration, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any, node: Any = None
) -> None:
    """Adds a declared call's forward cost now, and its backward cost when autograd reaches its result."""

    def cost(is_backward: bool) -> PendingCost:
        return cost_of_named(*declaration.as_an_op(is_backward, args, kwargs), outputs)

    with OwnWork():
        outputs = list(tensors_in(result))
        if any(output.is_meta for output in outputs):
            return
        _add(cost(is_backward=False), phase_and_scope(next(python_frames()))[0])
        # A kernel that bypasses the dispatcher shows no op in backward, so the graph has to tell.
        node = declaration.node_of(outputs, node)
        if node is not None and declaration.backward is None:
            node.register_prehook(lambda _: AUDIENCE.note(declaration.note_on_backward))
        elif node is not None:
            backward = cost(is_backward=True)
            node.register_prehook(lambda _: _add(backward, "backward"))


def _add(cost: PendingCost, phase: Phase) -> None:
    AUDIENCE.add_product(cost, phase)
    AUDIENCE.add_op(cost, phase)


class DeclaredModules:
    """A hook on every module's call, which is there only while a step is watched and some module has a cost."""

    def __init__(self) -> None:
        self._hook: hooks.HiddenHook | None = None

    def follow_if_wanted(self) -> None:
        if AUDIENCE.watches and any_module_is_declared():
            self._hook = self._hook or hooks.HiddenHook(_choose_a_scope)
            self._hook.switch_on()
        elif self._hook is not None:
            self._hook.switch_off()


DECLARED_MODULES = DeclaredModules()


def _choose_a_scope(module: nn.Module) -> hooks.Around | None:
    """A declared module's call runs in its scope, and a child of one outside that."""
    if torch.compiler.is_compiling():
        return None
    try:
        declaration = declaration_of(module)
        if declaration is not None and _is_charged(is_module=True):
            return functools.partial(_run_declared_module, declaration)
        if isinstance(HERE.scope, Declaration) and HERE.scope.leaves_out_children:
            return _run_outside_the_scope  # a child counts for itself
    except Exception as error:
        AUDIENCE.fault(error)
    return None


@hooks.compile_only_its_callees
def _run_declared_module(
    declaration: Declaration, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    result = run_in_scope(declaration, forward, *args, **kwargs)
    _charge(declaration, (module, *args), kwargs, result)
    return result


@hooks.compile_only_its_callees
def _run_outside_the_scope(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return run_in_scope(None, forward, *args, **kwargs)

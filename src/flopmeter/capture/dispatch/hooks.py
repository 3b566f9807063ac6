"""Follows module calls and optimizer steps. The hooks are global, which leaves fused fast paths on."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from flopmeter._torch.autograd import when_the_step_has_returned
from flopmeter._torch.graphs import HIDDEN_CONVOLUTION, hidden_convolutions, running_line
from flopmeter._torch.hooks import around_every_module
from flopmeter._torch.tensors import is_initialising
from flopmeter.capture.attribution.modules import ModuleRecord
from flopmeter.capture.attribution.sites import Frame, Site
from flopmeter.capture.dispatch.count_state import CountState
from flopmeter.capture.dispatch.declared_charges import charge_module, leaves_out_children
from flopmeter.capture.dispatch.tasks import is_another_tasks
from flopmeter.capture.scopes.declarations import declaration_of
from flopmeter.capture.scopes.scope import IGNORED, Scope
from flopmeter.capture.tensors.shapes import shape_of
from flopmeter.capture.tensors.trees import tensors_in
from flopmeter.core.rows import Phase, Shape


class Failure(NamedTuple):
    """The innermost module that an exception passed through."""

    error_id: int
    where: ModuleRecord
    module: nn.Module
    inputs: tuple[Shape, ...]


_INSTALLED: list[Hooks] = []


@contextlib.contextmanager
def following_optimizers() -> Iterator[None]:
    """Tells every open count of each optimizer's step.

    All counts share one pair of hooks, since a step fails if another thread changes them while it runs them.
    """

    def before(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> Any:
        for hooks in _INSTALLED.copy():
            args, kwargs = hooks.enter_step(optimizer, args, kwargs) or (args, kwargs)
        return args, kwargs

    def after(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        for hooks in _INSTALLED.copy():
            hooks.leave_step(optimizer)

    with register_optimizer_step_pre_hook(before), register_optimizer_step_post_hook(after):
        yield


@contextlib.contextmanager
def without_module_hooks() -> Iterator[None]:
    """Takes every count's hooks away during a block."""
    for hooks in (away := _INSTALLED.copy()):
        hooks.unregister()
    try:
        yield
    finally:
        for hooks in away:
            if hooks in _INSTALLED:
                hooks.register()


class Hooks:
    """Opens a frame for each module call and optimizer step of one count, and closes it afterwards."""

    def __init__(self, count: CountState) -> None:
        self.failure: Failure | None = None
        self._count = count
        self._attribution = count.attribution
        self._index = count.index
        self._thread = threading.get_ident()
        self._registered = contextlib.ExitStack()

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with self._registered:
            self.register()
            _INSTALLED.append(self)
            try:
                yield
            finally:
                _INSTALLED.remove(self)

    def register(self) -> None:
        self._registered.enter_context(around_every_module(self._enter_module, self._leave_module))

    def unregister(self) -> None:
        self._registered.close()

    def _enter_module(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if self._count.shares_its_thread and is_another_tasks(self._count):
            return
        record = self._index.by_id.get(id(module))
        if threading.get_ident() != self._thread:
            self._count.missed_work.module_ran_in_thread(module, is_ours=record is not None)
            return
        caller = self._attribution.current()
        record = record or self._index.find(module, caller.module)
        # A module's forward that runs during backward is being run again.
        phase: Phase = "recompute" if caller.phase in ("backward", "recompute") else "forward"
        scope = declaration_of(module) or (caller.scope and _inherited_scope(caller))
        frame = self._attribution.open(module, caller, self._attribution.site_of(record, phase, scope))
        if record.first_call is None:
            self._first_call(record, module, args, frame)
        if record.graph_lines:
            frame.redirect = functools.partial(self._site_in_graph, module, frame.site)
        for hidden in record.hidden_ops:
            self._charge_hidden(hidden, module, args)
        self._count.module_calls += 1

    def _first_call(self, record: ModuleRecord, module: nn.Module, args: tuple[Any, ...], frame: Frame) -> None:
        """Learns what it can from a module's first call. A lazy module's making of its weights is not counted."""
        record.first_call = self._count.module_calls
        for arg in args[1:]:
            if isinstance(arg, torch.Tensor) and arg.dtype == torch.int64 and arg.ndim == 2:
                record.choices_per_token = arg.size(1) if isinstance(arg.size(1), int) else None
        if isinstance(module, (torch.jit.ScriptModule, torch.fx.GraphModule)):
            record.hidden_ops = self._count.missed_work.module_started(module)
            record.graph_lines = self._index.records_by_line(module)
        self._count.look_for_autocast(record)
        if is_initialising(module):

            def while_initialising() -> Site | None:
                if is_initialising(module):
                    return self._attribution.site_of(record, "forward", IGNORED)
                frame.redirect = None
                self._count.on_found(module)
                return None

            frame.redirect = while_initialising

    def _site_in_graph(self, module: nn.Module, own: Site) -> Site | None:
        """The site of an op in an exported program, whose modules are never called."""
        record = (own.module.graph_lines or {}).get(running_line(module))
        return None if record is None else self._attribution.site_of(record, own.phase, own.scope)

    def _charge_hidden(self, op: str, module: nn.Module, args: tuple[Any, ...]) -> None:
        """Counts a TorchScript op that bypasses the dispatcher. Any but a convolution is unknown."""
        calls = hidden_convolutions(module, args) if op == HIDDEN_CONVOLUTION else None
        if calls is None:
            self._count.charge(op, {}, None)
        for call in calls or ():
            result = call.pop("result")
            self._count.charge("aten::mkldnn_convolution", call, result)

    def _leave_module(self, module: nn.Module, args: tuple[Any, ...], *outcome: Any) -> None:
        """Closes a call's frame, and notes its outputs, its declared cost or its error."""
        if threading.get_ident() != self._thread or (frame := self._attribution.close(module)) is None:
            return
        kwargs, result = outcome if len(outcome) == 2 else ({}, None)  # torch drops kwargs after an error
        record = frame.site.module
        error = sys.exc_info()[1] if result is None else None
        if error is not None:
            if self.failure is None or self.failure.error_id != id(error):
                self.failure = Failure(id(error), record, module, tuple(map(shape_of, tensors_in(args))))
            return
        if record.outputs is None and type(record.module) is type(module):
            record.note_outputs(result)
        if frame.site.scope is not None and frame.site.scope is declaration_of(module):
            charge_module(self._count, frame.site, module, args, kwargs, result)
        if self._count.missed_work.unwritten:
            self._count.missed_work.check_outputs(result, record)

    def enter_step(
        self, optimizer: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        """Opens the optimizer's phase. A closure is wrapped, so that its ops are forward and backward again."""
        if threading.get_ident() != self._thread or is_another_tasks(self._count):
            return None
        if self._count.log is not None:
            self._count.log.optimizer_steps(optimizer)
        caller = self._attribution.current()
        module = caller.module
        frame = self._attribution.open(optimizer, caller, self._attribution.site_of(module, "optimizer"))
        # No hook runs after a step that raises. So ops check that it still runs, once it may have stopped.
        frame.after_a_range = when_the_step_has_returned(functools.partial(self._attribution.close, optimizer))
        if callable(kwargs.get("closure")):
            return args, kwargs | {"closure": self._as_forward(kwargs["closure"], module)}
        if len(args) == 2 and callable(args[1]):
            return (args[0], self._as_forward(args[1], module)), kwargs
        return None

    def _as_forward(self, closure: Callable[..., Any], module: ModuleRecord) -> Callable[..., Any]:
        def forward(*args: Any, **kwargs: Any) -> Any:
            self._attribution.open(closure, self._attribution.current(), self._attribution.site_of(module, "forward"))
            try:
                return closure(*args, **kwargs)
            finally:
                self._attribution.close(closure)

        return forward

    def leave_step(self, optimizer: torch.optim.Optimizer) -> None:
        if threading.get_ident() == self._thread:
            self._attribution.close(optimizer)


def _inherited_scope(caller: Site) -> Scope | None:
    """The caller's scope, if it also covers the modules that are called in it."""
    return None if caller.phase == "backward" or leaves_out_children(caller.scope) else caller.scope

"""Sees each outermost call of a model, and nothing inside it.

One global hook waits for a call. It then takes itself away and leaves a hook for that call's end, so the modules
inside run as they always do, compiled code never meets a hook, and a model that is saved between calls holds none.
"""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import nn

from flopmeter._torch import hooks
from flopmeter._torch.autograd import current_node, next_sequence_number

current_backward, has_modes, nodes_made = hooks.current_backward, hooks.has_modes, next_sequence_number
tables_of_children = hooks.tables_of_children


class Listener(Protocol):
    def wants(self, module: nn.Module) -> bool:
        """If not, the module's children are the outermost calls."""

    def called(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None: ...

    def expect(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """A call whose end will not be seen."""

    def returned(self, output: Any) -> None: ...

    def stepped(self, optimizer: torch.optim.Optimizer) -> None: ...


class OutermostCalls:
    """`on_fault` takes whatever the listener raises, so that the program never sees it."""

    def __init__(self, listener: Listener, on_fault: Callable[[Exception], None]) -> None:
        self._listener = listener
        self._on_fault = on_fault
        self._id = hooks.new_hook_id()
        self._thread: int | None = None
        self._running: nn.Module | None = None
        self._is_recompute = False

    def start(self) -> None:
        """In this thread."""
        self._thread = threading.get_ident()
        self.look_for_compiler()
        hooks.global_pre_hooks[self._id] = self._before
        hooks.before_steps[self._id], hooks.after_steps[self._id] = self._before_step, self._after_step

    def stop(self) -> None:
        self._thread = None
        for table in (hooks.global_pre_hooks, hooks.before_steps, hooks.after_steps):
            table.pop(self._id, None)
        if self._running is not None:  # an interrupt skips the hook at a call's end
            hooks.remove_post_hook(self._running, self._id)
            self._running = None
        callbacks = hooks.compile_callbacks()
        if callbacks is not None and self._hide in callbacks[0]:
            callbacks[0].remove(self._hide)
            callbacks[1].remove(self._unhide)

    def look_for_compiler(self) -> None:
        """The compiler may be imported late, and resetting it drops its callbacks."""
        callbacks = hooks.compile_callbacks()
        if callbacks is not None and self._hide not in callbacks[0]:
            callbacks[0].append(self._hide)
            callbacks[1].append(self._unhide)

    def _hide(self, *_: object) -> None:
        """Code compiled with a global hook would be compiled again without it."""
        hooks.global_pre_hooks.pop(self._id, None)
        try:
            is_ours = self._running is None and threading.get_ident() == self._thread
            if is_ours and (call := hooks.call_being_compiled()) is not None and self.follow_directly(call[0]):
                self._listener.expect(*call)
        except Exception as error:
            self._on_fault(error)

    def follow_directly(self, module: nn.Module) -> bool:
        """`compile()` on one of torch's own classes compiles the code that runs hooks, so none can see its calls."""
        own = hooks.compiled_call(module)
        if own is None or getattr(own, "watcher", None) is self or not self._listener.wants(module):
            return False

        def call(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or threading.get_ident() != self._thread or self._running is not None:
                return own(*args, **kwargs)
            output = None
            self._started(module, args, kwargs)
            try:
                output = own(*args, **kwargs)
            finally:
                self._after(module, args, output)
            return output

        call.watcher = self  # type: ignore[attr-defined]
        hooks.set_compiled_call(module, call)
        return True

    def _started(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._running, self._is_recompute = module, current_node() is not None
        hooks.global_pre_hooks.pop(self._id, None)
        try:
            if not self._is_recompute:
                self._listener.called(module, args, kwargs)
        except Exception as error:
            self._on_fault(error)

    def _unhide(self, *_: object) -> None:
        if self._thread is not None and self._running is None:
            hooks.global_pre_hooks[self._id] = self._before

    def _before(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if torch.compiler.is_compiling() or threading.get_ident() != self._thread:
            return
        try:
            if not self._listener.wants(module):
                return
            hooks.add_post_hook(module, self._id, self._after)
            self._started(module, args, hooks.keywords_of_the_call())
        except Exception as error:
            self._on_fault(error)

    def _after(self, module: nn.Module, args: object, output: Any) -> None:
        if torch.compiler.is_compiling() or module is not self._running:
            return
        try:
            self._running = None
            hooks.remove_post_hook(module, self._id)
            hooks.global_pre_hooks[self._id] = self._before
            if not self._is_recompute:
                self._listener.returned(output)
        except Exception as error:
            self._on_fault(error)

    def _before_step(self, *_: object) -> None:
        if not torch.compiler.is_compiling() and threading.get_ident() == self._thread:
            # Only the last hook may add or remove others, as a count does, since torch is still looping over them.
            hooks.after_steps.move_to_end(self._id)

    def _after_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if torch.compiler.is_compiling():
            hooks.break_graph()  # `step` has a break of its own already, and this hook then runs uncompiled
            return
        try:
            if threading.get_ident() == self._thread and current_node() is None and not hooks.is_nested_step():
                self._listener.stepped(optimizer)
        except Exception as error:
            self._on_fault(error)

    for _hook in (_before, _after, _before_step, _after_step):
        hooks.never_compile(_hook)


def is_usual_backward() -> bool:
    """Called inside one: whether it makes every gradient, and no graph of its own."""
    return hooks.makes_every_gradient() and not torch.is_grad_enabled()


def prepare_process() -> None:
    """torch warns of global hooks at each call of a compiled module, although this one is gone by then."""
    warnings.filterwarnings("ignore", hooks.GLOBAL_HOOKS_WARNING)


def runs_optimised_code() -> bool:
    """Whether anything is compiled or CUDA-graphed, so that an eager step would differ from the others."""
    return hooks.has_compiled() or hooks.has_cuda_graphs()

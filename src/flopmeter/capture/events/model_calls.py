"""Sees each outermost call of a model, and nothing inside it, in every step.

One global hook waits for a call, and is away until that call ends. So the modules inside run as they always do, and
no model ever holds anything of flopmeter's.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, is_grad_enabled, nn

from flopmeter._torch import autograd, compiled, hooks, quiet_mode
from flopmeter._torch.autograd import current_backward_pass
from flopmeter._torch.compiled import CompiledCall as CompiledCall
from flopmeter._torch.hooks import HiddenHook as HiddenHook
from flopmeter._torch.hooks import has_function_mode
from flopmeter.analysis.jobs.phases import Mark
from flopmeter.capture.events.phase_marks import PhaseMarks
from flopmeter.capture.tensors.trees import SCALARS

Wanted = TypeVar("Wanted")
_Key = tuple[Any, ...]

_MOST_LISTED = 8  # items that are looked at in a list, such as one of optimizers
_MOST_REMEMBERED = 4096
_MOST_UNHEARD = 64  # calls in a step, after which the listener is told again
_CALLED = Mark.CALLED  # a plain name is much quicker to look up


class CallListener(Protocol):
    """What `ModelCalls` tells of the program's calls."""

    def is_model(self, module: nn.Module) -> bool:
        """Whether a module is a model. If not, as for a loss, the models that it calls are the outermost ones."""

    def called(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        """Adds its note of the call to `calls`. It returns the note if that can serve for any call of these shapes."""

    def returned(self) -> None: ...

    def called_compiled(self, call: CompiledCall) -> bool:
        """A compiled function was called outside any model. No hook will see the models that it calls.

        Returns whether it stands for a model's call.
        """


_following: weakref.WeakSet[ModelCalls] = weakref.WeakSet()


class ModelCalls:
    """Tells a listener of each outermost call of a model, and marks its start.

    `on_fault` takes whatever the listener raises, so that the program never sees it.

    It follows the calls of `thread`, or of every thread while that is None. While `may_repeat_notes` is set, a call
    like an earlier one gets that one's note in `calls`, and the listener is not told. That keeps most steps cheap.
    While it `is_shared`, several threads step at once, and the hook stays for the others during one's call.
    """

    def __init__(
        self, listener: CallListener, calls: list[Any], marks: PhaseMarks, on_fault: Callable[[Exception], None]
    ) -> None:
        self.calls = calls
        self.may_repeat_notes = self.follows_training_to_other_threads = self.is_shared = False
        self._has_met_a_closure = False
        self._marks = marks
        self._notes: dict[_Key, object] = {}
        self._models: dict[int, weakref.ref[nn.Module]] = {}  # those that have notes
        self._listener = listener
        self._on_fault = on_fault
        self.hook = hooks.HiddenHook(self._choose)  # calls are followed while it is switched on
        self._threads_in_calls: set[int | None] = set()
        _following.add(self)
        _follow_compiled_calls()

    @property
    def thread(self) -> int | None:
        return self.hook.chosen_in

    @thread.setter
    def thread(self, thread: int | None) -> None:
        self.hook.chosen_in = thread

    @property
    def is_in_a_call(self) -> bool:
        return threading.get_ident() in self._threads_in_calls

    def _is_outermost_here(self) -> bool:
        """Whether a call that starts now is one of the step's own.

        A call in a backward pass is recompute, and one that TorchScript traces would record the meter's ops.
        """
        if self.thread is not None and self.thread != threading.get_ident():
            return False
        return not (self.is_in_a_call or autograd.is_in_backward() or hooks.is_jit_tracing())

    def _has_training_moved(self) -> bool:
        return self.follows_training_to_other_threads and is_grad_enabled() and not autograd.is_in_backward()

    def _choose(self, module: nn.Module) -> hooks.Around | None:
        """How an outermost call of a model is run. In `thread`, the hook itself knows the models that have notes."""
        try:
            if id(module) in self._models and self._has_training_moved():
                self.thread = threading.get_ident()
            if not torch.compiler.is_compiling() and self._is_outermost_here() and self._listener.is_model(module):
                return self._run
        except Exception as error:
            self._on_fault(error)
        return None

    @hooks.compile_only_its_callees
    def _run_a_known_model(self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Runs a call in `thread` that may be like an earlier one, whose note then serves again."""
        if self.calls and self.may_repeat_notes and not self._has_met_a_closure and hooks.running_step():
            # An optimizer may call its closure again on the same samples, which only the listener can tell.
            self._has_met_a_closure, self.may_repeat_notes = True, False
        note = self._notes.get(_key_of(module, args, kwargs)) if self.may_repeat_notes else None
        if note is None or len(self.calls) >= _MOST_UNHEARD or self._threads_in_calls:
            return self._run(module, forward, *args, **kwargs)
        self.calls.append(note)
        if self._marks.is_divided:
            try:
                self._marks.mark(_CALLED)
            except Exception as error:
                self._on_fault(error)
        self._threads_in_calls.add(thread := self.hook.chosen_in)
        try:
            return self.hook.run_without(forward, args, kwargs)
        finally:
            self._threads_in_calls.discard(thread)

    @hooks.compile_only_its_callees
    def _run(self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Runs a call, and tells the listener of its start and its end."""
        if not self._started(module, args, kwargs):
            return forward(*args, **kwargs)
        try:
            # While any thread may call, a helper's long call must not hide the main thread's.
            if self.is_shared or (self.thread is None and threading.current_thread() is not threading.main_thread()):
                return forward(*args, **kwargs)
            return self.hook.run_without(forward, args, kwargs)
        finally:
            self.call_ended()

    @hooks.never_compile
    def _started(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Tells the listener of a call. Returns False if it is no outermost call after all."""
        if torch.compiler.is_compiling() or not self._is_outermost_here():
            return False
        try:
            with hooks.without_torch_functions():
                note = self._listener.called(module, args, kwargs)
            if note is not None and (key := _key_of(module, args, kwargs)):
                self._remember(module, key, note)
            self._marks.mark(_CALLED)
        except Exception as error:
            self._on_fault(error)
        self._threads_in_calls.add(threading.get_ident())
        return True

    def _remember(self, module: nn.Module, key: _Key, note: object) -> None:
        """Keeps a call's note for later ones with the same key, until its module is gone."""
        notes, models, chosen, place = self._notes, self._models, self.hook.chosen, id(module)

        def forget(_: object) -> None:  # another module may get this one's id
            notes.clear()
            models.pop(place, None)
            chosen.pop(place, None)

        if len(notes) >= _MOST_REMEMBERED:
            notes.clear()
        if place not in models:
            models[place] = weakref.ref(module, forget)
            chosen[place] = self._run_a_known_model
        notes[key] = note

    @hooks.never_compile
    def call_ended(self) -> None:
        self._threads_in_calls.discard(threading.get_ident())
        try:
            if self.hook.is_on:
                self._listener.returned()
        except Exception as error:
            self._on_fault(error)

    def compiled_call_starts(self, call: CompiledCall) -> bool:
        """Whether it is an outermost call, whose end must be told. A compiled method of a model is that model's."""
        if not (self.hook.is_on and self._is_outermost_here()):
            return False
        owner: Any = call.function.__self__ if inspect.ismethod(call.function) else call.function
        try:
            with hooks.without_torch_functions():
                if issubclass(type(owner), nn.Module) and self._listener.is_model(owner):
                    self._listener.called(owner, call.args, call.kwargs)
                    self._marks.mark(_CALLED)
                elif self._listener.called_compiled(call):
                    self._marks.mark(_CALLED)
        except Exception as error:
            self._on_fault(error)
        self._threads_in_calls.add(threading.get_ident())
        return True


@hooks.never_compile
def _key_of(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Key:
    """The same for calls of one module on plain tensors of the same shapes. Empty for any other call."""
    if has_function_mode():  # which would see the shapes being read
        return ()
    key: _Key = (id(module), is_grad_enabled(), current_backward_pass(), *kwargs)
    try:
        for value in (*args, *kwargs.values()):
            if type(value) is Tensor:
                key += (value.shape,)
            elif type(value) not in SCALARS:
                return ()
    except RuntimeError:  # a nested tensor has no shape
        return ()
    return key


@functools.cache
def _follow_compiled_calls() -> None:
    """Keeps hooks and modes out of compiled calls, and tells every `ModelCalls` of them."""

    def starts(call: CompiledCall) -> Callable[[], None]:
        hooks.send_hidden_hooks_away()
        quiet_mode.before_compiled_code()
        told = [calls for calls in list(_following) if calls.compiled_call_starts(call)]

        def ended() -> None:
            hooks.bring_hidden_hooks_back()
            for calls in told:
                calls.call_ended()

        return ended

    compiled.around_compiled_calls(starts)


def named_by(call: CompiledCall, kind: type[Wanted]) -> Iterator[Wanted]:
    """What a compiled function can plainly reach, of one class: its arguments, closure, globals and attributes."""
    function = call.function.__func__ if inspect.ismethod(call.function) else call.function
    reached: list[Any] = [*call.args, *call.kwargs.values()]
    if inspect.ismethod(call.function):  # of a trainer, say
        reached += [call.function.__self__, *getattr(call.function.__self__, "__dict__", {}).values()]
    if inspect.isfunction(function):
        reached += map(function.__globals__.get, function.__code__.co_names)
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # it is empty
                reached.append(cell.cell_contents)
    reached += [item for value in reached if type(value) in (list, tuple) for item in value[:_MOST_LISTED]]
    return (value for value in reached if issubclass(type(value), kind))

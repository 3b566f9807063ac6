"""Hooks on modules, optimizers and backward passes that touch no model, and that torch.compile does not see."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sized
from functools import partial
from sys import _getframe
from threading import get_ident
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.modules import module as modules

from flopmeter._torch.autograd import MODULE_CALL, OPTIMIZER_STEP

AnyFunction = TypeVar("AnyFunction", bound=Callable[..., Any])
Around = Callable[..., Any]

any_autocast = torch._C._is_any_autocast_enabled
is_jit_tracing = torch._C._get_tracing_state
# Inside it, reading a tensor's shape runs no `__torch_function__` of the program's.
without_torch_functions = torch._C.DisableTorchFunction

has_function_mode = torch._C._is_torch_function_mode_enabled


_PRE_HOOKS: dict[int, Any] = modules._global_forward_pre_hooks
# A hook after every forward has an entry in each of these.
_AFTER_FORWARD: tuple[dict[int, Any], ...] = (
    modules._global_forward_hooks_with_kwargs,
    modules._global_forward_hooks_always_called,
    modules._global_forward_hooks,
)
_ALL_GLOBAL_HOOKS = (_PRE_HOOKS, *_AFTER_FORWARD, modules._global_backward_hooks, modules._global_backward_pre_hooks)
_own_ids: set[int] = set()  # of all flopmeter's global hooks


def never_compile(function: AnyFunction) -> AnyFunction:
    """Keeps the compiler off a function's frame and off those that it calls. A compiled caller can still inline it."""
    return _skipped(function, torch._C._dynamo.eval_frame._FrameAction.SKIP)


def compile_only_its_callees(function: AnyFunction) -> AnyFunction:
    """Keeps the compiler off a function's own frame, for one that stands between two of the program's."""
    return _skipped(function, torch._C._dynamo.eval_frame._FrameAction.DEFAULT)


def _skipped(function: AnyFunction, for_callees: Any) -> AnyFunction:
    frames = torch._C._dynamo.eval_frame
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(frames._FrameAction.SKIP, for_callees))
    return function


class HiddenHook:
    """A global hook that has chosen calls of modules run as `around(module, forward, *args, **kwargs)`.

    `choose` gives the `around` for a module's call, or None. In the thread `chosen_in` it is not asked about the
    modules whose ids are in `chosen`.

    The hook is cheap to switch, and can be sent away from the compiler. Compiled code checks which global hooks there
    are, and is compiled again if that has changed.
    """

    def __init__(self, choose: Callable[[nn.Module], Around | None]) -> None:
        self.is_on = False
        self.chosen: dict[int, Around] = {}
        self.chosen_in: int | None = None
        self._choose, self._hook = choose, self._before
        self._id = _new_own_id()
        _hidden_ids.add(self._id)
        for ids in (_own_ids, _hidden_ids):
            weakref.finalize(self, ids.discard, self._id)

    @never_compile
    def _before(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        """Changes a local variable of torch's. A hook for the call's end would have to be stored on the module."""
        around = self.chosen.get(id(module))
        if around is None or self.chosen_in != get_ident():
            around = self._choose(module)
        if around is not None and (frame := _getframe(2)).f_code is MODULE_CALL:  # past torch's inner function
            cell = frame.f_locals["inner"].__closure__[_FORWARD_CELL]
            cell.cell_contents = partial(around, module, cell.cell_contents)

    def switch_on(self) -> None:
        self.is_on = True
        (_away if _absences else _PRE_HOOKS)[self._id] = self._hook

    def switch_off(self) -> None:
        self.is_on = False
        (_away if _absences else _PRE_HOOKS).pop(self._id, None)

    @compile_only_its_callees
    def run_without(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Calls a function with the hook out of its way. It stays on, unless it is switched off meanwhile."""
        _PRE_HOOKS.pop(self._id, None)
        try:
            return function(*args, **kwargs)
        finally:
            if self.is_on:
                (_away if _absences else _PRE_HOOKS)[self._id] = self._hook


_hidden_ids: set[int] = set()
_away: dict[int, Any] = {}  # the hidden hooks that are on, while they have been sent away
_absences = 0
_lock = threading.RLock()
# Told after each change, for other things that compiled code must not meet.
on_going_away_or_back: list[Callable[[], None]] = []


def send_hidden_hooks_away() -> None:
    global _absences
    with _lock:
        _absences += 1
        for hook_id in _hidden_ids.intersection(_PRE_HOOKS):
            if (hook := _PRE_HOOKS.pop(hook_id, None)) is not None:
                _away[hook_id] = hook
    for tell in on_going_away_or_back:
        tell()


def are_hidden_hooks_away() -> bool:
    """Whether the hidden hooks have been sent away, as they are while compiled code runs."""
    return _absences > 0


def bring_hidden_hooks_back() -> None:
    global _absences
    with _lock:
        _absences -= 1
        if not _absences:
            _PRE_HOOKS.update(_away)
            _away.clear()
    for tell in on_going_away_or_back:
        tell()


@contextlib.contextmanager
def around_every_module(before: Callable[..., None], after: Callable[..., None]) -> Iterator[None]:
    """Global hooks during a block. `after` is given a call's keywords, and also runs when the call raises."""
    hook_id = _new_own_id()
    try:
        for hooks, entry in zip(_AFTER_FORWARD, (True, True, after), strict=True):
            hooks[hook_id] = entry
        _PRE_HOOKS[hook_id] = before
        yield
    finally:
        for hooks in (_PRE_HOOKS, *reversed(_AFTER_FORWARD)):
            hooks.pop(hook_id, None)
        _own_ids.discard(hook_id)


def _new_own_id() -> int:
    _keep_out_of_the_warning()
    _own_ids.add(hook_id := torch.utils.hooks.RemovableHandle(_PRE_HOOKS).id)
    return hook_id


@functools.cache
def _keep_out_of_the_warning() -> None:
    """Keeps flopmeter's hooks from setting off torch's warning on global hooks.

    A compiled module warns at each call if there is a global hook, and a program may have made warnings errors. A
    filter would not do: adding one makes Python repeat the warnings that it has already shown.
    """

    def has_any_of_the_programs() -> bool:
        return not all(map(_own_ids.issuperset, _ALL_GLOBAL_HOOKS))

    modules._has_any_global_hook = has_any_of_the_programs


def _place_of_forward() -> int:
    """Finds the closure cell in which `_call_impl` keeps a module's `forward` while it runs hooks."""
    inner = next(part for part in MODULE_CALL.co_consts if getattr(part, "co_name", "") == "inner")
    return int(inner.co_freevars.index("forward_call"))


_FORWARD_CELL = _place_of_forward()


def is_nested_step(own_frames: int = 1) -> bool:
    """Whether an optimizer's step was called by another, as a subclass's or a wrapper's.

    Call it from a hook, which is `own_frames` deep. It runs in every step, and each frame that it looks at costs.
    """
    try:
        frame: FrameType | None = _getframe(own_frames + 2)  # past the step that runs the hook
    except ValueError:  # nothing called that step
        return False
    frames_left = 6
    while frame is not None and frames_left:
        if frame.f_code is OPTIMIZER_STEP:
            return True
        frame, frames_left = frame.f_back, frames_left - 1
    return False


@never_compile
def running_step() -> FrameType | None:
    """The frame of the optimizer's step that is running in this thread, as when it calls its closure."""
    frame: FrameType | None = _getframe(1)
    while frame is not None and frame.f_code is not OPTIMIZER_STEP:
        frame = frame.f_back
    return frame


def around_backward_passes(around: Callable[..., Any], listeners: Sized) -> None:
    """Makes `backward` and `grad` call `around(run, makes_a_graph, fills_grads)` while there are `listeners`.

    It must call `run()`.
    """
    autograd: Any = torch.autograd
    run_engine = autograd._engine_run_backward

    @compile_only_its_callees
    def run_through(roots: Any, seeds: Any, keeps_graph: bool, create_graph: bool, *args: Any, **kwargs: Any) -> Any:
        if not listeners:
            return run_engine(roots, seeds, keeps_graph, create_graph, *args, **kwargs)
        run = partial(run_engine, roots, seeds, keeps_graph, create_graph, *args, **kwargs)
        return around(run, create_graph, kwargs.get("accumulate_grad", True))

    autograd._engine_run_backward = run_through


def around_waits_for_workers(around: Callable[[Callable[[], Any]], Any]) -> None:
    """Makes a `DataLoader` with workers get each batch through `around(fetch)`, which must return `fetch()`."""
    iterator: Any = torch.utils.data.dataloader._MultiProcessingDataLoaderIter
    next_data = iterator._next_data

    @compile_only_its_callees
    def fetch_through(self: Any) -> Any:
        return around(partial(next_data, self))

    iterator._next_data = fetch_through


def times_written(tensor: torch.Tensor) -> int:
    """How often a tensor has been changed in place. Writes through `.data` are not counted."""
    return 0 if tensor.is_inference() else int(tensor._version)

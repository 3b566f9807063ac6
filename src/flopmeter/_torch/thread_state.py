"""The switches and the stacks of modes that torch keeps for each thread."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

import torch

from flopmeter._torch.autocast import AutocastState


class ThreadState:
    """This thread's gradient mode, autocast and modes, as they are now."""

    def __init__(self) -> None:
        self._has_gradients = torch.is_grad_enabled()
        self._autocast = AutocastState()
        self._dispatch_modes = torch.utils._python_dispatch._get_current_dispatch_mode_stack()
        self._function_modes = torch.overrides._get_current_function_mode_stack()

    def put_back(self) -> None:
        while torch._C._len_torch_function_stack():
            torch._C._pop_torch_function_stack()
        while torch._C._len_torch_dispatch_stack():
            torch._C._pop_torch_dispatch_stack(None)
        torch._C._set_grad_enabled(self._has_gradients)
        self._autocast.put_back()
        for mode in self._dispatch_modes:
            torch._C._push_on_torch_dispatch_stack(mode)
        for function_mode in self._function_modes:
            torch._C._push_on_torch_function_stack(function_mode)


class _Blocks(threading.local):
    """How many blocks this thread has open, and the setting from before the first."""

    open = 0
    was_enabled = True


_blocks = _Blocks()


@contextlib.contextmanager
def backward_on_this_thread() -> Iterator[None]:
    """Turns autograd's own threads off. The blocks of asyncio tasks may end in any order."""
    if not _blocks.open:
        _blocks.was_enabled = torch._C._is_multithreading_enabled()
    torch._C._set_multithreading_enabled(False)
    _blocks.open += 1
    try:
        yield
    finally:
        _blocks.open -= 1
        if not _blocks.open:
            torch._C._set_multithreading_enabled(_blocks.was_enabled)

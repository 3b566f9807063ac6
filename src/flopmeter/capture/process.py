"""What counting changes in the whole process. The first count sets it up, and the last one undoes it."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator

import torch

from flopmeter._torch import compiled, dispatch, overrides
from flopmeter.capture.dispatch.hooks import following_optimizers, without_module_hooks
from flopmeter.capture.dispatch.mode import CountingMode
from flopmeter.capture.special.higher_order import AUTOGRAD_KERNELS
from flopmeter.capture.special.library_functions import LIBRARY_FUNCTIONS
from flopmeter.capture.special.math_attention import math_attention

_lock = threading.Lock()
_users = 0
_undo = contextlib.ExitStack()


@contextlib.contextmanager
def prepared_for_counting() -> Iterator[None]:
    """Turns compilation off and puts flopmeter's kernels in, for as long as any count is open."""
    global _users, _undo
    with _lock:
        if not _users:
            _follow_exports()
            with contextlib.ExitStack() as changes:
                # Compiled code stays cached, and is used again afterwards.
                changes.enter_context(torch.compiler.set_stance("force_eager"))
                changes.enter_context(overrides.math_attention_through(math_attention))
                changes.enter_context(overrides.higher_order_autograd_through(AUTOGRAD_KERNELS))
                changes.enter_context(overrides.higher_order_ops_reaching(CountingMode))
                changes.enter_context(LIBRARY_FUNCTIONS.for_counts())
                changes.enter_context(following_optimizers())
                _undo = changes.pop_all()
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _undo.close()


@functools.cache
def _follow_exports() -> None:
    compiled.around_exports(_out_of_an_exports_way)


@contextlib.contextmanager
def _out_of_an_exports_way() -> Iterator[None]:
    """An export only traces, so it is no work. It needs the compiler, and a strict one fails on any global hook."""
    with contextlib.ExitStack() as changes:
        if _users:
            changes.enter_context(torch.compiler.set_stance("default"))
            changes.enter_context(without_module_hooks())
            for mode in reversed(dispatch.active_modes()):
                if isinstance(mode, CountingMode):
                    mode.__exit__()
                    changes.callback(mode.__enter__)
        yield

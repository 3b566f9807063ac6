"""Keeps Ctrl-C from cutting short the code that changes the process, or that puts it back."""

from __future__ import annotations

# `signal` wraps this in enums, which makes each call ten times as slow.
import _signal  # type: ignore[import-not-found]  # noqa: PLC2701
import contextlib
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def interrupts_held() -> Iterator[None]:
    """Raises a Ctrl-C that comes during a short block only at its end. A program's own handler is left alone."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or _signal.getsignal(_signal.SIGINT) is not _signal.default_int_handler:
        yield
        return
    held = []
    try:
        _signal.signal(_signal.SIGINT, lambda number, frame: held.append(number))
        yield
    finally:
        _signal.signal(_signal.SIGINT, _signal.default_int_handler)
        if held:
            raise KeyboardInterrupt

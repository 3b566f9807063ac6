"""Ends the usual steps of a program that does not mark its steps. `Backlog` says why that is done apart."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable

import torch

from flopmeter.capture.events.updates import UpdateListener
from flopmeter.live.backlog import Backlog


class UsualUpdates:
    """Puts a step in the backlog if there is room, and its optimizer is the expected one. `finder` gets the others."""

    def __init__(self, finder: UpdateListener, backlog: Backlog, lock: threading.RLock) -> None:
        self._finder, self._backlog, self._lock = finder, backlog, lock
        self._expected: Callable[[], object] = _nothing
        self._number = 0

    def expect(self, optimizer: torch.optim.Optimizer | None, number: int) -> None:
        """This optimizer, which has this number, is the only one of the last two steps."""
        self._expected, self._number = _nothing if optimizer is None else weakref.ref(optimizer), number

    @property
    def is_next_step_usual(self) -> bool:
        return self._backlog.room > 0 and self._expected() is not None

    def stepped(self, optimizer: torch.optim.Optimizer) -> None:
        with self._lock:
            if self._backlog.room > 0 and self._expected() is optimizer:
                self._backlog.add({}, self._number)
            else:
                self._finder.stepped(optimizer)

    def fault(self, error: Exception) -> None:
        self._finder.fault(error)


def _nothing() -> None:
    return None

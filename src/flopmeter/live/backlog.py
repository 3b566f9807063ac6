"""The usual steps that have ended, and are not in a meter's books yet.

A step leaves the processor's caches cold, so each function and object that is touched after it costs microseconds.
So a usual step touches as few as it can. It waits here, and is entered with others once something is due.
"""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any

from flopmeter.capture.events.loader_waits import loader_waits
from flopmeter.capture.events.phase_marks import PhaseMarks, StepEnd
from flopmeter.live.sinks.open_window import OpenWindowFile

_LONGEST = 256  # steps

# Its models' calls, its sizes, its optimizer's number, and its end: by the host's clock, and as it is marked.
WaitingStep = tuple[tuple[Any, ...], dict[str, Any], int, float, StepEnd]


class Backlog:
    """A usual step is timed, is neither watched nor divided into phases, and overlaps no other.

    While there is `room`, the next step may be taken for one. `on_due` is called when a step ends too late to wait.
    `calls` has the notes of the open step's calls. A source that keeps more than those sets `take_calls`, which is
    then asked for them.
    """

    def __init__(
        self, marks: PhaseMarks, now: Callable[[], float], file: OpenWindowFile | None, on_due: Callable[[], None]
    ) -> None:
        self.steps: collections.deque[WaitingStep] = collections.deque()
        self.room = 0
        self.calls: list[Any] = []
        self.take_calls: Callable[[], tuple[Any, ...]] | None = None
        self._marks, self._now, self._file, self._on_due = marks, now, file, on_due
        self._compilations, self._loader_waits = marks.compilations, loader_waits()
        self._events = marks.events
        self._due_at = self.last_ended = 0.0

    def make_room(self, steps: float, since: float, seconds: float) -> None:
        """So many steps may wait, from the one that began at `since`, until these seconds have passed."""
        self._events = self._marks.events
        self.last_ended, self._due_at = since, since + seconds
        self.room = int(min(steps, self._marks.undivided_steps_left, _LONGEST))

    def add(self, sizes: dict[str, Any], optimizer: int = 0) -> None:
        """Adds a step that ends now, for which there is room."""
        if self.take_calls is None:
            calls = tuple(self.calls)
            self.calls.clear()
        else:
            calls = self.take_calls()
        self._marks.moved_at = now = self._now()
        moment = now if self._events is None else self._events.now()
        end = moment, self._compilations.begun, self._loader_waits.seconds
        self.steps.append((calls, sizes, optimizer, now, end))
        self.room -= 1
        if self._file is not None:
            self._file.add_step(now - self.last_ended, now)
        self.last_ended = now
        if now >= self._due_at:
            self._on_due()

"""The blocks that `Meter.step` returns. They may nest, and those of different threads or tasks may overlap."""

from __future__ import annotations

import contextvars
import threading
from typing import Any

from flopmeter.analysis.jobs.phases import Mark
from flopmeter.capture.events import backward_passes
from flopmeter.live.sources import Source
from flopmeter.live.windows import Windows


class OpenSteps:
    """A meter's steps that have begun and not ended.

    Work cannot be told apart among steps that overlap. Each one that ends is given all since the last one ended, so
    the steps, the work and the time each add up.
    """

    def __init__(self, source: Source, windows: Windows) -> None:
        self.has_begun = False
        self.fault = windows.notes.fault
        self._source, self._windows = source, windows
        self._marks, self._stopwatch = windows.marks, windows.stopwatch
        self._open: set[int] = set()  # by their numbers
        self._begun = 0
        # The latest step that the running thread or task has begun. A task starts with that of whoever made it.
        self._latest_here = contextvars.ContextVar("flopmeter_step", default=0)
        self._lock = threading.RLock()
        self._thread = 0
        self._is_listening = self._is_in_backward = False
        self._overlap = False  # since the last moment at which no step was open

    @property
    def count(self) -> int:
        return len(self._open)

    def begin(self, sizes: dict[str, Any]) -> int:
        """Returns the step's number, or 0 if it is not metered: in a pause, or as a part of another."""
        if self._stopwatch.is_paused or (self._open and self._latest_here.get() in self._open):
            return 0
        with self._lock:
            self._begun = number = self._begun + 1
            self._latest_here.set(number)
            self._open.add(number)
            try:
                if not self.has_begun:
                    self.has_begun = True
                    backward_passes.follow_backward_passes()
                    self._windows.start()
                if len(self._open) == 1:
                    self._overlap = False
                    self._source.begin(sizes)
                    if self._marks.is_divided:
                        self._thread, self._is_listening = threading.get_ident(), True
                        backward_passes.LISTENERS[self] = None
                        self._marks.mark(Mark.BLOCK_ENTERED)
                else:
                    self._overlap = True
                    self._source.overlap()
            except Exception as error:
                self.fault(error)
        return number

    def end(self, number: int, sizes: dict[str, Any], has_failed: bool) -> None:
        with self._lock:
            if number not in self._open:  # it is not metered, or the meter was closed meanwhile
                return
            self._open.remove(number)
            if self._is_listening and not self._open:
                self._is_listening = False
                backward_passes.LISTENERS.pop(self, None)
            try:
                if not (has_failed or self._overlap or self._source.is_watching):
                    self._windows.add_usual(self._source.end(sizes))
                elif not has_failed:
                    is_timed = not self._source.is_watching_all_ops
                    key = self._source.cut(sizes) if self._open else self._source.end(sizes)
                    self._windows.add(key, is_timed, overlaps=self._overlap)
                elif not self._open:
                    self._source.abandon()
                    self._windows.leave_the_step_out()
            except Exception as error:
                self.fault(error)

    def forget_all(self) -> None:
        """The meter is closing."""
        with self._lock:
            self._open.clear()
            backward_passes.LISTENERS.pop(self, None)

    def backward_starts(self, fills_grads: bool) -> bool:
        # A model may take derivatives as part of its answer, as a force field does.
        if threading.get_ident() == self._thread and (fills_grads or not self._source.is_in_a_model()):
            self._is_in_backward = True
            return self._marks.mark_a_backward_pass()
        return False

    def gradients_computed(self) -> None:
        self._marks.mark(Mark.GRADIENTS_COMPUTED)

    def backward_ended(self) -> None:
        if self._is_in_backward and threading.get_ident() == self._thread:
            self._is_in_backward = False
            self._marks.mark(Mark.BACKWARD_ENDED)


class MeteredBlock:
    """One `with meter.step():`. Inside another of the same meter's, in one thread or task, it is part of that one."""

    __slots__ = ("_number", "_sizes", "_steps")

    def __init__(self, steps: OpenSteps, sizes: dict[str, Any]) -> None:
        self._steps, self._sizes, self._number = steps, sizes, 0

    def __enter__(self) -> None:
        self._number = self._steps.begin(self._sizes)

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: object) -> None:
        self._steps.end(self._number, self._sizes, has_failed=kind is not None)

"""The blocks that `Meter.step` returns. They may nest, and those of different threads or tasks may overlap."""

from __future__ import annotations

import contextvars
import threading
from threading import get_ident
from typing import Any

from flopmeter.analysis.jobs.phases import Mark
from flopmeter.capture.events import backward_passes
from flopmeter.live.sources import Source
from flopmeter.live.windows import Windows


class OpenSteps:
    """A meter's steps that have begun and not ended. Its methods and its state are for those that hold `lock`.

    Work cannot be told apart among steps that overlap. Each one that ends is given all since the last one ended, so
    the steps, the work and the time each add up.
    """

    def __init__(self, source: Source, windows: Windows) -> None:
        self.lock = threading.RLock()
        self.backlog, self.hook, self.fault = windows.backlog, source.hook, windows.notes.fault
        self.begun = 0  # steps are numbered from 1
        self.usual = 0  # the open step, as long as it is a usual one
        self.thread = 0  # that of the latest step which began alone
        # The latest step that the running thread or task has begun. A task starts with that of whoever made it.
        self.latest_here = contextvars.ContextVar("flopmeter_step", default=0)
        self._source, self._windows = source, windows
        self._marks, self._stopwatch = windows.marks, windows.stopwatch
        self._open: set[int] = set()  # the others
        self._is_listening = self._is_in_backward = False
        self._overlap = False  # since the last moment at which no step was open

    @property
    def is_any_open(self) -> bool:
        return bool(self.usual or self._open)

    def begin(self) -> int:
        """Returns the step's number, or 0 if it is not metered: in a pause, or as a part of another."""
        latest_here = self.latest_here.get()
        if self._stopwatch.is_paused or latest_here in self._open or 0 < latest_here == self.usual:
            return 0
        self.begun = number = self.begun + 1
        self.latest_here.set(number)
        self._open.add(number)
        try:
            self._leave_the_usual_way()
            if number == 1:
                backward_passes.follow_backward_passes()
                self._windows.start()
            self._overlap = len(self._open) > 1
            if self._overlap:
                self._source.overlap()
                return number
            self.thread = get_ident()
            self._source.begin()
            if self._marks.is_divided:
                self._is_listening = True
                backward_passes.LISTENERS[self] = None
                self._marks.mark(Mark.BLOCK_ENTERED)
        except Exception as error:
            self.fault(error)
        return number

    def _leave_the_usual_way(self) -> None:
        """Brings the books up to date, and makes an open usual step one like any other."""
        usual, self.usual = self.usual, 0
        if usual:
            self._open.add(usual)
        self._windows.enter_the_backlog()
        if usual:
            self._source.pass_over_a_step()

    def end(self, number: int, sizes: dict[str, Any], has_failed: bool) -> None:
        if not (number in self._open or 0 < number == self.usual):  # it is not metered, or the meter was closed
            return
        self._leave_the_usual_way()
        self._open.remove(number)
        if self._is_listening and not self._open:
            self._is_listening = False
            backward_passes.LISTENERS.pop(self, None)
        if not has_failed:
            is_timed = not self._source.is_watching_all_ops
            key = self._source.cut(sizes) if self._open else self._source.end(sizes)
            self._windows.add(key, is_timed, overlaps=self._overlap)
        elif not self._open:
            self._source.abandon()
            self._windows.leave_the_step_out()
        if self._overlap:  # the next step must find out whether it is alone
            self.backlog.room = 0

    def forget_all(self) -> None:
        """The meter is closing."""
        self._open.clear()
        self.usual = 0
        backward_passes.LISTENERS.pop(self, None)

    def backward_starts(self, fills_grads: bool) -> bool:
        # A model may take derivatives as part of its answer, as a force field does.
        if get_ident() == self.thread and (fills_grads or not self._source.is_in_a_model()):
            self._is_in_backward = True
            return self._marks.mark_a_backward_pass()
        return False

    def gradients_computed(self) -> None:
        self._marks.mark(Mark.GRADIENTS_COMPUTED)

    def backward_ended(self) -> None:
        if self._is_in_backward and get_ident() == self.thread:
            self._is_in_backward = False
            self._marks.mark(Mark.BACKWARD_ENDED)


class MeteredBlock:
    """One `with meter.step():`. Inside another of the same meter's, in one thread or task, it is part of that one.

    Most steps are usual ones, which it begins and ends by itself: see `Backlog` for why that pays.
    """

    __slots__ = ("_number", "_sizes", "_steps")

    def __init__(self, steps: OpenSteps, sizes: dict[str, Any]) -> None:
        self._steps, self._sizes, self._number = steps, sizes, 0

    def __enter__(self) -> None:
        steps = self._steps
        with steps.lock:
            if steps.usual or steps.backlog.room <= 0 or steps.thread != get_ident():
                self._number = steps.begin()
                return
            steps.usual = steps.begun = self._number = steps.begun + 1
            steps.latest_here.set(self._number)
            if steps.hook is not None:
                steps.hook.switch_on()

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: object) -> None:
        steps = self._steps
        with steps.lock:
            try:
                if kind is None and 0 < self._number == steps.usual and steps.backlog.room > 0:
                    steps.usual = 0
                    if steps.hook is not None:
                        steps.hook.switch_off()
                    steps.backlog.add(self._sizes)
                else:
                    steps.end(self._number, self._sizes, has_failed=kind is not None)
            except Exception as fault:
                steps.fault(fault)

"""A meter's elapsed time: from its first step's start to its last step's end, less pauses and counting."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator

_WAITED = 1e-4  # seconds; a shorter synchronisation found the device idle


class Stopwatch:
    """Gives each step its time.

    `wait` returns when the device has done all that it was given.
    """

    def __init__(self, wait: Callable[[], None], now: Callable[[], float] = time.perf_counter) -> None:
        self.now = now
        self._wait = wait
        self._mark: float | None = None  # when the time that is not yet given to a step began
        self._carried = 0.0
        self._pauses = 0
        self.is_paused = False

    def start(self) -> None:
        if self._mark is None:
            self._wait()  # work from before the first step is not its own
            self._mark = self.now()

    @property
    def lap_began(self) -> float:
        return self.now() if self._mark is None else self._mark

    def lap(self) -> float:
        """The time since the last lap, loading data included."""
        return self.lap_at(self.now())

    def lap_at(self, moment: float) -> float:
        """Ends a lap at a moment that has passed. There must have been no pause since."""
        mark = self._mark
        seconds = self._carried + (0.0 if mark is None or self._pauses else max(moment - mark, 0.0))
        self._mark, self._carried = moment, 0.0
        return seconds

    def rewind_to(self, moment: float) -> None:
        """Leaves the time since then out of the next lap."""
        if self._mark is not None:
            self._mark += max(self.now() - max(moment, self._mark), 0.0)

    def catch_up(self) -> float:
        """Waits for the device. If it was still busy, the time since the last lap belongs to that lap."""
        before = self.now()
        self._wait()
        is_behind = self.now() - before > _WAITED and self._mark is not None and not self._pauses
        return self.lap() if is_behind else 0.0

    def pause(self) -> None:
        if not self._pauses and self._mark is not None:
            self._wait()
            self._carried += self.now() - self._mark
        self._pauses, self.is_paused = self._pauses + 1, True

    def resume(self) -> None:
        if self._pauses == 1 and self._mark is not None:
            self._wait()
            self._mark = self.now()
        self._pauses = max(self._pauses - 1, 0)
        self.is_paused = self._pauses > 0

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        self.pause()
        try:
            yield
        finally:
            self.resume()

    @contextlib.contextmanager
    def stopped_after_catching_up(self) -> Iterator[None]:
        """Leaves a block's time out, without waiting for a device that is known to be idle."""
        start = self.now()
        try:
            yield
        finally:
            if self._mark is not None and not self._pauses:
                self._mark += self.now() - start

"""The steps of one window, kept by kind, so that a step costs a look-up and its work is added up later."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

from flopmeter.core.load import Load
from flopmeter.core.reading import Reading
from flopmeter.live.faults import Notes
from flopmeter.live.peaks import Peaks
from flopmeter.live.sources import Source


@dataclass(slots=True)
class Tally:
    """A turn is a stretch of work. It is a step, unless it is only a part of one."""

    turns: int = 0
    steps: int = 0
    timed_turns: int = 0
    timed_steps: int = 0
    seconds: float = 0.0


class Ledger:
    def __init__(self, source: Source, peaks: Peaks, notes: Notes) -> None:
        self.tallies: dict[Hashable, Tally] = {}
        self.precision = ""
        self._source, self._peaks, self._notes = source, peaks, notes
        self._last_timed = Tally()

    def add(self, key: Hashable, seconds: float | None, steps: int = 1) -> None:
        tally = self.tallies.get(key) or self.tallies.setdefault(key, Tally())
        tally.turns += 1
        tally.steps += steps
        if seconds is None:
            self._last_timed = Tally()
        else:
            tally.timed_turns += 1
            tally.timed_steps += steps
            tally.seconds += seconds
            self._last_timed = tally

    def lengthen_last(self, seconds: float) -> None:
        self._last_timed.seconds += seconds

    def reading(self) -> Reading:
        whole, timed, seconds, counts = Load(), Load(), 0.0, Reading()
        for key, tally in self.tallies.items():
            load = self._load(key)
            if load is None:
                counts += Reading(steps=tally.steps, uncounted_steps=tally.steps)
                continue
            whole, timed, seconds = (
                whole + load * tally.turns,
                timed + load * tally.timed_turns,
                seconds + tally.seconds,
            )
            estimated = tally.steps * load.is_estimate
            counts += Reading(steps=tally.steps, timed_steps=tally.timed_steps, estimated_steps=estimated)
        self.precision = whole.main_precision or self.precision
        return counts + self._peaks.reading(whole, timed, seconds) if self.tallies else counts

    def _load(self, key: Hashable) -> Load | None:
        try:
            return self._source.load(key)
        except Exception as error:
            self._notes.fault(error)
            return None

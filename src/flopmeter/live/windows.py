"""Adds steps up, and hands each window of them to the sinks. Nothing here raises into the program."""

from __future__ import annotations

import atexit
import os
from collections.abc import Hashable
from dataclasses import replace

import torch

from flopmeter.core.reading import Reading
from flopmeter.devices.given import Peak
from flopmeter.live.faults import Notes
from flopmeter.live.ledger import Ledger
from flopmeter.live.outlets import Outlets, Pace
from flopmeter.live.peaks import Peaks
from flopmeter.live.sources import Source
from flopmeter.live.stopwatch import Stopwatch

_MOST_KINDS = 2048
_MOST_PUT_OFF = 16


class Windows:
    """`source` is set by whoever makes this, since a source may need the stopwatch."""

    source: Source
    _ledger: Ledger

    def __init__(self, peak: Peak | None, device: str | torch.device | None, pace: Pace, outlets: Outlets) -> None:
        self.notes: Notes = outlets.notes
        self.peaks = Peaks(peak, device, self.notes, lambda: self.source.devices)
        self.stopwatch = Stopwatch(self.peaks.wait)
        self.outlets = outlets
        self._pace = pace
        self._total = self._sent = Reading()
        self._put_off = 0
        self._process = os.getpid()

    def open(self, source: Source) -> None:
        self.source, self._ledger = source, Ledger(source, self.peaks, self.notes)
        if self.outlets.sinks:
            atexit.register(self.close)

    def catch_up(self) -> None:
        """The device may still be working on steps that are timed."""
        self._ledger.lengthen_last(self.stopwatch.catch_up())

    def add(self, key: Hashable, is_timed: bool, steps: int = 1) -> None:
        if not is_timed:
            self.peaks.wait()
        seconds = self.stopwatch.lap()
        self._ledger.add(key, seconds if is_timed else None, steps)
        if self._pace.is_due(steps, seconds) or len(self._ledger.tallies) > _MOST_KINDS:
            self._put_off += 1
            if self.source.is_settled or self._put_off > _MOST_PUT_OFF:
                self.flush()

    def read(self, is_final: bool = False) -> Reading:
        """Steps that wait for a real count are shown as far as they are known, and entered later."""
        pending = Reading()
        try:
            self.catch_up()
            with self.stopwatch.stopped_after_catching_up():
                masked, padding = self.source.take_padding()
                self._total += Reading(masked_tokens=masked, padding_tokens=padding)
                pending = self._ledger.reading()
        except Exception as error:
            self.notes.fault(error)
            steps = sum(tally.steps for tally in self._ledger.tallies.values())
            pending = Reading(steps=steps, uncounted_steps=steps)
        if is_final or self.source.is_settled:
            self._total, pending, self._ledger.tallies = self._total + pending, Reading(), {}
        return replace(self._total + pending, notes=self.notes.texts)

    def flush(self) -> None:
        total = self.read(is_final=True)
        window, self._sent, self._put_off = total.since(self._sent), total, 0
        self._pace.restart()
        if window.steps or window.flops:
            with self.stopwatch.stopped_after_catching_up():
                identity = self.outlets.named(self.source.model, self.peaks.device, self._ledger.precision)
                self.outlets.send(identity, window, total)

    def carry_on_from(self, total: Reading) -> None:
        """Sinks are not given this work again."""
        self.flush()
        self._total, self._sent = total, replace(total, notes=self._sent.notes)

    def forget_steps(self) -> None:
        """What were taken for steps so far were only parts of one."""
        for tally in self._ledger.tallies.values():
            tally.steps = tally.timed_steps = 0
        self._total, self._sent = self._total.without_steps(), self._sent.without_steps()

    def close(self) -> None:
        atexit.unregister(self.close)
        if os.getpid() == self._process:
            self.source.abandon()
            self.flush()
            self.outlets.close()

"""Adds steps up, and hands each window of them to the sinks. Nothing here raises into the program."""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from flopmeter.analysis.jobs.status import FAILED, STEPPING, Status
from flopmeter.analysis.reading import Reading, without_samples
from flopmeter.analysis.step_work import StepWork
from flopmeter.capture.watching.audience import hidden
from flopmeter.devices.peak_option import Peak
from flopmeter.live.backlog import Backlog
from flopmeter.live.identity import Identity
from flopmeter.live.jobs.endings import ending_at_exit
from flopmeter.live.jobs.time_keeper import TimeKeeper
from flopmeter.live.note_log import NoteLog
from flopmeter.live.outlets import Outlets, Pace
from flopmeter.live.peaks import Peaks
from flopmeter.live.presence import Presence
from flopmeter.live.running_total import RunningTotal
from flopmeter.live.sources import Source
from flopmeter.live.stopwatch import Stopwatch
from flopmeter.machine.peak_memory import peak_memory


class Windows:
    """The clocks, the peaks and the sinks of a training meter. Its job `began` then, or else now.

    `source` is set by whoever makes this, since a source may need the stopwatch.
    """

    source: Source

    def __init__(
        self, peak: Peak | None, device: str | torch.device | None, pace: Pace, outlets: Outlets, began: float = 0.0
    ) -> None:
        self.notes: NoteLog = outlets.notes
        self.peaks = Peaks(peak, device, self.notes, lambda: self.source.devices)
        self.stopwatch = Stopwatch(self.peaks.wait)
        self.outlets = outlets
        self.pace = pace
        now = self.stopwatch.now
        self._times = TimeKeeper(now)
        self.marks = self._times.marks
        self.presence = Presence(outlets, now, began or now(), self._times.hangs)
        self.total = RunningTotal(pace, outlets, self.presence)
        self._open_window = None if outlets.run_file is None else outlets.run_file.open_window
        self.backlog = Backlog(self.marks, now, self._open_window, self._end_the_wait)
        self._books = threading.RLock()  # any thread may read them; it is not held while a sink runs
        self._precision = ""
        self._steps = 0
        self._next_early_look: float = 1

    def open(self, source: Source, closes_at_exit: bool = True) -> None:
        self.source, self._ledger = source, source.ledger
        if closes_at_exit:
            self.total.close_at_exit(self._close_at_exit)

    def report_the_start_up(self) -> None:
        """Reports the job from now on, ahead of its first step. Loading may take any time, so that is no hang."""
        if not self.presence.has_started:
            self.outlets.name_as(workload="")  # it is not known yet
            self._times.hangs.is_excused = True
            self.presence.start(devices=1)

    def start(self) -> None:
        """The first step begins."""
        self._times.hangs.is_excused = False
        self.presence.start(self.peaks.count)
        self.stopwatch.start()
        self.marks.follow(self.peaks.places[0])
        self.marks.start_step()

    def catch_up(self) -> None:
        """The device may still be working on steps that are timed."""
        with self._books:
            self.enter_the_backlog()
            self._ledger.lengthen_last(self.stopwatch.catch_up())

    def add(self, key: Any, is_timed: bool, steps: int = 1, overlaps: bool = False) -> None:
        """Adds a step that has ended, or with `steps` 0 a part of one."""
        with self._books:
            self.enter_the_backlog()
            if not is_timed:
                self.peaks.wait()
            seconds = self.stopwatch.lap()
            if steps:
                self.marks.end_step(self.marks.ending_now(), not is_timed, overlaps, self.source.inputs_of(key))
                if not self._steps:
                    self.presence.first_step_ended()
                self._steps += 1
                self.presence.is_resting = False
                if self._open_window is not None:
                    self._open_window.add_step(seconds if is_timed else None, self.marks.moved_at)
            self.pace.count(steps, seconds)
            self._ledger.add(key, seconds if is_timed else None, steps)
        self._do_what_is_due()

    def enter_the_backlog(self) -> None:
        """Brings the books up to date. Whatever reads or changes them calls this first."""
        with self._books:
            self.backlog.room = 0
            while self.backlog.steps:
                calls, sizes, optimizer, ended, end = self.backlog.steps.popleft()
                self.source.pass_over_a_step()
                key = self.source.key_of(calls, sizes, optimizer)
                seconds = self.stopwatch.lap_at(ended)
                self.marks.end_step(end, False, False, self.source.inputs_of(key))
                self._steps += 1
                self.pace.count(1, seconds)
                try:
                    self._ledger.add(key, seconds)
                except Exception as error:  # one step's bad sizes must not hold up the others
                    self.notes.fault(error)

    def _end_the_wait(self) -> None:
        self.enter_the_backlog()
        self._do_what_is_due()

    def _do_what_is_due(self) -> None:
        if self.marks.is_full:
            with self._books, self._times.leaving_out():
                self._times.enter(self.peaks.count)
        if self.pace.is_due or self._ledger.is_full:
            self.flush()
        elif self._steps >= self._next_early_look:
            self._look_early()
        elif not (self.presence.is_resting or self.stopwatch.is_paused):
            steps_to_go = min(self.pace.steps_left, self._next_early_look - self._steps) - 1
            steps_to_go = min(steps_to_go, self.source.unwatched_steps_left)
            self.backlog.make_room(steps_to_go, self.stopwatch.lap_began, self.pace.seconds_left)

    def _look_early(self) -> None:
        """Learns what a step is like after 1, 2, 4... of them, in case the job hangs or dies in its first window."""
        self._next_early_look = 2 * self._steps if self.outlets.lasting else math.inf
        if self.outlets.lasting:
            self.read()
            with self._own_time(), self.notes.catching():
                self._identity()
                self.outlets.expect_steps_like(self.total.unsent())
                self.presence.show(STEPPING)

    def leave_the_step_out(self) -> None:
        self.enter_the_backlog()
        self.stopwatch.lap()
        self.marks.start_step()

    def leave_out_the_time_since(self, moment: float) -> None:
        self.enter_the_backlog()
        self.stopwatch.rewind_to(moment)

    def pause(self) -> None:
        self.enter_the_backlog()
        self.marks.stop()
        self.presence.pause()

    def resume(self) -> None:
        self.enter_the_backlog()
        self.marks.resume()
        self.presence.resume()

    @contextlib.contextmanager
    def _own_time(self) -> Iterator[None]:
        """The meter's own work is in no step's time, and is no hang."""
        with self.stopwatch.stopped_after_catching_up(), self._times.leaving_out():
            yield

    def read(self) -> Reading:
        """Enters the steps that are waiting, and gives everything since the start."""
        with self._books, self.notes.catching():
            self.catch_up()
            # Measuring a peak runs products, which are not the program's.
            with self._own_time(), hidden():
                counts, whole, timed, seconds = self._ledger.take()
                self.total.add(counts)
                if counts.steps or whole != StepWork():
                    self._precision = whole.main_precision or self._precision
                    self.total.add(work := self.peaks.reading(whole, timed, seconds))
                    self._enter_times(replace(work, timed_steps=counts.timed_steps))
        return self.total.read()

    def _enter_times(self, work: Reading) -> None:
        places, count = self.peaks.places, self.peaks.count
        self.total.add(replace(self._times.take(count, work), peak_memory=peak_memory(places)))
        self.marks.follow(places[0])
        self.presence.runs_on(places, count)

    def _identity(self) -> Identity:
        self.outlets.name_as(collectives=self.marks.with_collectives)
        return self.outlets.named(self.source.model, self.peaks.device, self._precision)

    def flush(self, status: Status = STEPPING) -> None:
        self.read()
        with self.notes.catching(), self._own_time(), hidden():
            if self.total.end_window(self._identity, status) and self._steps > 1:
                self._next_early_look = math.inf

    def carry_on_from(self, total: Reading) -> None:
        """Sinks are not given this work again."""
        self.flush()
        self.total.revise(lambda _: total)

    def forget_steps(self, with_samples: bool) -> None:
        """What were taken for steps so far were only parts of one. `with_samples` forgets those too."""
        self.read()
        self.total.revise(Reading.without_steps)
        if with_samples:
            self.total.revise(without_samples)
        self.marks.start_again()
        self._next_early_look = self._steps + 1
        if self._open_window is not None:
            self._open_window.forget_steps()

    def _close_at_exit(self) -> None:
        self.close(ending_at_exit())

    def close(self, ending: Status, stands_for_the_job: bool = True) -> None:
        """Writes the last window. A process that `stands_for_the_job` records a failure ahead of any step too."""
        if self.total.may_close(self._close_at_exit):
            self.source.close()
            if stands_for_the_job and ending.outcome == FAILED:
                self.report_the_start_up()
            self.read()  # the device may take long to finish, and is held meanwhile
            self.flush(self.presence.end(ending))
            self.outlets.close(ending)

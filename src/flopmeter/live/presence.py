"""Keeps account of the time for which a meter's job holds its devices, whether or not it steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from flopmeter.analysis.jobs.status import FAILED, STEPPING, Status
from flopmeter.analysis.reading import Reading
from flopmeter.core.faults import LOGGER
from flopmeter.core.units import format_seconds
from flopmeter.live.jobs.hangs import HangWatch
from flopmeter.live.jobs.heartbeat import HEARTBEAT
from flopmeter.live.outlets import Outlets
from flopmeter.machine.power import PowerGauge, uuids_of

_LONGEST_SILENCE = 20.0  # seconds without a line in the run file; a reader takes three times that for lost
_SILENCE_WHEN_HUNG = 5.0


class Presence:
    """The sums that grow with the clock: held, paused and hung time, start-up, and energy.

    The stepping thread takes them with each window. Between windows the heartbeat reports them, and it touches
    nothing else of the meter's: no tensor, no ledger and no device. A server has no `hangs`, since it may be idle.
    """

    def __init__(self, outlets: Outlets, now: Callable[[], float], began: float, hangs: HangWatch | None) -> None:
        self.power = PowerGauge(())
        self.has_started = False
        self.is_resting = False  # it has reported an end, and may yet be given more work
        self._outlets, self._now, self._began, self._hangs = outlets, now, began, hangs
        self._lock = outlets.lock
        self._devices = 1
        self._places: Sequence[torch.device] = ()
        self._ended_at: float | None = None
        self._first_step_at = None if hangs else began
        self._paused_at: float | None = None
        self._paused = 0.0
        self._taken, self._taken_at = Reading(), began
        self._has_warned = False

    def start(self, devices: int) -> None:
        """From now on the job is reported."""
        self._devices = devices
        if not self.has_started and self._ended_at is None:
            self.has_started, self._taken_at = True, self._now()
            self._outlets.start()
            if self._outlets.sinks:
                HEARTBEAT.join(self)

    def runs_on(self, places: Sequence[torch.device], count: int) -> None:
        self._devices = count
        if places != self._places and not any(self.power.sums):
            self._places = places
            if (uuids := uuids_of(places)) and len(uuids) == count and self._ended_at is None:
                self.power = PowerGauge(uuids)
                HEARTBEAT.join(self)

    def first_step_ended(self) -> None:
        self._first_step_at = self._now()

    def pause(self) -> None:
        with self._lock:
            if self._paused_at is None and self._first_step_at is not None:  # before that it is all start-up
                self._look_for_a_hang()
                self._paused_at = self._now()

    def resume(self) -> None:
        with self._lock:
            if self._paused_at is not None:
                self._paused, self._paused_at = self._paused + self._now() - self._paused_at, None
            if self._hangs is not None:
                self._hangs.excuse(self._now())

    def total(self) -> Reading:
        """Everything since the start."""
        if not self.has_started:
            return Reading()
        now, devices = self._now() if self._ended_at is None else self._ended_at, self._devices
        paused_at, first_step_at = self._paused_at, self._first_step_at
        return Reading(
            held_seconds=devices * (now - self._began),
            startup_seconds=devices * ((now if first_step_at is None else first_step_at) - self._began),
            paused_seconds=devices * (self._paused + (0.0 if paused_at is None else now - paused_at)),
            stall_seconds=devices * (self._hangs.stalled_seconds if self._hangs else 0.0),
            **self.power.sums._asdict(),
        )

    def take(self) -> Reading:
        """What has been added since this was last asked."""
        with self._lock:
            total = self.total()
            added, self._taken, self._taken_at = total.since(self._taken), total, self._now()
            return added

    def beat(self) -> None:
        self.power.sample(self._now())
        with self._lock:
            if self._ended_at is not None or self.is_resting:
                return
            status = self._look_for_a_hang()
            is_news = bool(status.hung_seconds) != self._has_warned
            self._has_warned = bool(status.hung_seconds)
            silence = _SILENCE_WHEN_HUNG if status.hung_seconds else _LONGEST_SILENCE
            if is_news or self._now() - self._taken_at >= silence:
                self._outlets.send_time(self.take(), status)
            self.show(status)
        if is_news and status.hung_seconds:
            rank, waited = self._outlets.identity.rank, format_seconds(status.hung_seconds)
            LOGGER.warning("flopmeter: Rank %d has made no progress for %s. It may be hung.", rank, waited)

    def show(self, status: Status) -> None:
        """Brings the open window's file up to date."""
        with self._lock:
            self._outlets.show_open_window(self.total().since(self._taken), status)

    def _look_for_a_hang(self) -> Status:
        if self._hangs is None:
            return STEPPING
        is_stepping = self._first_step_at is not None and self._paused_at is None
        return Status(hung_seconds=self._hangs.look(self._now(), is_stepping))

    def end(self, ending: Status) -> Status:
        """Stops the clock. Returns the last status, which says so if the job was hung when it ended."""
        HEARTBEAT.leave(self)
        with self._lock:
            hung_seconds = self._look_for_a_hang().hung_seconds if self.has_started else 0.0
            if ending.outcome == FAILED and self._hangs is not None:
                hung_seconds = self._hangs.just_before(self._now())
            if self._ended_at is None:
                self._ended_at = self._now()
        return ending._replace(hung_seconds=hung_seconds)

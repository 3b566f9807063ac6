"""When a meter reports, under which names, and to which sinks."""

from __future__ import annotations

import math
import secrets
import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Protocol

from flopmeter.analysis.jobs.status import FAILED, STEPPING, Status
from flopmeter.analysis.reading import Reading
from flopmeter.core.device import Device
from flopmeter.core.errors import InputError
from flopmeter.core.files import FilePath
from flopmeter.live.identity import Identity, checked_labels, this_process
from flopmeter.live.jobs.naming import in_its_job
from flopmeter.live.note_log import NoteLog
from flopmeter.live.sinks.log_line import LogLine
from flopmeter.live.sinks.loggers import LoggerSink, check_logger, noting_failure, sink_for
from flopmeter.live.sinks.prometheus import PrometheusCounters
from flopmeter.live.sinks.run_file import RunFile

_FIRST_SECONDS = 1.0  # windows start short and double, so that the first figures come soon


class Sink(Protocol):
    """Somewhere that a meter's windows go."""

    def send(self, identity: Identity, window: Reading, total: Reading, status: Status) -> None: ...

    def close(self) -> None: ...


class Pace:
    """Says when a window is due.

    A window ends after `steps` steps if those are given, and otherwise after `seconds`.
    """

    def __init__(self, steps: int | None = None, seconds: float = 10.0) -> None:
        if steps is not None and (type(steps) is not int or steps < 1):
            raise InputError(f"window is a number of steps, at least 1, not {steps!r}.")
        if not isinstance(seconds, (int, float)) or not seconds > 0:
            raise InputError(f"window_seconds is a positive number, not {seconds!r}.")
        self.steps, self.longest_seconds = steps, float(seconds)
        self._steps: float = steps or math.inf
        self._longest: float = math.inf if steps else float(seconds)
        self._seconds: float = math.inf if steps else min(_FIRST_SECONDS, self._longest)
        self.steps_left: float = self._steps
        self.seconds_left: float = self._seconds

    def count(self, steps: int, seconds: float) -> None:
        self.steps_left -= steps
        self.seconds_left -= seconds

    @property
    def is_due(self) -> bool:
        return self.steps_left <= 0 or self.seconds_left <= 0

    def restart(self) -> None:
        self._seconds = self.seconds_left = min(2 * self._seconds, self._longest)
        self.steps_left = self._steps


class Outlets:
    """A meter's sinks, with the identity and the notes that they share.

    The run file and the counters are `lasting`: they also get the time between windows, from the heartbeat's thread.
    `lock` guards those two. The others only ever run in the thread that steps.
    """

    def __init__(
        self,
        name: str | None = None,
        labels: Mapping[str, object] | None = None,
        log: bool | Callable[[str], object] = False,
        out: FilePath | None = None,
        prometheus: bool | int = False,
        prometheus_host: str = "127.0.0.1",
        job: str | None = None,
        loggers: Any = (),
    ) -> None:
        self.notes = NoteLog()
        self.lock = threading.RLock()
        self.launch = ""  # the same in every process of one `flopmeter run`
        self.identity = Identity(model=str(name or ""), labels=checked_labels(labels or {}), run=secrets.token_hex(4))
        self.name_as(job="" if job is None else str(job))
        self._latest = self.identity  # as the sinks last had it, with its model and its device
        self.sinks: list[Sink] = []
        self.lasting: list[RunFile | PrometheusCounters] = []
        self.run_file = None if out is None else RunFile(out, self.notes)
        if log:
            self.sinks.append(LogLine(None if log is True else log, self.notes))
        if self.run_file is not None:
            self.sinks.append(self.run_file)
            self.lasting.append(self.run_file)
        loggers = checked_loggers(loggers)
        if prometheus is not False and prometheus is not None:
            self.serve(None if prometheus is True else prometheus, prometheus_host)
        for logger in loggers:
            self.log_to(logger, may_share=True)

    def serve(self, port: int | None, host: str) -> None:
        """Adds Prometheus counters: on a port of their own, or with None, in the default registry."""
        self.sinks.append(counters := PrometheusCounters(port, host, self.notes))
        self.lasting.append(counters)

    def log_to(self, logger: Any, may_share: bool) -> None:
        """Adds an experiment logger. If it `may_share`, it joins a run of that logger's that the program has open."""
        with noting_failure(self.notes):
            if (sink := sink_for(logger, in_its_job(self.identity, self.launch), may_share, self.notes)) is not None:
                self.sinks.append(sink)

    def start(self) -> None:
        """Names the job, once it is reported. By then it is known how many ranks it has."""
        self.identity = self._latest = in_its_job(self.identity, self.launch)
        self.show_open_window(Reading(), STEPPING)

    def log_sparingly(self) -> None:
        """Logs at most one line a second from now on, for a meter whose windows may be very short."""
        for sink in self.sinks:
            if isinstance(sink, LogLine):
                sink.least_seconds_apart = _FIRST_SECONDS

    def name_as(self, **names: Any) -> None:
        self.identity = replace(self.identity, **names)

    def named(self, model: str, device: Device | None, precision: str) -> Identity:
        model, name = self.identity.model or model, "" if device is None else device.name
        if not self.identity.job:  # there was work, and no step
            self.identity = in_its_job(self.identity, self.launch)
        self._latest = this_process(replace(self.identity, model=model, device=name, precision=precision))
        return self._latest

    def send(self, identity: Identity, window: Reading, total: Reading, status: Status = STEPPING) -> None:
        with self.lock:
            for lasting in self.lasting:
                with self.notes.catching():
                    lasting.send(identity, window, total, status)
            if window.steps:
                self.expect_steps_like(window)
            self.show_open_window(Reading(), status)
        for sink in self.sinks:
            if sink not in self.lasting:
                with self.notes.catching():
                    sink.send(identity, window, total, status)

    def send_time(self, held: Reading, status: Status) -> None:
        """Sends time in which no window ended."""
        with self.lock:
            for sink in self.lasting:
                with self.notes.catching():
                    sink.send_time(self._latest, held, status)

    def expect_steps_like(self, sample: Reading) -> None:
        if self.run_file is not None:
            self.run_file.expect_steps_like(sample)

    def show_open_window(self, held: Reading, status: Status) -> None:
        with self.lock, self.notes.catching():
            if self.run_file is not None:
                self.run_file.show_open_window(self._latest, held, status)

    def close(self, ending: Status = STEPPING) -> None:
        with self.lock:
            sinks, self.sinks, self.lasting, self.run_file = self.sinks, [], [], None
        for sink in sinks:
            if isinstance(sink, LoggerSink):
                sink.has_failed = ending.outcome == FAILED
            with self.notes.catching():
                sink.close()


def checked_loggers(loggers: Any) -> list[Any]:
    """One logger or several, as a list."""
    listed = list(loggers) if isinstance(loggers, (list, tuple)) else [] if loggers is None else [loggers]
    for logger in listed:
        check_logger(logger)
    return listed

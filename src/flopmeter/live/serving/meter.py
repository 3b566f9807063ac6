"""`ServingMeter`: live FLOPs, MFU and bandwidth utilisation for any engine that serves a language model."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from flopmeter.analysis.jobs.status import STEPPING, Status
from flopmeter.analysis.reading import Reading
from flopmeter.core.device import Device
from flopmeter.core.errors import InputError
from flopmeter.core.units import whole_size
from flopmeter.devices.catalogue import reported_device
from flopmeter.devices.peak_option import Peak
from flopmeter.live.identity import Identity
from flopmeter.live.jobs.endings import ending_at_exit, ending_by
from flopmeter.live.outlets import Outlets, Pace
from flopmeter.live.peaks import Peaks
from flopmeter.live.presence import Presence
from flopmeter.live.running_total import RunningTotal
from flopmeter.live.serving.costs import Batch, ServingCosts, split
from flopmeter.machine.hardware import device_in_use, hardware_of, usable_device
from flopmeter.machine.named_devices import device_from
from flopmeter.sources.language.model import LanguageModel, request_columns


class ServingMeter:
    """Takes each engine step's (new, cached) tokens. A fault inside it never fails a request.

    Args:
        model: A `LanguageModel`, or anything that one can be made from.
        devices: How many devices share each step, under tensor or pipeline parallelism.
        peak, device, window, window_seconds, **sinks: As for `Meter`.

    Raises:
        InputError: An option cannot be used.
        FormulaError: The model has no formula for a serving step.

    Example:
        >>> from transformers import GPT2Config
        >>> config = GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=16, bos_token_id=0, eos_token_id=0)
        >>> meter = fm.ServingMeter(config, peak="h100")
        >>> with meter.step([(5, 0), (1, 20)]):  # a prefill, and a decode on 20 cached tokens
        ...     pass
        >>> meter.read().tokens
        6
    """

    def __init__(
        self,
        model: Any,
        *,
        devices: int = 1,
        peak: Peak | None = None,
        device: str | torch.device | None = None,
        window: int | None = None,
        window_seconds: float = 10.0,
        **sinks: Any,
    ) -> None:
        if not isinstance(model, ServingCosts):
            llm = model if isinstance(model, LanguageModel) else LanguageModel(model)
            model = ServingCosts.by_config(llm, _known_device(peak, device) if llm.quantisation_settings else None)
        self.costs: ServingCosts = model
        self._pace, self.outlets = Pace(window, window_seconds), Outlets(**sinks)
        self.outlets.name_as(workload="serving")
        self.notes = self.outlets.notes
        self.peaks = Peaks(peak, device, self.notes, count=whole_size("devices", devices), with_bandwidth=True)
        self.lock = threading.RLock()
        self._presence = Presence(self.outlets, time.perf_counter, time.perf_counter(), hangs=None)
        self._total = RunningTotal(self._pace, self.outlets, self._presence)
        self._steps, self._seconds, self._idle = 0, 0.0, 0.0
        self._mark: float | None = None
        self._is_idle, self._has_begun = True, False
        self._precision = ""
        self.notes.pass_on(self.costs.caveats.unknown(), self.costs.caveats.notes)
        self._total.close_at_exit(self._close_at_exit)

    @property
    def identity(self) -> Identity:
        """The names under which the sinks get this meter's figures."""
        return self.outlets.named(self.costs.name, self.peaks.device, self._precision)

    @contextlib.contextmanager
    def step(
        self, requests: Iterable[Sequence[int]], *, logit_rows: int | None = None, prefix_hits: Sequence[int] = ()
    ) -> Iterator[None]:
        """Wraps one step. A request with one new token on a cache is a decode, and any other a prefill.

        `prefix_hits` are the lengths that a prefix cache supplied to the requests that start in this step.
        """
        batch = None
        with self.notes.catching() if self._has_begun else contextlib.nullcontext():
            new, cached = request_columns(requests)
            rows = len(new) if logit_rows is None else whole_size("logit_rows", logit_rows, least=0)
            if rows > sum(new):
                raise InputError(f"logit_rows is {rows}, but only the {sum(new)} new tokens can have logits.")
            hits = [whole_size("prefix_hits", hit) for hit in prefix_hits if hit]
            batch = split([n > 1 or not c for n, c in zip(new, cached, strict=True)], new, cached, rows, hits)
        self._has_begun = True
        self.wake()
        yield
        if batch is not None:
            self.add(batch)

    def wake(self) -> None:
        """Says that a step is starting. The time since `rest` was idle."""
        if self._is_idle:
            with self.lock, self.notes.catching():
                self._presence.start(self.peaks.count)
                now, self._is_idle = time.perf_counter(), False
                waited = 0.0 if self._mark is None else now - self._mark
                self._mark, self._seconds, self._idle = now, self._seconds + waited, self._idle + waited

    def add(self, batch: Batch) -> None:
        """Enters a step that has ended, for an engine that has no place for a `with` block."""
        try:
            with self.lock:
                if not self._presence.has_started:
                    self._presence.start(self.peaks.count)
                self.costs.add(batch)
                now = time.perf_counter()
                seconds = now - (self._mark or now)
                self._mark, self._seconds, self._steps = now, self._seconds + seconds, self._steps + 1
                self._pace.count(1, seconds)
                if self._pace.is_due:
                    self.flush()
        except Exception as error:
            self.notes.fault(error)

    def rest(self) -> None:
        """Says that there is no request until the next step."""
        self._is_idle = True

    def read(self) -> Reading:
        """Everything since the start. `parts` has prefill and decode, attention and linear work, and what was saved."""
        with self.lock, self.notes.catching():
            if self._steps:
                counts = Reading(self._steps, timed_steps=self._steps, idle_seconds=self._idle * self.peaks.count)
                work, seconds = self.costs.take(), self._seconds
                self._steps, self._seconds, self._idle = 0, 0.0, 0.0
                self._precision, start = work.main_precision, time.perf_counter()
                self._total.add(counts + self.peaks.reading(work, work, seconds))
                self._presence.runs_on(self.peaks.places, self.peaks.count)
                self._mark = (self._mark or start) + time.perf_counter() - start  # a peak may have been measured
        return self._total.read()

    def count_padding(self, tokens: int, padding: int) -> None:
        """Adds tokens that came with a mask, and how many of them were padding."""
        with self.lock:
            self._total.add(Reading(masked_tokens=tokens, padding_tokens=padding))

    def flush(self) -> None:
        """Ends the window now."""
        self._flush(STEPPING)

    def _flush(self, status: Status) -> None:
        with self.lock:
            self.read()
            self._total.end_window(lambda: self.identity, status)

    def close(self) -> None:
        """Writes the last window and closes the sinks. The end of the program does so too."""
        self._close(ending_by(sys.exc_info()[1]))

    def _close_at_exit(self) -> None:
        self._close(ending_at_exit())

    def _close(self, ending: Status) -> None:
        if self._total.may_close(self._close_at_exit):
            self._flush(self._presence.end(ending))
            self.outlets.close(ending)

    def __enter__(self) -> ServingMeter:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _known_device(peak: Peak | None, device: str | torch.device | None) -> Device:
    """The device as far as it is given or listed. Nothing is measured, so one that is neither has no peaks."""
    if peak is not None:
        return device_from(peak)
    hardware = hardware_of(device_in_use() if device is None else usable_device(device))
    return reported_device(hardware.name, hardware.units) or Device(hardware.name)

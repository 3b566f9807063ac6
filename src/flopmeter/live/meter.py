"""`Meter`: live TFLOP/s and MFU for a loop."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec
import torch
from torch import nn

from flopmeter.analysis.reading import AMOUNTS, Reading
from flopmeter.core.errors import InputError
from flopmeter.core.files import FilePath
from flopmeter.devices.peak_option import Peak
from flopmeter.live.jobs.endings import ending_by
from flopmeter.live.outlets import Outlets, Pace
from flopmeter.live.ranks import summed_over_ranks
from flopmeter.live.sources import Source, StatedSource
from flopmeter.live.training.schedule import DEFAULT_OVERHEAD, checked_overhead
from flopmeter.live.training.step_blocks import MeteredBlock, OpenSteps
from flopmeter.live.training.watched_source import WatchedSource
from flopmeter.live.windows import Windows
from flopmeter.results.report import Report
from flopmeter.sources.language.model import LanguageModel

_STATE_VERSION = 1


class Meter:
    """Adds up the work and the time of each `with meter.step():`. A fault inside it never stops the program.

    Args:
        source: A model, a report of one step, a formula, a `LanguageModel`, or any function from a step's sizes
            to a report. With a model or with nothing, it counts the steps' own work as it runs.
        peak: A device's name, FLOP/s, or FLOP/s by precision. By default the device that the work runs on.
        device: Where the work runs, if that is neither the model's device nor the accelerator in use.
        window: The steps in a window. The device is waited for, and the sinks are written, once a window.
        window_seconds: A window's length, when `window` is not given.
        overhead: Watching may cost two seconds in all, plus this share of the run's time. Past that, some steps are
            watched and the others are estimated. 1 watches every step.
        name: The model's name in the sinks.
        labels: Further names to group runs by, such as `{"team": "vision"}`.
        log: True for a line about each window, or a function that takes the line.
        out: A folder for this rank's run file.
        prometheus: A port to serve counters on, plus the local rank. True adds them to the default registry.
        prometheus_host: The address that the port listens on.
        job: The id that all of the job's ranks and restarts share. By default the scheduler's or the launcher's.
        loggers: One or a list of: a `SummaryWriter`, a run of wandb or MLflow, "tensorboard", "wandb", "mlflow",
            or a function, which is given each window's `Reading`.

    Raises:
        InputError: An option cannot be used. Once steps run, nothing is raised.

    Example:
        >>> model, x = torch.nn.Linear(8, 4), torch.ones(2, 8)
        >>> with fm.Meter(model, peak="h100") as meter:
        ...     for _ in range(3):
        ...         with meter.step():
        ...             _ = model(x)
        >>> meter.read().matmul_flops == 3 * (2 * 2 * 8 * 4)
        True
    """

    def __init__(
        self,
        source: nn.Module | Report | LanguageModel | Callable[..., Report] | None = None,
        *,
        peak: Peak | None = None,
        device: str | torch.device | None = None,
        window: int | None = None,
        window_seconds: float = 10.0,
        overhead: float = DEFAULT_OVERHEAD,
        name: str | None = None,
        labels: Mapping[str, object] | None = None,
        log: bool | Callable[[str], object] = False,
        out: FilePath | None = None,
        prometheus: bool | int = False,
        prometheus_host: str = "127.0.0.1",
        job: str | None = None,
        loggers: Any = (),
    ) -> None:
        overhead = checked_overhead(overhead)
        pace = Pace(window, window_seconds)
        outlets = Outlets(name, labels, log, out, prometheus, prometheus_host, job, loggers)
        try:
            self._windows = Windows(peak, device, pace, outlets)
            self.source = _source_of(source, self._windows, overhead)
        except Exception:
            outlets.close()
            raise
        self._windows.open(self.source)
        self._stopwatch = self._windows.stopwatch
        self._steps = OpenSteps(self.source, self._windows)
        self._begun: list[MeteredBlock] = []  # by `begin_step`
        self._sizes: dict[str, Any] = {}  # the latest that `step` was given, which hold for those too

    def step(self, /, **sizes: Any) -> MeteredBlock:
        """Wraps one step. A formula needs its sizes. `tokens=` and `samples=` say how many the step has.

        A step that raises is left out, and one inside another is part of that one. Those of different threads or
        asyncio tasks may overlap, and each counts.
        """
        if not self._steps.begun:
            self.source.check(sizes)
        self._sizes = sizes
        return MeteredBlock(self._steps, sizes)

    def begin_step(self) -> None:
        """Starts a step, for a framework's hooks, where there can be no `with` block."""
        self._begun.append(block := MeteredBlock(self._steps, self._sizes))
        block.__enter__()

    def end_step(self, has_failed: bool = False) -> None:
        """Ends the step that `begin_step` started. One that `has_failed` is left out."""
        if self._begun:
            self._begun.pop().__exit__(Exception if has_failed else None, None, None)

    def pause(self) -> contextlib.AbstractContextManager[None]:
        """Leaves out time and work until `resume`, or for the length of a `with` block."""
        with self._windows.notes.catching():
            if not self._stopwatch.is_paused:
                self.source.pause_watching()
                if not self._steps.is_any_open:
                    self._windows.catch_up()
                self._windows.pause()
            self._stopwatch.pause()
        return self._resuming()

    def resume(self) -> None:
        """Ends a `pause`."""
        with self._windows.notes.catching():
            was_paused = self._stopwatch.is_paused
            self._stopwatch.resume()
            if not was_paused or self._stopwatch.is_paused:
                return
            self._windows.resume()
            if self._steps.is_any_open:
                self.source.resume_watching()
            else:
                self.source.resume_watching_between_steps()

    @contextlib.contextmanager
    def _resuming(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.resume()

    def read(self, *, all_ranks: bool = False, group: Any = None) -> Reading:
        """Everything since the start. With `all_ranks` it is summed over `group`, and every rank must call it."""
        reading = self._windows.read()
        return summed_over_ranks([reading], group)[0] if all_ranks else reading

    def flush(self) -> None:
        """Ends the window now."""
        self._windows.flush()

    def close(self) -> None:
        """Writes the last window and closes the sinks. The end of the program does so too.

        While an error is being raised or handled, the job is recorded as failed.
        """
        self._close(sys.exc_info()[1])

    def _close(self, error: BaseException | None) -> None:
        with self._steps.lock:
            self._steps.forget_all()
        while self._begun:
            self.end_step()
        self._windows.close(ending_by(error))

    def state_dict(self) -> dict[str, Any]:
        """The totals as plain numbers, to save with a checkpoint."""
        sums = dataclasses.asdict(self.read())
        return {
            "version": _STATE_VERSION,
            **{name: value for name, value in sums.items() if name in (*AMOUNTS, "parts")},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Carries on from the totals that `state_dict` gave."""
        version = state.get("version") if isinstance(state, Mapping) else None
        if type(version) is not int:
            raise InputError("This is not a meter's state. Pass what Meter.state_dict() returned.")
        if version > _STATE_VERSION:
            raise InputError(f"This meter's state has version {version}. Upgrade flopmeter to load it.")
        try:
            self._windows.carry_on_from(msgspec.convert(state, Reading))
        except msgspec.ValidationError as error:
            raise InputError(f"This meter's state is damaged: {error}. Start a new meter without it.") from error

    def __enter__(self) -> Meter:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._close(error)


def _source_of(given: object, windows: Windows, overhead: float) -> Source:
    """The source for what `Meter` was given."""
    if given is None or isinstance(given, nn.Module):
        return WatchedSource(given, windows, overhead)
    if isinstance(given, LanguageModel):
        return StatedSource(given.train, windows.notes, ("batch", "seq"))
    if isinstance(given, Report) or callable(given):
        return StatedSource(given, windows.notes, getattr(given, "names", None))
    raise InputError(
        f"A meter takes a model, a report, a formula or a LanguageModel, not {type(given).__name__}. "
        "flopmeter.load opens a saved report or formula."
    )

"""Records one call under `torch.profiler` with no dispatch mode on, and marks its modules in the trace."""

from __future__ import annotations

import contextlib
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import quote

import torch
from torch import nn

from flopmeter._torch.autograd import profiler_range
from flopmeter._torch.hooks import around_every_module
from flopmeter.machine.clock import synchronise
from flopmeter.readers.traces.calls import NAMED_MODULE

_LOG_LEVEL = "KINETO_LOG_LEVEL"


class ModuleMarks:
    """Marks each module's calls in the profile, under its name in the report."""

    def __init__(self, name_of: Callable[[nn.Module], str | None]) -> None:
        self._name_of = name_of
        self._open: list[tuple[nn.Module, Any]] = []
        self._thread = threading.get_ident()

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with around_every_module(self._enter, self._leave):
            yield

    def _enter(self, module: nn.Module, args: object) -> None:
        if threading.get_ident() == self._thread and (name := self._name_of(module)) is not None:
            # The profiler writes a name into its JSON as it is.
            self._open.append((module, marker := profiler_range(NAMED_MODULE + quote(name))))
            marker.__enter__()

    def _leave(self, module: nn.Module, *outcome: object) -> None:
        if threading.get_ident() == self._thread and self._open and self._open[-1][0] is module:
            self._open.pop()[1].__exit__(None, None, None)


def export_trace(call: Callable[[], None], devices: list[torch.device], path: str) -> None:
    """Writes the trace of one call."""
    kinds = torch.profiler.ProfilerActivity
    activities = [kinds.CPU, *([getattr(kinds, devices[0].type.upper())] if has_kernel_times(devices[0]) else [])]
    synchronise(devices)
    # Backward stays on this thread, whose modules are marked.
    with warnings.catch_warnings(), _quiet_kineto(), torch.autograd.set_multithreading_enabled(False):
        warnings.filterwarnings("ignore", ".*clears events")
        with torch.profiler.profile(activities=activities) as session:
            call()
            synchronise(devices)
        session.export_chrome_trace(path)


@contextlib.contextmanager
def _quiet_kineto() -> Iterator[None]:
    """The profiler logs each start and stop to standard error. It reads this level when it is first used."""
    is_set = _LOG_LEVEL in os.environ
    os.environ.setdefault(_LOG_LEVEL, "6")
    try:
        yield
    finally:
        if not is_set:
            del os.environ[_LOG_LEVEL]


def has_kernel_times(device: torch.device) -> bool:
    return device.type in ("cuda", "xpu")

"""Adds up the time for which the program waits for a data loader's workers.

Workers that cannot keep up deliver in bursts: a few quick steps, and then a long wait. By its length alone, such a
wait looks like a checkpoint.
"""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable
from typing import Any

from flopmeter._torch import hooks


class LoaderWaits:
    """The `seconds` so far. Only the main thread's count, since another may be fetching ahead."""

    def __init__(self) -> None:
        self.seconds = 0.0

    @hooks.compile_only_its_callees
    def timing(self, fetch: Callable[[], Any]) -> Any:
        start = time.perf_counter()
        try:
            return fetch()
        finally:
            if threading.current_thread() is threading.main_thread():
                self.seconds += time.perf_counter() - start


@functools.cache
def loader_waits() -> LoaderWaits:
    """The process's one sum, which starts when it is first asked for."""
    waits = LoaderWaits()
    hooks.around_waits_for_workers(waits.timing)
    return waits

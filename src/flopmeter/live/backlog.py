"""Steps that have ended and are not yet entered in a meter's books."""

from __future__ import annotations

import collections
from typing import Any

from flopmeter.capture.events.phase_marks import StepEnd


class Backlog(collections.deque[tuple[Any, float, StepEnd]]):
    """Each step's key, seconds and end.

    A step leaves the processor's caches cold, so entering it at once takes longer than entering it with
    others. It may wait here while `steps_left` and `seconds_left` last, which is until something is due.
    """

    steps_left: float = 0
    seconds_left = 0.0

"""Chooses the steps to watch, so that watching stays within its budget.

Past the budget, steps are cut into blocks and one step of each block is drawn. The draw depends on step numbers
alone, and a block's step is also the step of whichever half of the block it lies in. So ranks that can afford the
same share watch the same steps, and one that can afford less watches some of those. None holds the others up in turn.
"""

from __future__ import annotations

import enum
import math
import numbers
import time
from collections.abc import Callable

from flopmeter.core.errors import InputError

DEFAULT_OVERHEAD = 0.005
FREE_SECONDS = 2.0

_SHARE_FOR_PRODUCTS = 0.85  # of the budget; fully watched steps get the rest
# The hooks that run in every step take about this long. Short steps pay for that with fewer watched ones.
_HOOKS, _LEAST_SHARE = 100e-6, 0.25
_LONGEST_BLOCK = 1 << 20
_MEMORY = 0.9  # how much of a running mean is kept at each block
_FIRST_GAP, _LONGEST_GAP = 100, 20_011  # steps between full ones; a prime, so as not to keep time with the program
_MOST_EXTRA_FULL_STEPS = 8


class Level(enum.IntEnum):
    """How closely a step is watched."""

    UNWATCHED = 0
    PRODUCTS = 1
    ALL_OPS = 2


_UNWATCHED = Level.UNWATCHED  # a plain name is much quicker to look up


def checked_overhead(overhead: object) -> float:
    if isinstance(overhead, bool) or not isinstance(overhead, numbers.Real) or not 0 <= float(overhead) <= 1:
        raise InputError(
            f"overhead is the share of time that watching may cost, from 0 to 1, not {overhead!r}. "
            "0.005 is 0.5%, and 1 watches every step."
        )
    return float(overhead)


class Schedule:
    """Says how closely to watch each step, and keeps account of the budget.

    A window has `window_steps` steps if that is given, and otherwise lasts `window_seconds`.
    """

    def __init__(
        self,
        overhead: float,
        window_steps: int | None,
        window_seconds: float,
        now: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._overhead, self._now = overhead, now
        self._period = window_steps or _LONGEST_BLOCK  # no block reaches across a multiple of this
        self._longest_seconds = math.inf if window_steps else window_seconds / 2
        self._step, self._block_end, self._drawn = -1, 0, 0
        self._quiet_until = 0  # no step before this one is watched or starts a block
        self._next_full, self._gap, self._extra_full_steps = 0, _FIRST_GAP, 0
        self._began: float | None = None
        self._block_began = 0.0, 0  # the time and the step
        self._is_sampling = False
        self._spent = self._full_cost = 0.0
        # Running sums, whose ratios are the cost of watching a step and a step's time.
        self._cost = self._watched = self._seconds = self._steps = 0.0

    def next_step(self) -> Level:
        """How closely to watch the step that starts now."""
        self._step = step = self._step + 1
        if step < self._quiet_until:
            return _UNWATCHED
        level = self._level_of(step)
        self._quiet_until = min(self._drawn if step < self._drawn else self._block_end, self._next_full)
        return level

    @property
    def quiet_steps_left(self) -> int:
        """How many of the next steps are known to be unwatched."""
        return max(self._quiet_until - self._step - 1, 0)

    def pass_over_a_step(self) -> None:
        """Numbers one of those, in place of `next_step`."""
        self._step += 1

    def _level_of(self, step: int) -> Level:
        if step >= self._block_end:
            self._start_block()
        if step >= self._next_full and self._takes_a_full_step():
            return Level.ALL_OPS
        if step != self._drawn:
            return Level.UNWATCHED
        self._watched += 1
        return Level.PRODUCTS

    def spend(self, seconds: float, is_full: bool = False) -> None:
        self._spent += seconds
        if is_full:
            self._full_cost = seconds
        else:
            self._cost += seconds

    @property
    def spare_seconds(self) -> float:
        """What is left of the budget so far."""
        if self._overhead == 1:
            return math.inf
        elapsed = 0.0 if self._began is None else self._now() - self._began
        return FREE_SECONDS + self._overhead * elapsed - self._spent

    def watch_all_ops_soon(self) -> None:
        """The program has done something new."""
        if self._extra_full_steps < _MOST_EXTRA_FULL_STEPS:
            self._extra_full_steps += 1
            self._next_full = self._quiet_until = self._step + 1

    def number_steps_afresh(self) -> None:
        """What were taken for steps so far were not, and ranks may have seen different numbers of those."""
        self._step, self._block_end, self._block_began = 0, 1, (self._now(), 0)
        self._next_full, self._quiet_until = 1 if self._next_full <= 1 else _FIRST_GAP, 0

    def _takes_a_full_step(self) -> bool:
        if self._step >= self._gap:
            self._gap = min(4 * self._gap + 1, _LONGEST_GAP)
        self._next_full = (self._step // self._gap + 1) * self._gap
        return self._full_cost <= self.spare_seconds

    def _start_block(self) -> None:
        """Updates the running costs, and draws the step to watch in the block that starts now."""
        now, (began, first_step) = self._now(), self._block_began
        if self._began is None:
            self._began = now
        else:
            self._seconds = _MEMORY * self._seconds + now - began
            self._steps = _MEMORY * self._steps + self._step - first_step
            self._cost, self._watched = _MEMORY * self._cost, _MEMORY * self._watched
        self._block_began = now, self._step
        self._is_sampling = self._is_sampling or self.spare_seconds < 0
        size, self._drawn = self._block(*self._sizes_allowed()) if self._is_sampling else (1, self._step)
        self._block_end = self._step + size

    def _sizes_allowed(self) -> tuple[float, float]:
        """The fewest steps in a block that keep to the budget, and the most that leave a whole one in each window."""
        if not self._watched or not self._seconds:
            return 1, 1
        cost, step_seconds = self._cost / self._watched, self._seconds / self._steps
        budget = self._overhead * step_seconds
        if cost <= budget:
            return 1, 1
        affordable = max(_SHARE_FOR_PRODUCTS * budget - _HOOKS, _LEAST_SHARE * budget)
        return cost / affordable if affordable else math.inf, max(self._longest_seconds / step_seconds, 1)

    def _block(self, fewest: float, most: float) -> tuple[int, int]:
        """The size of the block that starts at this step, and its drawn step. It halves the period down to there."""
        start, size = self._step - self._step % self._period, self._period
        drawn = _draw(start, size)
        while size > 1 and (start < self._step or size // 2 >= fewest or size > most):
            half = size // 2
            start, size = (start, half) if self._step < start + half else (start + half, size - half)
            if not start <= drawn < start + size:
                drawn = _draw(start, size)
        return size, drawn


def _draw(start: int, size: int) -> int:
    """The same in every process. A tuple of whole numbers has a fixed hash, and no generator is touched."""
    return start + (hash((hash((start, size)), size, start)) >> 8) % size

"""Tells who made an autograd node. Autograd numbers its nodes in order, so a few turning points are enough."""

from __future__ import annotations

import bisect
from typing import Generic, TypeVar

Maker = TypeVar("Maker")

_LONGEST = 1 << 18


class NodeTimeline(Generic[Maker]):
    """Each maker, with the number of the first node that it made."""

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._makers: list[Maker] = []

    def add(self, first_number: int, maker: Maker) -> None:
        """The nodes from this number on are this maker's. A very long timeline forgets its older half."""
        if not self._makers or self._makers[-1] != maker:
            self._starts.append(first_number)
            self._makers.append(maker)
            if len(self._starts) > _LONGEST:
                del self._starts[: _LONGEST // 2], self._makers[: _LONGEST // 2]

    def maker_of(self, number: int) -> Maker | None:
        """None for a node from before the timeline began."""
        position = bisect.bisect_right(self._starts, number) - 1
        return self._makers[position] if position >= 0 else None

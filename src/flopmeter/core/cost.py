"""The measures of a row."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple


class Cost(NamedTuple):
    """Work in every convention. Costs add, and scale by a whole number."""

    flops: int = 0
    dense_flops: int = 0
    hardware_flops: int = 0
    other_ops: int = 0
    bytes_read: int = 0
    bytes_written: int = 0
    calls: int = 0

    @property
    def bytes(self) -> int:
        return self.bytes_read + self.bytes_written

    def __add__(self, other: Cost) -> Cost:  # type: ignore[override]
        return Cost(*[mine + theirs for mine, theirs in zip(self, other, strict=True)])

    def __mul__(self, times: int) -> Cost:  # type: ignore[override]
        return Cost._make([measure * times for measure in self])

    def __rmul__(self, times: int) -> Cost:  # type: ignore[override]
        return self * times

    def unneeded(self) -> Cost:
        """The same execution, as work that the hardware does and the model does not need."""
        return self._replace(flops=0, dense_flops=0, other_ops=0)


def total(costs: Iterable[Cost]) -> Cost:
    return Cost(*map(sum, zip(*costs, strict=True)))

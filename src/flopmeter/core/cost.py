"""The FLOPs, bytes and calls of one row of a report."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import NamedTuple


class Cost(NamedTuple):
    """The work of a row, in every convention. Costs add, and scale by a whole number.

    Attributes:
        flops: The floating-point arithmetic that the model needs. A multiply-add is 2.
        dense_flops: The same, with attention masks ignored.
        hardware_flops: What the kernels execute.
        other_ops: Comparisons, and integer and boolean arithmetic.
        bytes_read: The bytes of the operands.
        bytes_written: The bytes of the results.
        calls: How often the op ran.

    Example:
        >>> (3 * fm.Cost(flops=10, calls=1)).flops
        30
    """

    flops: int = 0
    dense_flops: int = 0
    hardware_flops: int = 0
    other_ops: int = 0
    bytes_read: int = 0
    bytes_written: int = 0
    calls: int = 0

    @property
    def bytes(self) -> int:
        """The bytes read plus those written."""
        return self.bytes_read + self.bytes_written

    def __add__(self, other: Cost) -> Cost:  # type: ignore[override]
        return Cost(*[mine + theirs for mine, theirs in zip(self, other, strict=True)])

    def __mul__(self, times: int) -> Cost:  # type: ignore[override]
        return Cost._make([measure * times for measure in self])

    def __rmul__(self, times: int) -> Cost:  # type: ignore[override]
        return self * times

    def arithmetic(self) -> Cost:
        """The FLOPs and other ops, without the bytes and the calls."""
        return self._replace(bytes_read=0, bytes_written=0, calls=0)

    def with_share_of_arithmetic(self, part: int, whole: int) -> Cost:
        """The same bytes and calls, with part / whole of the arithmetic."""
        return self._replace(
            flops=self.flops * part // whole,
            dense_flops=self.dense_flops * part // whole,
            hardware_flops=self.hardware_flops * part // whole,
            other_ops=self.other_ops * part // whole,
        )

    def unneeded(self) -> Cost:
        """The same execution, as work that the hardware does and the model does not need."""
        return self._replace(flops=0, dense_flops=0, other_ops=0)


def total(costs: Iterable[Cost]) -> Cost:
    measures, width = list(itertools.chain.from_iterable(costs)), len(Cost._fields)
    return Cost(*[sum(measures[place::width]) for place in range(width)])

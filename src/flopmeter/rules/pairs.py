"""Attention's cost, from the query-key pairs that its mask lets through."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from flopmeter.core.rows import Kind
from flopmeter.rules.operand import Operand
from flopmeter.rules.work import Part, Work

SOFTMAX_FLOPS = 6  # scale, max, subtract, exp, sum, divide
SOFTMAX_BACKWARD_FLOPS = 5  # p·(g − Σ g·p), then the scale
DROPOUT_FLOPS = 2
UNREADABLE_MASK = "An attention mask could not be read, so that attention counts every query-key pair."


def band_pairs(queries: int, keys: int, low: int | None = None, high: int | None = None) -> int:
    """The pairs (i, j) with low <= j − i <= high. None leaves that side open."""

    def triangle(side: int) -> int:
        return side * (side + 1) // 2 if side > 0 else 0

    def up_to(diagonal: int) -> int:
        """Row i has i + diagonal + 1 pairs, less those beyond either edge of the rectangle."""
        unclipped = triangle(queries + diagonal) - triangle(diagonal)
        return unclipped - triangle(queries + diagonal - keys) + triangle(diagonal - keys)

    return (queries * keys if high is None else up_to(high)) - (0 if low is None else up_to(low - 1))


def chunked_pairs(queries: int, keys: int, chunk: int) -> int:
    """Causal pairs inside chunks of `chunk` keys, for queries that are the last of the keys."""

    def within(length: int) -> int:
        rest = length % chunk
        return length // chunk * (chunk * (chunk + 1) // 2) + rest * (rest + 1) // 2

    return within(keys) - within(keys - queries)


@dataclass(frozen=True)
class Pairs:
    """Query-key pairs over all heads: those needed, those of the full square, and those executed."""

    needed: int
    dense: int
    executed: int
    notes: tuple[str, ...] = ()

    @staticmethod
    def in_band(planes: int, queries: int, keys: int, low: int | None = None, high: int | None = None) -> Pairs:
        needed = planes * band_pairs(queries, keys, low, high)
        return Pairs(needed, planes * queries * keys, needed)

    @staticmethod
    def under_mask(
        planes: int, queries: int, keys: int, mask: Operand | None, causal: bool, nonzero_masks: bool = False
    ) -> Pairs:
        """`causal` is aligned top-left. A kernel skips nothing for a mask that is a tensor."""
        structural = Pairs.in_band(planes, queries, keys, high=0 if causal else None)
        if mask is None or not mask.numel:
            return structural
        unmasked = mask.values.unmasked(queries, keys, causal=causal, nonzero_masks=nonzero_masks)
        if unmasked is None:
            return replace(structural, notes=(UNREADABLE_MASK,))
        return replace(structural, needed=unmasked * (planes // math.prod(mask.shape[:-2])))

    def __add__(self, other: Pairs) -> Pairs:
        sums = self.needed + other.needed, self.dense + other.dense, self.executed + other.executed
        return Pairs(*sums, self.notes + other.notes)

    def executing_all(self) -> Pairs:
        return replace(self, executed=self.dense)

    def _part(self, kind: Kind, needed_each: int, executed_each: int) -> Part:
        return Part(kind, needed_each * self.needed, needed_each * self.dense, executed_each * self.executed)

    def forward(self, d_qk: int, d_v: int, dropout: bool = False) -> Work:
        products, softmax = 2 * (d_qk + d_v), SOFTMAX_FLOPS + DROPOUT_FLOPS * dropout
        parts = self._part("matmul", products, products), self._part("elementwise", softmax, softmax)
        return Work(parts, notes=self.notes)

    def backward(
        self, query: Operand, key: Operand, value: Operand, dropout: bool = False, bias: Operand | None = None
    ) -> Work:
        """The required gradients. A fused kernel rebuilds the scores and computes all three regardless."""
        d_qk, d_v = query.size(-1), value.size(-1)
        scores = query.requires_grad or key.requires_grad or (bias is not None and bias.requires_grad)
        products = 2 * d_v * (value.requires_grad + scores) + 2 * d_qk * (query.requires_grad + key.requires_grad)
        softmax = SOFTMAX_BACKWARD_FLOPS + DROPOUT_FLOPS * dropout
        parts = (
            self._part("matmul", products, 2 * (3 * d_qk + 2 * d_v)),
            self._part("elementwise", softmax * scores, softmax + SOFTMAX_FLOPS),
        )
        return Work(parts, notes=self.notes)


NO_PAIRS = Pairs(0, 0, 0)

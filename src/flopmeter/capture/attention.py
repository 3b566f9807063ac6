"""Makes the math backend of `scaled_dot_product_attention` count as the fused kernels do."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from flopmeter._torch import dispatch, overrides
from flopmeter.capture.entries import Entry
from flopmeter.capture.mode import active_recorders, scoped
from flopmeter.capture.operands import Describer
from flopmeter.capture.platforms import enabled_kernels
from flopmeter.capture.weightless.attention import weightless_attention
from flopmeter.core.rows import Phase
from flopmeter.rules.attention import heads_first_pairs
from flopmeter.rules.pairs import DROPOUT_FLOPS, SOFTMAX_BACKWARD_FLOPS, SOFTMAX_FLOPS
from flopmeter.rules.pricing import Charge

# What the softmax ops cost per score, and what attention's whole softmax step costs per pair.
_SOFTMAXES = {
    "aten._safe_softmax": (5, SOFTMAX_FLOPS),
    "aten._softmax": (5, SOFTMAX_FLOPS),
    "aten._softmax_backward_data": (4, SOFTMAX_BACKWARD_FLOPS),
}


@dataclass(frozen=True)
class WrittenOutAttention:
    """The scope of attention that runs as separate ops over every pair, of which it needs only some."""

    needed: int
    dense: int
    dropout: bool

    def adjust(self, entry: Entry, charge: Charge, phase: Phase) -> Charge:
        cost = charge.cost
        if charge.kind == "matmul":
            dense = cost.flops
        elif entry.op in _SOFTMAXES:
            per_score, per_pair = _SOFTMAXES[entry.op]
            dense = cost.flops // per_score * (per_pair + DROPOUT_FLOPS * self.dropout)
        else:
            return charge._replace(cost=cost.unneeded())  # the softmax's row stands for these steps
        flops = dense * self.needed // self.dense if self.dense else 0
        hardware = max(cost.hardware_flops, flops)
        return charge._replace(cost=cost._replace(flops=flops, dense_flops=dense, hardware_flops=hardware))


def math_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    dropout_mask: torch.Tensor | None = None,
    **options: Any,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The kernel that stands in front of the math backend. With real tensors it only watches."""
    args = query, key, value, attn_mask, dropout_p, is_causal, dropout_mask
    recorders = active_recorders()
    if not recorders or min(query.dim(), key.dim()) < 2:
        return overrides.math_attention(*args, **options)
    is_fused = enabled_kernels() or recorders[-1].contents.target.attention
    if query.is_meta and is_fused and not dispatch.is_transforming():
        output = weightless_attention(
            query, key, value, attn_mask, dropout_p, is_causal, options.get("enable_gqa", False)
        )
        with dispatch.unobserved():
            return output, query.new_empty(0)
    describe = Describer(recorders[-1].contents)
    try:
        pairs = heads_first_pairs(describe(query), describe(key), describe(attn_mask), is_causal)
    except Exception:
        return overrides.math_attention(*args, **options)  # torch's own error names what is wrong
    for recorder in recorders:
        for note in pairs.notes:
            recorder.note(note)
    with scoped(recorders, WrittenOutAttention(pairs.needed, pairs.dense, dropout_p > 0)):
        return overrides.math_attention(*args, **options)

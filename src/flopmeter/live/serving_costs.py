"""Adds up serving steps. A step's cost is linear in a few sums over its requests, so only those are kept."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from flopmeter.core.algebra import Factor
from flopmeter.core.cost import Cost
from flopmeter.core.load import Load
from flopmeter.sources.language.model import LanguageModel
from flopmeter.sources.language.quantisation import Quantisation
from flopmeter.sources.language.served import as_served, attention_flops, linear_flops

Sums = dict[Factor, int]


class Batch(NamedTuple):
    """One engine step. `prefills` are places in `new`. `hits` are the lengths that the prefix cache supplied."""

    new: Sequence[int]
    cached: Sequence[int]
    logit_rows: int
    prefills: Sequence[int] = ()
    prefill_logit_rows: int = 0
    hits: Sequence[int] = ()


class ServingCosts:
    def __init__(
        self, llm: LanguageModel, quantisation: Quantisation | None = None, cache_factor: float = 1, replicas: int = 1
    ) -> None:
        self._formula, self._replicas = llm.serving_formula(), replicas
        self.tables = as_served(self._formula.tables, quantisation, cache_factor)
        self._coarse, context = self.tables.coarse, self.tables.context
        self.name = str(getattr(llm.config, "name_or_path", "") or context.provenance.model)
        self.caveats = replace(context, rows=tuple(labels.row(Cost()) for labels in self._coarse.rows))
        self._flops, self._attention = self.tables.totals["flops"], attention_flops(self.tables)
        self._linear = linear_flops(self.tables)
        self._all: Sums = {}
        self._prefill: Sums = {}
        self._saved: Sums = {}

    def add(self, batch: Batch) -> None:
        values, new, cached = self._formula.values, batch.new, batch.cached
        _add_to(self._all, values(new, cached, batch.logit_rows, replicas=self._replicas))
        if places := batch.prefills:
            part = [new[place] for place in places], [cached[place] for place in places]
            _add_to(self._prefill, values(*part, batch.prefill_logit_rows))
        if batch.hits:
            _add_to(self._saved, values(batch.hits, [0] * len(batch.hits), 0))

    def take(self) -> Load:
        """Everything that was added since this was last asked."""
        whole, prefill, saved = self._all, self._prefill, self._saved
        self._all, self._prefill, self._saved = {}, {}, {}
        if not whole:
            return Load()
        load, prefill_flops = Load.of(self._coarse.rows_at(whole), whole["tokens"]), self._flops_at(prefill)
        parts = {
            "prefill_flops": prefill_flops,
            "decode_flops": load.flops - prefill_flops,
            "attention_flops": self._attention.at(whole),
            "linear_flops": self._linear.at(whole),
            "prefix_cache_saved_flops": self._flops_at(saved),
            "prefill_tokens": prefill.get("tokens", 0),
            "decode_tokens": load.tokens - prefill.get("tokens", 0),
        }
        return replace(load, parts=parts)

    def totals_of(self, new: Sequence[int], cached: Sequence[int], logit_rows: int) -> tuple[int, int]:
        """The FLOPs and matmul FLOPs of these requests, which are not added."""
        values = self._formula.values(new, cached, logit_rows)
        return self._flops.at(values), self.tables.totals["matmul_flops"].at(values)

    def _flops_at(self, sums: Sums) -> int:
        return self._flops.at(sums) if sums else 0


def _add_to(sums: Sums, values: Sums) -> None:
    for name, value in values.items():
        sums[name] = sums.get(name, 0) + value

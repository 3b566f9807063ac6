"""Several models in one table."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from flopmeter.core.tables import NOT_COUNTED, Tables
from flopmeter.core.units import format_amount, format_count
from flopmeter.render.grid import Grid

CONVENTION = "In FLOPs a multiply-add is 2. MACs are those of matrix products, convolutions and attention."


def grid(counts: Sequence[Tables]) -> Grid:
    has_experts = any(tables.totals().active_params != tables.totals().params for tables in counts)
    rows, notes = [], [CONVENTION]
    for tables in counts:
        totals, bound, name = tables.totals(), "≥ " * bool(tables.unknown()), tables.provenance.model
        params = map(format_count, (totals.params, *[totals.active_params] * has_experts))
        work = (
            bound + format_amount(*amount) for amount in ((totals.flops, ""), (totals.macs, ""), (totals.bytes, "B"))
        )
        rows.append([name, ", ".join(tables.provenance.inputs), *params, *work])
        notes += [f"{name} has ops with no rule: {', '.join(tables.unknown())}."] * bool(bound)
        notes += [f"{name}: {note}" for note in tables.notes if "upper bound" in note or NOT_COUNTED in note]
    modes = {
        tables.provenance.mode: [t.provenance.model for t in counts if t.provenance.mode == tables.provenance.mode]
        for tables in counts
    }
    notes[1:1] = [f"{', '.join(names) if len(modes) > 1 else 'Each'}: {mode}." for mode, names in modes.items()]
    return Grid(["Model", "Input", "Params", *["Active"] * has_experts, "FLOPs", "MACs", "Bytes"], rows, 2, notes)


def records(counts: Sequence[Tables]) -> list[dict[str, Any]]:
    return [
        {"model": tables.provenance.model, "mode": tables.provenance.mode, "input": ", ".join(tables.provenance.inputs)}
        | tables.totals()._asdict()
        | {"unknown": " ".join(tables.unknown())}
        for tables in counts
    ]

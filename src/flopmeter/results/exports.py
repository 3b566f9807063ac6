"""A report's tables as records, and in the formats of papers and pull requests."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from flopmeter.core.tables import Tables
from flopmeter.core.units import format_shape
from flopmeter.render import text
from flopmeter.render.comparison import CONVENTION
from flopmeter.render.grid import Grid
from flopmeter.render.tree import module_cells


def row_records(tables: Tables) -> list[dict[str, Any]]:
    return [
        dict(zip(row._fields[:-1], row, strict=False))
        | {"shapes": " ".join(map(format_shape, row.shapes)), **row.cost._asdict()}
        | {"matmul_flops": row.cost.flops * (row.kind == "matmul"), "bytes": row.cost.bytes}
        for row in tables.rows
    ]


def group_records(label: str, groups: Mapping[str, Tables]) -> list[dict[str, Any]]:
    """Only modules have parameters of their own."""
    return [
        {label: name, "calls": sum(row.cost.calls for row in part.rows)}
        | {
            total: value
            for total, value in part.totals()._asdict().items()
            if label == "module" or "param" not in total
        }
        | {"unknown": " ".join(part.unknown())}
        for name, part in groups.items()
    ]


def cut_at(tables: Tables, depth: int) -> Tables:
    def ancestor(name: str) -> str:
        return ".".join(name.split(".")[:depth])

    rows = tuple(row._replace(module=ancestor(row.module)) for row in tables.rows)
    parameters = tuple(p._replace(modules=tuple(map(ancestor, p.modules))) for p in tables.parameters)
    return replace(tables, rows=rows, parameters=parameters)


def grid_of(tables: Tables, by: str, depth: int | None) -> Grid:
    if by == "module":
        header, rows, legend = module_cells(tables, depth, draws_lines=False)
    else:
        (header, rows), legend = text.grouped_cells(tables, by), []
    unknown = [f"These are lower bounds: {', '.join(tables.unknown())} had no rule."] * bool(tables.unknown())
    heading = f"{tables.provenance.model or 'Program'}: {'; '.join(text.facts(tables))}."
    return Grid(header, rows, 3 if by == "module" else 1, [heading, CONVENTION, *legend[:1], *unknown, *tables.notes])

"""Turns the sites' tallies into rows, or more quickly into totals."""

from __future__ import annotations

import functools
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from flopmeter.capture.attribution.sites import Site
from flopmeter.capture.costing.op_cost import OpCost
from flopmeter.capture.scopes.scope import Scope, charges_in
from flopmeter.core.cost import Cost
from flopmeter.core.rows import Phase, Row

_CAST = ("fp32", "tf32", "fp16", "bf16")
_new_tuple = tuple.__new__  # makes a row in a third of the time of Row(...)


class Tallies:
    """What each site had run at one moment. It holds no module and no tensor."""

    def __init__(self, sites: Iterable[Site]) -> None:
        self._sites = [
            (site.module.name, site.module.autocast, site.phase, site.scope, site.tally.copy())
            for site in sites
            if site.tally
        ]

    def op_costs(self) -> list[OpCost]:
        """Each one that is charged somewhere."""
        ran: dict[tuple[Phase, Scope | None], dict[OpCost, int]] = defaultdict(dict)
        for _, _, phase, scope, tally in self._sites:
            ran[phase, scope] |= tally
        charged: dict[OpCost, int] = {}
        for (phase, scope), tally in ran.items():
            charged |= tally if scope is None else {one: 1 for one in tally if any(charges_in(one, phase, scope))}
        return list(charged)

    def rows_for_totals(self) -> tuple[Row, ...]:
        """A few rows that add up to the same totals."""
        by_kind: dict[Any, tuple[list[int], list[Cost]]] = defaultdict(lambda: ([], []))
        for (phase, scope), tally in self._everywhere().items():
            for op_cost, calls in tally.items():
                for kind, _, _, cost in charges_in(op_cost, phase, scope):
                    times, costs = by_kind[kind]
                    times.append(calls)
                    costs.append(cost)
        return tuple(
            Row("", "", "forward", kind, "", (), "counted", _sum_of(times, costs))
            for kind, (times, costs) in by_kind.items()
        )

    def _everywhere(self) -> dict[tuple[Phase, Scope | None], dict[OpCost, int]]:
        """The tallies of all modules together."""
        everywhere: dict[tuple[Phase, Scope | None], dict[OpCost, int]] = defaultdict(dict)
        for _, _, phase, scope, tally in self._sites:
            merged = everywhere[phase, scope]
            for op_cost, calls in tally.items():
                merged[op_cost] = merged.get(op_cost, 0) + calls
        return everywhere

    def rows(self) -> tuple[Row, ...]:
        """One row for each set of labels, in order of first appearance."""
        fields_of: Callable[..., list[tuple[Any, ...]]] = functools.cache(_fields_of)  # equal layers have equal tallies
        sites_in = Counter((module, phase) for module, _, phase, _, _ in self._sites)
        rows: list[Row] = []
        places: dict[tuple[Any, ...], int] = {}
        for module, autocast, phase, scope, tally in self._sites:
            fields = fields_of(tuple(tally.items()), autocast, phase, scope)
            own = [
                _new_tuple(Row, (op, module, phase, kind, precision, shapes, status, cost))
                for op, kind, precision, shapes, status, cost in fields
            ]
            if sites_in[module, phase] == 1:
                rows += own
                continue
            for row in own:
                if (place := places.setdefault(row[:-1], len(rows))) == len(rows):
                    rows.append(row)
                else:
                    rows[place] = row.costing(rows[place].cost + row.cost)
        return tuple(rows)


def _sum_of(times: list[int], costs: list[Cost]) -> Cost:
    return Cost(*(sum(map(operator.mul, times, measures)) for measures in zip(*costs, strict=True)))


def _fields_of(
    tally: tuple[tuple[OpCost, int], ...], autocast: str | None, phase: Phase, scope: Scope | None
) -> list[tuple[Any, ...]]:
    """The fields of each of a site's rows, but for the module and the phase."""
    costs: dict[tuple[Any, ...], Cost] = {}
    for op_cost, calls in tally:
        for kind, precision, status, once in charges_in(op_cost, phase, scope):
            if autocast and op_cost.on_meta and kind == "matmul" and precision in _CAST and phase != "optimizer":
                precision = autocast
            labels = op_cost.op, kind, precision, op_cost.shapes, status
            cost = once if calls == 1 else once * calls
            costs[labels] = costs[labels] + cost if labels in costs else cost
    return [(*labels, cost) for labels, cost in costs.items()]

"""`derive`: runs a model once on symbolic sizes, and checks the result against plain counts."""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from flopmeter.api.calls import check_options
from flopmeter.api.count import count
from flopmeter.api.inputs import prepare_inputs, split_inputs
from flopmeter.api.programs import describe_mode, module_behind, rebound
from flopmeter.api.running import Loss, ignored, run_once
from flopmeter.api.targets import assumed_target
from flopmeter.capture.recorder import Recorder
from flopmeter.capture.state import StateGuard
from flopmeter.capture.weightless.copies import WeightlessCopy, weightless_copy
from flopmeter.capture.weightless.symbolic import symbolic_sizes
from flopmeter.core.conditions import Range, Region, region_around
from flopmeter.core.errors import InputError, summarise
from flopmeter.core.rows import Row
from flopmeter.core.symbolic import Trace, polynomial_of
from flopmeter.core.tables import Provenance, Tables
from flopmeter.core.target import Target
from flopmeter.results.formula import Formula, whole_size
from flopmeter.results.formula_file import Piece
from flopmeter.results.symbolic_tables import Costs, Labels, SymbolicTables

Sizes = dict[str, int]

_INEXACT_BYTES = "The formula's FLOPs are exact. Its bytes or other ops differed a little from a plain count."


def derive(
    model: Callable[..., Any],
    make_inputs: Callable[..., Any],
    /,
    *,
    backward: bool = False,
    loss: Loss | None = None,
    target: str | None = None,
    attention: str | None = None,
    **sizes: int,
) -> Formula:
    """A model's cost as an exact function of named sizes.

    Args:
        model: A module or other callable. A module is copied to the meta device, and is itself never run.
        make_inputs: Takes the sizes by name, and returns a tuple of arguments or a dict of keywords.
        backward: Also count the backward pass, as `count` does.
        loss: As for `count`. So are `target` and `attention`.
        sizes: Each size's name, and a value that the model accepts.
    """
    check_options("derive", model, None, backward, loss)
    if not callable(make_inputs):
        raise InputError(
            "make_inputs must be a function from sizes to inputs, such as lambda batch: (torch.empty(batch, 8),)."
        )
    if not sizes:
        raise InputError("Name at least one size, with a value to start from: derive(model, make_inputs, batch=2).")
    start = {name: whole_size(name, size) for name, size in sizes.items()}
    deriver = Deriver(model, make_inputs, backward, loss, assumed_target(target, attention))
    formula = Formula(list(start), [deriver.piece(start)], deriver.piece)
    # A batch of one is always a piece of its own, and a saved formula is expected to cover both.
    for name in (name for name in start if "batch" in name):
        with contextlib.suppress(Exception):  # batch norm, for one, cannot train on a single sample
            formula(**start | {name: 2 if start[name] == 1 else 1})
    return formula


class Deriver:
    def __init__(
        self, fn: Callable[..., Any], make_inputs: Callable[..., Any], backward: bool, loss: Loss | None, target: Target
    ) -> None:
        self._target = target
        self._original = fn
        self._make_inputs = make_inputs
        self._backward = backward
        self._loss = loss
        self._copy: WeightlessCopy | None = None
        self._fn = fn
        if (model := module_behind(fn)) is not None:
            with contextlib.suppress(Exception):  # then the model itself runs, and is put back afterwards
                self._copy = weightless_copy(model)
                self._fn = rebound(fn, self._copy.model)

    def piece(self, sizes: Sizes) -> Piece:
        try:
            plain = self._count(sizes)
        except Exception as error:
            args, kwargs = split_inputs(self._make_inputs(**sizes))
            real = count(self._original, *args, kwargs=kwargs, backward=self._backward, loss=self._loss)
            return _single_point(sizes, real.tables, f"it does not run without weights ({summarise(error)})")
        trace = Trace(sizes)
        try:
            symbolic = self._count(symbolic_sizes(trace), is_symbolic=True)
        except Exception as error:
            return _single_point(sizes, plain, f"it does not run on symbolic sizes ({summarise(error)})")
        region = region_around(sizes, trace.conditions)
        tables = SymbolicTables(_polynomial_rows(symbolic.rows, region.fixed()), replace(plain, rows=()))
        notes = dict.fromkeys(plain.notes)
        for point, expected in itertools.chain([(sizes, plain)], self._checks(region, sizes)):
            rows = tables.rows_at(dict(point.items()))
            if _work(rows) != _work(expected.rows):
                return _single_point(sizes, plain, f"a symbolic run disagreed with a plain count at {point}")
            if replace(plain, rows=rows).totals()[:7] != expected.totals()[:7]:
                notes[_INEXACT_BYTES] = None
        modules = tuple(module._replace(outputs=()) for module in plain.modules)  # they held at these sizes only
        return Piece(region, SymbolicTables(tables.rows, replace(plain, rows=(), modules=modules, notes=tuple(notes))))

    def _count(self, sizes: Mapping[str, Any], is_symbolic: bool = False) -> Tables:
        model = module_behind(self._fn)
        recorder = Recorder(model, guard=StateGuard(), weightless=True, symbolic=is_symbolic, target=self._target)
        if self._copy is not None:
            self._copy.share_values(recorder.contents)

        def call() -> Any:
            with ignored(), torch.device("meta"):
                inputs = split_inputs(self._make_inputs(**sizes))
                args, kwargs = prepare_inputs(self._fn, *inputs, recorder.contents, to_meta=True)
            return self._fn(*args, **kwargs)

        run_once(call, recorder, self._backward, self._loss)
        return recorder.tables(Provenance(mode=describe_mode(model, self._backward)))

    def _checks(self, region: Region, sizes: Sizes) -> Iterator[tuple[Sizes, Tables]]:
        """Plain counts elsewhere in the region: one near, and one far out, past any window or chunk."""
        for stretches in ((2, 1), (97, 11, 3)):
            for point in filter(None, (_point_in(region, sizes, stretch) for stretch in stretches)):
                with contextlib.suppress(Exception):  # the model may refuse these sizes for reasons of its own
                    counted = self._count(point)
                    break
            else:
                continue
            yield point, counted


def _point_in(region: Region, sizes: Sizes, stretch: int) -> Sizes | None:
    """Sizes in the region that are about `stretch` times these. Each is moved as far as the others allow."""
    point = dict(sizes)
    for offset, (name, size) in enumerate(sizes.items(), 1):
        low, high = region.ranges[name]
        wanted = size * (stretch if "batch" not in name else min(stretch, 3)) + offset
        top = wanted if high is None else min(wanted, high)
        upward = range(top, (top + 4096 if high is None else high) + 1)
        for candidate in itertools.chain(upward, range(top, max(top - 4096, low - 1), -1)):
            if candidate != size and region.contains(dict([*point.items(), (name, candidate)])):
                point[name] = candidate
                break
    return None if point == sizes else point


def _polynomial_rows(rows: Iterable[Row], fixed: Sizes) -> dict[Labels, Costs]:
    merged: dict[Labels, Costs] = {}
    for row in rows:
        costs = tuple(polynomial_of(measure) for measure in row.cost)
        costs = tuple(cost.substitute(fixed) for cost in costs) if fixed else costs
        earlier = merged.get(Labels.of(row))
        merged[Labels.of(row)] = costs if earlier is None else tuple(a + b for a, b in zip(earlier, costs, strict=True))
    return merged


def _work(rows: Iterable[Row]) -> Counter[tuple[object, ...]]:
    """FLOPs by module, phase and kind. The ops themselves may differ between two right counts."""
    work: Counter[tuple[object, ...]] = Counter()
    for row in rows:
        for index, flops in enumerate(row.cost[:3]):
            work[row.module, row.phase, row.kind, index] += flops
    return +work


def _single_point(sizes: Sizes, tables: Tables, reason: str) -> Piece:
    """A plain count, as a piece that holds at its own sizes alone."""
    note = f"This model has no closed form, because {reason}. Each new size is counted afresh."
    context = replace(tables, rows=(), notes=(*tables.notes, note))
    region = Region({name: Range(size, size) for name, size in sizes.items()})
    return Piece(region, SymbolicTables(_polynomial_rows(tables.rows, {}), context))

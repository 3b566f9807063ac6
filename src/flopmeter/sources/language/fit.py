"""Finds how each row of a model's count grows with the length, from a few short runs and a check further out."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction

from flopmeter.capture.special.weightless_attention import OP
from flopmeter.core.cost import Cost
from flopmeter.core.errors import FormulaError
from flopmeter.core.rows import is_within
from flopmeter.sources import transformers_facts
from flopmeter.sources.language.tracer import TracedRun
from flopmeter.symbolic.tables import RowLabels

# A cost is a sum of these, for a length n that a chunked layer cuts into k chunks.
CHUNK_TERMS = ("k", "k²", "n·k")
HIGHER_TERMS = ("n²", *CHUNK_TERMS)
TERMS = ("one", "n", *HIGHER_TERMS)
ATTENTION_OPS = (OP.replace("::", "."), OP.replace("::", ".") + "_backward")

Coefficients = Counter[str]  # by term
FittedCost = dict[str, Coefficients]  # by the measures of a Cost

_FIRST_LENGTH = 13
_FAR_LENGTH = 4099
_NEGLIGIBLE = Fraction(1, 100_000)


def terms_at(length: int, chunk: int | None) -> tuple[int, ...]:
    chunks = -(-length // chunk) if chunk else 0
    return 1, length, length * length, chunks, chunks * chunks, length * chunks


@dataclass(frozen=True)
class Fit:
    """How each row of a count grows with the length.

    For each row, the coefficients of `TERMS` in each field of its cost.
    """

    rows: dict[RowLabels, FittedCost]
    chunk: int | None
    loops: bool
    sample: TracedRun
    sample_length: int


def costs_of(run: TracedRun) -> dict[RowLabels, Cost]:
    """A run's rows, less the attention that is known by its pattern and needs no fitting."""
    patterned = {module for module, _ in run.attention}
    costs: dict[RowLabels, Cost] = {}
    for row in run.tables.rows:
        if row.op not in ATTENTION_OPS or row.module not in patterned:
            labels = RowLabels.of(row)
            costs[labels] = costs[labels] + row.cost if labels in costs else row.cost
    return costs


def fit_lengths(trace: Callable[[int], TracedRun], longest: int | None) -> Fit:
    """Fits each row from runs at a few lengths. Raises `FormulaError` for a model whose cost has another form."""
    run_at = functools.cache(trace)
    first = run_at(_FIRST_LENGTH)
    chunk = _chunk_size(first)
    # From here on every expert has a token, so the weights read no longer grow.
    start = max([_FIRST_LENGTH, *(-(-bank.experts // bank.chosen) for bank in first.banks)])
    if chunk:
        base = (start - 1) // chunk
        within = [(0, chunk // 4), (0, chunk // 2), (0, chunk - 1), (1, chunk // 4), (1, chunk // 2), (2, 1)]
        if base * chunk + chunk // 4 < start:
            base += 1
        lengths = [(base + chunks) * chunk + rest for chunks, rest in within]
    else:
        lengths = [start, start + 3, start + 8]
    calls = [sum(row.cost.calls for row in run_at(length).tables.rows) for length in (lengths[0], lengths[-1])]
    loops = calls[1] > calls[0] + len(first.tables.modules) // 8
    # A run that loops over tokens is slow, and has no chunk for a short check to hide in.
    far = (lengths[-1] + 3 * chunk + chunk // 3) if chunk else 3 * lengths[-1] if loops else max(_FAR_LENGTH, 3 * start)
    if longest is not None and lengths[-1] < longest and not chunk:
        far = min(far, longest)
    samples = [costs_of(run_at(length)) for length in (*lengths, far)]
    return Fit(_solve(samples, [*lengths, far], chunk), chunk, loops, run_at(lengths[0]), lengths[0])


def _chunk_size(run: TracedRun) -> int | None:
    """Finds the size of a model's chunks, if it has any.

    A chunked layer pads a short input to one chunk, and masks it with a triangle of that size.
    """
    attention = {module for module, _ in run.attention}
    sizes = {
        row.shapes[0][-1]
        for row in run.tables.rows
        if row.op in ("aten.tril", "aten.triu", "aten.tril_", "aten.triu_")
        and row.shapes
        and row.shapes[0][-1] > _FIRST_LENGTH + 1
        if not any(is_within(row.module, module) for module in attention)
    }
    return min(sizes) if sizes else transformers_facts.stated_chunk(run.model)


def _solve(
    samples: Sequence[dict[RowLabels, Cost]], lengths: Sequence[int], chunk: int | None
) -> dict[RowLabels, FittedCost]:
    """Solves for each row's coefficients, from its costs at these lengths.

    The last sample only checks. A small row that fails becomes an estimate, and a large one an error.
    """
    width = len(lengths) - 1
    inverse = _inverse([terms_at(length, chunk)[:width] for length in lengths[:-1]])
    far_terms = terms_at(lengths[-1], chunk)
    whole = sum(cost.flops for cost in samples[-1].values())

    @functools.cache
    def exact(values: tuple[int, ...]) -> Coefficients | None:
        solved = [sum(weight * value for weight, value in zip(row, values, strict=False)) for row in inverse]
        if sum(c * term for c, term in zip(solved, far_terms, strict=False)) != values[-1] or any(
            c != int(c) for c in solved
        ):
            return None
        return Counter(dict(zip(TERMS, map(int, solved), strict=False)))

    def proportional(values: tuple[int, ...]) -> Coefficients:
        slope = max(round((values[-1] - values[0]) / (lengths[-1] - lengths[0])), 0)
        return Counter(one=max(values[0] - slope * lengths[0], 0), n=slope)

    rows: dict[RowLabels, FittedCost] = {}
    for labels in dict.fromkeys(labels for sample in samples for labels in sample):
        costs = [sample.get(labels, Cost()) for sample in samples]
        if labels.op in ATTENTION_OPS:  # called directly: its needed pairs are the dense ones under a causal mask
            costs = [cost._replace(flops=cost.dense_flops, hardware_flops=cost.dense_flops) for cost in costs]
        measured = {measure: tuple(getattr(cost, measure) for cost in costs) for measure in Cost._fields}
        inexact = {measure for measure, values in measured.items() if exact(values) is None}
        is_large = labels.kind == "matmul" or max(measured["dense_flops"]) > whole * _NEGLIGIBLE
        if is_large and inexact & {"flops", "dense_flops"}:
            raise FormulaError(
                f"the cost of {labels.op} in {labels.module or 'the model'} is no polynomial in the length"
                + (f" and its chunks of {chunk}" if chunk else "")
            )
        if inexact - {"calls"} and labels.status == "counted":
            labels = labels._replace(status="estimated")
        fitted = rows.setdefault(labels, {measure: Counter() for measure in Cost._fields})
        for measure, values in measured.items():
            fitted[measure].update(exact(values) or proportional(values))
    return rows


def _inverse(matrix: Sequence[Sequence[int]]) -> list[list[Fraction]]:
    """The exact inverse of a small matrix."""
    size = len(matrix)
    rows = [[*map(Fraction, row), *(Fraction(i == j) for j in range(size))] for i, row in enumerate(matrix)]
    for column in range(size):
        pivot = next((i for i in range(column, size) if rows[i][column]), None)
        if pivot is None:
            raise FormulaError("its chunks are too short to tell their cost from that of its tokens")
        rows[column], rows[pivot] = rows[pivot], rows[column]
        rows[column] = [value / rows[column][column] for value in rows[column]]
        for i in range(size):
            if i != column:
                rows[i] = [value - rows[i][column] * lead for value, lead in zip(rows[i], rows[column], strict=True)]
    return [row[size:] for row in rows]


def work_per_step(
    fit: Fit, logit_row: dict[RowLabels, Cost], two_requests: Callable[[int], TracedRun]
) -> dict[RowLabels, Cost]:
    """The work that a second request does not repeat, if that includes products. Otherwise it is negligible."""
    if not any(
        labels.kind == "matmul" and costs["flops"]["one"] > logit_row.get(labels, Cost()).flops
        for labels, costs in fit.rows.items()
    ):
        return {}
    one, two = costs_of(fit.sample), costs_of(two_requests(fit.sample_length))
    once = {
        labels: Cost(*(max(2 * single - both, 0) for single, both in zip(cost, two[labels], strict=True)))
        for labels, cost in one.items()
        if labels in two
    }
    return once if any(labels.kind == "matmul" and cost.flops for labels, cost in once.items()) else {}

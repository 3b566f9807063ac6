"""Counts a model's calls on the side, on a weightless copy, so that the real ones run untouched."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from flopmeter.api.inputs import prepare_inputs
from flopmeter.api.pieces import piece_around
from flopmeter.api.running import ignored, run_once
from flopmeter.capture.recorder import Recorder, outside_any_count
from flopmeter.capture.signatures import rebuilt
from flopmeter.capture.state import StateGuard
from flopmeter.capture.surroundings import restoring_surroundings
from flopmeter.capture.trees import tensors_in
from flopmeter.capture.weightless.copies import WeightlessCopy, stand_in_for
from flopmeter.core.load import Load
from flopmeter.core.rows import Row
from flopmeter.core.tables import Provenance, Tables
from flopmeter.core.target import Target
from flopmeter.results.formula_file import Piece

Sizes = tuple[int, ...]
Outputs = tuple[int, ...]  # the places, among a call's output tensors, of those that backward starts from
OnTables = Callable[[Tables], None]

_PLAIN_COUNTS = 3  # after this many sizes, they are taken to keep changing
_MOST_PIECES = 16


class Form(NamedTuple):
    """All that a call's work depends on, but for the model and the sizes."""

    structure: Any
    method: str
    has_gradients: bool
    autocast: str | None
    device: torch.device


class Passes(NamedTuple):
    forward: Load
    backward: Load

    @staticmethod
    def of(rows: Sequence[Row]) -> Passes:
        return Passes(*(Load.of([row for row in rows if (row.phase == "forward") == first]) for first in (True, False)))


class SideCounter:
    """For one form of call, with backward from one set of outputs. It derives a formula if sizes keep changing."""

    def __init__(self, copy: WeightlessCopy, form: Form, outputs: Outputs, target: Target, on_tables: OnTables) -> None:
        self._copy, self._form, self._outputs, self._target = copy, form, outputs, target
        self._on_tables = on_tables
        self._counted: list[Sizes] = []
        self._leaders: list[int | None] = []
        self._pieces: list[Piece] = []
        self._derivations = 0

    def by_formula(self, sizes: Sizes) -> Passes | None:
        """Takes microseconds. None if no piece holds at these sizes."""
        if not self._pieces or self._sizes_from(named := self._named(sizes)) != list(sizes):
            return None
        values: dict[Any, int] = dict(named)
        piece = next((piece for piece in self._pieces if piece.region.contains(values)), None)
        return None if piece is None else Passes.of(piece.tables.coarse.rows_at(values))

    def count(self, sizes: Sizes) -> Passes:
        """Raises whatever the model raises without weights."""
        tables = self._tables(sizes, is_symbolic=False)
        self._on_tables(tables)
        if self._derivations < _MOST_PIECES:
            self._counted.append(sizes)
            if len(self._counted) >= _PLAIN_COUNTS:
                self._derive(sizes, tables)
        return Passes.of(tables.rows)

    def _derive(self, sizes: Sizes, tables: Tables) -> None:
        """Sizes that have always moved together, like a length and its mask's, are one symbol."""
        moves = [tuple(size - column[0] for size in column) for column in zip(*self._counted, strict=True)]
        leaders = [moves.index(move) if any(move) else None for move in moves]
        if leaders != self._leaders:
            self._leaders, self._pieces = leaders, []
        self._derivations += 1
        with contextlib.suppress(Exception):  # then each size is counted
            piece = piece_around(
                self._named(sizes),
                tables,
                lambda named, is_symbolic: self._tables(self._sizes_from(named), is_symbolic),
            )
            self._pieces.append(piece)
            if len(piece.region.fixed()) == len(self._named(sizes)):  # it holds at these sizes alone
                self._derivations += _MOST_PIECES // 3

    def _named(self, sizes: Sizes) -> dict[str, int]:
        return {f"size{place}": sizes[place] for place, leader in enumerate(self._leaders) if leader == place}

    def _sizes_from(self, named: Mapping[str, Any]) -> list[Any]:
        first = self._counted[0]
        return [
            first[place] if leader is None else named[f"size{leader}"] + (first[place] - first[leader])
            for place, leader in enumerate(self._leaders)
        ]

    def _tables(self, sizes: Sequence[Any], is_symbolic: bool) -> Tables:
        model, form = self._copy.model, self._form
        recorder = _side_recorder(model, self._target, is_symbolic)
        self._copy.share_values(recorder.contents)
        fn = getattr(model, form.method) if form.method else model

        def call() -> Any:
            with outside_any_count(), torch.enable_grad():  # where an empty tensor would be taken to hold a guess
                inputs = rebuilt(form.structure, sizes)
            with ignored():
                args, kwargs = prepare_inputs(fn, *inputs, recorder.contents, to_meta=True)
            with _autocasting(form.device, form.autocast, self._copy.cast_to):
                return fn(*args, **kwargs)

        def starts(output: Any) -> list[torch.Tensor]:
            tensors = list(tensors_in(output))
            return [tensors[place] for place in self._outputs]

        with _aside(), restoring_surroundings(model), torch.set_grad_enabled(form.has_gradients):
            run_once(call, recorder, bool(self._outputs), starts)
        return recorder.tables(Provenance())


def optimizer_load(optimizer: torch.optim.Optimizer) -> Load | None:
    """One step on this rank's shards. None for an optimizer that is not torch's own, which might do anything."""
    kind: Any = type(optimizer)
    if not kind.__module__.startswith("torch.optim.") or kind is torch.optim.LBFGS:
        return None
    groups = []
    with _aside():
        for group in optimizer.param_groups:
            shards = (p.to_local() if hasattr(p, "to_local") else p for p in group["params"] if p.grad is not None)
            stand_ins = [stand_in_for(shard).requires_grad_() for shard in shards]
            for stand_in in stand_ins:
                stand_in.grad = torch.empty_like(stand_in)
            settings = {name: float(value) if torch.is_tensor(value) else value for name, value in group.items()}
            settings |= {name: False for name in ("fused", "capturable") if name in group}
            groups.append(
                {name: value for name, value in settings.items() if name != "param_names"} | {"params": stand_ins}
            )
        copy = kind([group for group in groups if group["params"]])
        for _ in range(2):  # the first step also makes the state
            run_once(copy.step, recorder := _side_recorder(None, Target(is_assumed=True), False))
    return Load.of(recorder.tables(Provenance()).rows)


def _side_recorder(model: torch.nn.Module | None, target: Target, is_symbolic: bool) -> Recorder:
    return Recorder(model, guard=StateGuard(), weightless=True, symbolic=is_symbolic, target=target, is_alone=True)


@contextlib.contextmanager
def _aside() -> Iterator[None]:
    with outside_any_count(), torch.inference_mode(False), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def _autocasting(device: torch.device, precision: str | None, cast_to: torch.dtype | None) -> Any:
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision or "", cast_to)
    is_narrow = dtype in (torch.bfloat16, torch.float16)
    return torch.autocast(device.type, dtype if is_narrow else None, enabled=is_narrow)

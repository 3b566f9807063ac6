"""One count from start to finish: puts the mode and the hooks in place, and turns their tallies into tables."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from flopmeter._torch.dispatch import without_modes
from flopmeter._torch.tensors import first_weight_in
from flopmeter._torch.thread_state import backward_on_this_thread
from flopmeter.capture.attribution import experts
from flopmeter.capture.attribution.modules import parameter_table, type_name
from flopmeter.capture.dispatch.count_state import CountState
from flopmeter.capture.dispatch.hooks import Hooks
from flopmeter.capture.dispatch.mode import CountingMode, open_counts
from flopmeter.capture.dispatch.restore import StateGuard
from flopmeter.capture.dispatch.tallies import Tallies
from flopmeter.capture.order.op_log import OpLog
from flopmeter.capture.process import prepared_for_counting
from flopmeter.capture.special.higher_order import run_higher_order
from flopmeter.capture.special.math_attention import math_attention
from flopmeter.capture.special.weightless_norms import FusingNorms
from flopmeter.capture.tensors.quantised import LAZY_SHAPE
from flopmeter.capture.weightless.literals import KeepingLiterals
from flopmeter.capture.weightless.symbolic import SymbolicResizing
from flopmeter.core.collector import collector_paused
from flopmeter.core.notes import assumption, missed
from flopmeter.core.tables import Provenance, Tables
from flopmeter.core.target import ANY_DEVICE, Target
from flopmeter.core.version import VERSION
from flopmeter.results.deferred_report import DeferredReport
from flopmeter.results.report import Report
from flopmeter.rules.registry import REGISTRY

_NOTHING_RAN = missed("No op reached PyTorch's dispatcher. A CUDA graph's replay and other runtimes cannot be seen.")
_AUTOCAST_ON_META = assumption(
    "Autocast does nothing on the meta device. The products of modules that ran under it are given its precision, "
    "and bytes are those of the model's own dtype. count's autocast= has the casts too."
)
_REAL_KERNELS = (
    "target= and attention= choose the kernels of a weightless run. This one had real tensors, so it counts the "
    "kernels that ran. Build the model on the meta device to count another device's."
)
_LAZY = "A lazy module never ran, so its parameters have no size yet."


class Recorder(CountState):
    """Counts what runs inside `watching()`. `report` and `tables` give what it has found so far."""

    def __init__(
        self,
        model: nn.Module | None = None,
        *,
        guard: StateGuard | None = None,
        weightless: bool = False,
        symbolic: bool = False,
        most_repeats: int | None = None,
        target: Target = ANY_DEVICE,
        keeps_order: bool = False,
    ) -> None:
        super().__init__(model, guard, weightless, symbolic, most_repeats, target)
        self.log = OpLog(weightless, target.capability == "cpu") if keeps_order else None
        self.banks: list[experts.Bank] = []
        self.hooks = Hooks(self)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Counts what runs in this thread during a block."""
        with (
            prepared_for_counting(),
            collector_paused() if self.log is not None and self._weightless else contextlib.nullcontext(),
            # Sequence numbers are per thread, so backward stays on this one, as it does on a CPU anyway.
            backward_on_this_thread(),
            self.hooks.installed(),
            self.missed_work.watching(self._is_outside_any_scope, self._weightless),
            KeepingLiterals(self.meta_values) if self._weightless else contextlib.nullcontext(),
            FusingNorms() if self.log is not None and not self.log.is_for_a_cpu else contextlib.nullcontext(),
            SymbolicResizing() if self.symbolic else contextlib.nullcontext(),
            CountingMode(self, run_higher_order, math_attention),
        ):
            self.is_open = True
            self.look_for_autocast(self.index.outside)
            try:
                yield
            finally:
                self.is_open = False

    def _is_outside_any_scope(self) -> bool:
        return self in open_counts() and self.attribution.current().scope is None

    def devices(self) -> list[torch.device]:
        """Where the products ran, or with none, the other ops. A CPU beside an accelerator only feeds it."""
        op_costs = [op_cost for site in self.attribution.sites.values() for op_cost in site.tally]
        working = [op_cost for op_cost in op_costs if op_cost.has_matmul] or op_costs
        found = dict.fromkeys(op_cost.device for op_cost in working if op_cost.device is not None)
        return [device for device in found if device.type != "cpu"] or [torch.device("cpu")]

    def tables(self, provenance: Provenance) -> Tables:
        context, tallies = self._findings(provenance)
        return replace(context, rows=tallies.rows())

    def report(self, provenance: Provenance) -> Report:
        context, tallies = self._findings(provenance)
        return DeferredReport(context, tallies.rows, tallies.rows_for_totals)

    def _findings(self, provenance: Provenance) -> tuple[Tables, Tallies]:
        """Everything but the rows, and the tallies from which those are made."""
        model, named = self.index.settle_names()
        self.banks = experts.find_banks(self.choices, named, self.index)
        routers = {choice.where.name for choice in self.choices}
        parameters = experts.with_active_shares(parameter_table(self.index.without_copies(named)), self.banks, routers)
        tallies = Tallies(self.attribution.sites.values())
        op_costs = tallies.op_costs()
        missing = {op_cost.op: op_cost.missing for op_cost in op_costs if op_cost.missing is not None}
        self._notes |= {note: None for op_cost in op_costs for note in op_cost.notes}
        self._notes |= dict.fromkeys(experts.doubts(self.banks, named))
        if self._saw_meta and self._saw_autocast:
            self.note(_AUTOCAST_ON_META)
        if not self._saw_meta and self.meta_values.target != ANY_DEVICE:
            self.note(_REAL_KERNELS)
        if not op_costs:
            self.note(_NOTHING_RAN)
        if any(parameter.shape == LAZY_SHAPE for parameter in parameters):
            self.note(_LAZY)
        provenance = replace(
            provenance,
            model=provenance.model or ("" if model is None else type_name(model)),
            device=provenance.device or ("meta" if self._saw_meta else _device_of(named)),
            target=self.meta_values.target.name if self._saw_meta else "",
            versions={"flopmeter": VERSION, "torch": str(torch.__version__)},
        )
        notes = (*self._notes, *REGISTRY.faults)
        return Tables((), parameters, self.index.table(named), tuple(missing.values()), notes, provenance), tallies


def outside_any_count() -> contextlib.AbstractContextManager[Any]:
    """Hides a count's ops from another that is open around it."""
    return without_modes()


def _device_of(named: list[tuple[str, nn.Module]]) -> str:
    parameter = first_weight_in(named[0][1]) if named else None
    return "" if parameter is None else str(parameter.device)

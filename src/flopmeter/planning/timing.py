"""A program's predicted time on devices."""

from __future__ import annotations

from dataclasses import replace

from flopmeter.analysis.ordered.footprints import needed_for
from flopmeter.analysis.ordered.liveness import Allocator, is_a_cpu
from flopmeter.analysis.timing.predicted import PredictedTime, Tokens
from flopmeter.analysis.timing.ranges import FAR_GAP, HOSTS, NEAR_GAP, EvidenceGap, trust_in_a_step
from flopmeter.analysis.timing.speeds import Speeds
from flopmeter.analysis.timing.step import StepKernels
from flopmeter.analysis.utilisation import Products, products_by_precision, seconds_at_peak, with_minor_peaks
from flopmeter.core.device import Device
from flopmeter.core.notes import Effect, casts_doubt, effect_of
from flopmeter.core.progress import announce
from flopmeter.core.tables import Tables
from flopmeter.planning.own_kernels import speeds_of
from flopmeter.sources.variants import Program

_GIB = 2**30 / 1e9  # makers advertise binary gigabytes, of which some cards keep a part for themselves
_COMPILED_MEMORY = "Memory is eager mode's, less the tensors that fusion never writes. The compiler may keep others."
_RECURRENT = ("LSTM", "GRU", "RNN")


class Predictor:
    """One program's kernels, which are found once and timed on any device of the kind that it was run for."""

    def __init__(self, program: Program, is_compiled: bool, is_for_a_cpu: bool) -> None:
        announce("Following the run")
        self._is_compiled = is_compiled
        self._steps = [StepKernels(run, is_compiled, is_for_a_cpu) for run in program.runs()]
        self.tables = tables = self._steps[0].run.tables
        self._trains = any(op.phase == "backward" for op in self._steps[0].run.ops)
        self._products: dict[str, Products] = {}
        self._flops = 0.0
        for run in (step.run for step in self._steps):
            self._flops += run.times * run.tables.totals().flops
            for unit, flops in products_by_precision(run.tables.rows).items():
                self._products[unit] = self._products.get(unit, Products()).plus(flops, run.times)
        self._notes = [note for note in tables.notes if casts_doubt(note) or effect_of(note) is Effect.ASSUMPTION]
        self._notes += [_COMPILED_MEMORY] if is_compiled else []
        self._notes += on_unknown_ops(tables)
        self._gaps = self._find_gaps()

    def _find_gaps(self) -> list[EvidenceGap]:
        gaps = []
        main = max(self._products, key=lambda unit: self._products[unit].hardware, default="")
        if main not in ("fp16", "bf16"):
            gaps.append(EvidenceGap(f"work in {main}" if main else "work with no products", NEAR_GAP))
        if "tokens" in self.tables.figures:
            gaps.append(EvidenceGap("a model of tokens", NEAR_GAP))
        if any(module.type in _RECURRENT for module in self.tables.modules):
            gaps.append(EvidenceGap("recurrent layers", FAR_GAP))
        if self.tables.is_lower_bound():
            gaps.append(EvidenceGap("work that could not be counted", FAR_GAP))
        return gaps

    def on(self, device: Device) -> PredictedTime:
        source, figures = self.tables.provenance, self.tables.figures
        peak, least = map(max, zip(*(step.peaks(Allocator.of(device)) for step in self._steps), strict=True))
        facts = [source.mode, ", ".join(source.inputs), "compiled" if self._is_compiled else "eager"]
        memory = device.memory
        fits = memory is None or least <= memory * _GIB
        found = PredictedTime(source.model or "Program", tuple(filter(None, facts)), device.name, 1, peak, memory, fits)
        if not fits:
            return found
        speeds = speeds_of(device, self._products)
        speeds = replace(speeds, device=with_minor_peaks(self._products, speeds.device))
        at_peak = seconds_at_peak(self._products, speeds.device)
        return replace(
            self._timed(found, speeds),
            is_tight=memory is not None and needed_for(peak, device) > memory,
            flops=self._flops,
            seconds_at_peak=at_peak.needed if at_peak else 0,
            samples=figures.get("samples", 0),
            tokens=figures.get("tokens", 0),
            notes=tuple(map(str, self._notes)),
        )

    def _timed(self, found: PredictedTime, speeds: Speeds) -> PredictedTime:
        trust = trust_in_a_step(speeds, self._trains, self._is_compiled, self._gaps)
        spent, totals, low, high = [], [], 0.0, 0.0
        for step in self._steps:
            durations = step.durations(speeds)
            waits, busy = step.waits(speeds, durations), sum(one.seconds for one in durations)
            spent += step.spent(durations, waits)
            totals.append(busy + sum(waits))
            # Slow kernels hide a slow host, so the two doubts are taken together.
            quick, slow = (
                factor * (busy + sum(step.waits(speeds, durations, host / factor)))
                for factor, host in zip((trust.low, trust.high), HOSTS, strict=True)
            )
            low, high = low + step.run.times * quick, high + step.run.times * slow
        timed = replace(found, spent=tuple(spent), evidence=trust.evidence)
        seconds = timed.seconds or 0
        if timed.by("limit").get("launches", 0) > 0.1 * seconds and not is_a_cpu(speeds.device):
            timed = replace(timed, evidence=f"{trust.evidence} Launches take what they did in profiler traces.")
        by_token = Tokens(totals[0], sum(totals[1:]) / len(totals[1:])) if len(totals) > 1 else None
        return replace(timed, range=(low / seconds, high / seconds) if seconds else (1, 1), by_token=by_token)


def on_unknown_ops(tables: Tables) -> list[str]:
    """A note that names the ops with no rule, if there are any."""
    unknown = ", ".join(tables.unknown())
    return [f"These ops have no rule, so their arithmetic takes no time here: {unknown}."] if unknown else []

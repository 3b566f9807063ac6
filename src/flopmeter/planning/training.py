"""Searches the layouts of a language model's training on a cluster."""

from __future__ import annotations

import functools
import heapq
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from flopmeter.analysis.cluster.choices import Cluster, Framework, RankSplit
from flopmeter.analysis.cluster.cluster_step import ClusterStep
from flopmeter.analysis.cluster.planned import SECONDS_A_DAY, PlannedCollective, PlannedStep, Training
from flopmeter.analysis.cluster.sections import SectionedStep
from flopmeter.analysis.cluster.traffic import Exchange, swaps_heads
from flopmeter.analysis.ordered.footprints import needed_for
from flopmeter.analysis.timing.ranges import FAR_GAP, NEAR_GAP, EvidenceGap, device_gaps, widened
from flopmeter.analysis.timing.speeds import Speeds, lacking
from flopmeter.analysis.utilisation import products_by_precision, seconds_at_peak, with_minor_peaks
from flopmeter.core.device import Device
from flopmeter.core.notes import Effect, casts_doubt, effect_of
from flopmeter.core.progress import announce
from flopmeter.planning.splits import Degrees, Fixed, Splits
from flopmeter.planning.timing import on_unknown_ops
from flopmeter.running.optimizers import OptimizerOption
from flopmeter.sources.language.model import LanguageModel

_MOST_THAT_FIT, _MOST_THAT_DO_NOT = 100, 10
_LEAST_SHARE = 0.75
_MOST_MEASURED = 512  # GPUs
_BASIS = "llm-foundry, Megatron and nanotron runs on 8 to 512 GPUs, with each model left out of the fit"
_OWN_SCANS = (
    "Blocks with no attention kernel, such as scans, take the time and memory of transformers' reference code. A "
    "framework's own kernels for them can be several times quicker, so this plan errs slow, perhaps past its range."
)
_SPLIT_SCANS = "scans over a split sequence, whose exchanges are left out"
_COPIED_KEYS = "keys' heads that tensor ranks must copy, whose extra weights and work are left out"
_ALL_EXPERTS = (
    "This model's reference code runs every expert on every token, and the plan has that time and memory. A framework "
    "that routes its tokens is much quicker, so this plan errs slow, past its range."
)


class TracedModel:
    """One sequence's training step, which is traced once for every device, layout and micro-batch."""

    def __init__(self, llm: LanguageModel, seq: int, framework: Framework, optimizer: OptimizerOption) -> None:
        announce("Following a training step")
        run = llm.ordered_runs("train", 1, seq, optimizer=optimizer)[0]
        structure = llm.structure
        self.step = SectionedStep(run, structure.blocks, structure.experts, framework, seq)
        heads = self.step.heads_written_out
        self.structure = structure._replace(heads=heads, key_heads=heads) if heads else structure
        # A run of attention that is written out has every pair, and the model needs only the causal ones.
        rows = llm.train(1, seq).tables.rows if heads else run.tables.rows
        self.products = products_by_precision(row for row in rows if row.phase != "optimizer")
        self.is_lower_bound = run.tables.is_lower_bound()
        self.precision = max(self.products, key=lambda unit: self.products[unit].hardware, default="")
        self.facts = run.tables.provenance.mode, self.precision
        totals = run.tables.totals()
        self.is_partly_frozen = totals.trainable_params < totals.params / 2
        self.notes = [
            str(note) for note in run.tables.notes if casts_doubt(note) or effect_of(note) is Effect.ASSUMPTION
        ]
        self.has_attention_throughout = all(one.exchanged.attentions for one in self.step.sections if one.is_block)
        self.notes += [] if self.has_attention_throughout else [_OWN_SCANS]
        self.notes += on_unknown_ops(run.tables)
        executed = sum(op.work.products for op in run.ops)
        if executed > 1.1 * sum(row.cost.hardware_flops for row in run.tables.rows if row.kind == "matmul"):
            self.notes.append(_ALL_EXPERTS)


class _Tried(NamedTuple):
    """A split with the measure that it is ranked by: its seconds if it fits, and otherwise its peak."""

    measure: float
    split: RankSplit


class Planner:
    """One model's layouts on one kind of cluster."""

    def __init__(self, model: TracedModel, training: Training, device: Device, cluster: Cluster, fixed: Fixed) -> None:
        if device.memory is None:
            raise lacking(device, "memory figure", "memory_gb")
        self._model, self._training, self._cluster, self._memory = model, training, cluster, device.memory
        self._speeds = Speeds(with_minor_peaks(model.products, device))
        self.step = ClusterStep(model.step, self._speeds, cluster, model.structure.key_heads)
        sizes = training.seq, training.global_batch, cluster.gpus_per_node
        self._splits = Splits(model.structure, *sizes, fixed, model.has_attention_throughout)
        self._splits.check()
        at_peak = seconds_at_peak(model.products, self._speeds.device)
        self._seconds_at_peak = training.global_batch * at_peak.needed if at_peak else 0  # on one device
        self.layouts = functools.cache(self._layouts)

    def _layouts(self, gpus: int) -> list[PlannedStep]:
        """The quickest that fit, and then those nearest to fitting."""
        announce(f"Trying layouts of {gpus:,} × {self._speeds.device.name}")
        if gpus > 1 and self._cluster.gpus_per_node > 1 and self._cluster.link is None:
            raise lacking(self._speeds.device, "bandwidth to the other devices of its node", "link_gbs")
        grids = list(self._splits.grids(gpus))
        if not grids:
            raise self._splits.none_for(gpus)
        tried: dict[bool, list[_Tried]] = {True: [], False: []}
        for fits, one in itertools.chain.from_iterable(map(self._tried_on, grids)):
            tried[fits].append(one)
        quickest = heapq.nsmallest(_MOST_THAT_FIT, tried[True], key=lambda one: one.measure)
        nearest = heapq.nsmallest(_MOST_THAT_DO_NOT, tried[False], key=lambda one: one.measure)
        return [self._planned(one.split) for one in (*quickest, *nearest)]

    def with_a_remedy(self, gpus: int) -> list[PlannedStep]:
        """The layouts. If none fits, the first has the least power of two of devices on which one does."""
        first, *rest = self.layouts(gpus)
        larger = (count for count in self._splits.counts() if count > gpus and count.bit_count() == 1)
        fits_on = None if first.fits else next((count for count in larger if self._any_fits(count)), None)
        return [replace(first, fits_on=fits_on), *rest]

    def _any_fits(self, gpus: int) -> bool:
        return any(fits for grid in self._splits.grids(gpus) for fits, _ in self._tried_on(grid))

    def _tried_on(self, grid: Degrees) -> Iterator[tuple[bool, _Tried]]:
        splits, given = self._splits, self._splits.fixed.checkpointing
        zeros: list[Any] = splits.zeros_for(grid)
        for ep, zero in itertools.product(splits.eps_for(grid), zeros):
            for checkpointing in (False, True) if given is None else (given,):
                for micro_batch in splits.micro_batches_for(grid):
                    micro_batches = self._training.global_batch // (grid.dp * micro_batch)
                    split = RankSplit(*grid, ep, zero, micro_batch, micro_batches, checkpointing)
                    peak = sum(self.step.memory(split).values())
                    if not self._fits(peak):
                        yield False, _Tried(peak, split)
                        break  # a larger micro-batch needs more
                    yield True, _Tried(sum(self.step.time(split)[0].values()), split)

    def _fits(self, peak: float) -> bool:
        return needed_for(round(peak), self._speeds.device) <= self._memory

    def fewest_for(self, days: float) -> int:
        """The fewest devices that train in so many days. If no number does, the quickest of those tried."""
        training = self._training
        most_seconds = days * SECONDS_A_DAY * training.global_batch * training.seq / (training.tokens or 1)
        counts = self._splits.counts()
        if not counts:
            raise self._splits.none_for(self._cluster.gpus_per_node)
        counts = [count for count in counts if self._seconds_at_peak / count <= most_seconds] or counts[-1:]

        def seconds(count: int) -> float:
            best = self.layouts(count)[0]
            return best.seconds if best.fits else float("inf")

        # The time is no smooth function of the number, so all are tried, up to a doubling that is quick enough.
        first = next((count for count in counts if count.bit_count() == 1), counts[0])
        doublings = [count for count in counts if count % first == 0 and (count // first).bit_count() == 1]
        enough = next((count for count in doublings if seconds(count) <= most_seconds), None)
        if enough is None:
            return min(reversed(doublings), key=seconds)
        # No layout's kernels are much quicker than the quickest of those found.
        kernels = _LEAST_SHARE * enough * min(one.spent["compute"] for one in self.layouts(enough))
        possible = (count for count in counts if count == enough or self._least_seconds(count, kernels) <= most_seconds)
        return next(count for count in possible if seconds(count) <= most_seconds)

    def _least_seconds(self, gpus: int, on_one_device: float) -> float:
        """A step with its kernels and the smallest bubble that so many devices allow, and nothing else."""
        bubbles = ((grid.pp - 1) * grid.dp / self._training.global_batch for grid in self._splits.grids(gpus))
        return on_one_device / gpus * (1 + min(bubbles))

    def _planned(self, split: RankSplit) -> PlannedStep:
        spent, exchanges = self.step.time(split)
        at_peak = {part: round(size) for part, size in self.step.memory(split).items()}
        swaps = swaps_heads(split, self._model.structure.key_heads)
        trust = widened(self._speeds.constants.ranges["cluster"], _BASIS, self._gaps(split, swaps))
        return PlannedStep(
            device=self._speeds.device.name,
            cluster=self._cluster,
            split=split,
            spent=spent,
            range=(trust.low, trust.high),
            seconds_at_peak=self._seconds_at_peak / split.gpus,
            at_peak=at_peak,
            memory=self._memory,
            fits=self._fits(sum(at_peak.values())),
            collectives=self._collectives(exchanges),
            swaps_heads=swaps,
            evidence=trust.evidence,
        )

    def _collectives(self, exchanges: list[Exchange]) -> tuple[PlannedCollective, ...]:
        alike: dict[Any, Exchange] = {}
        for one in exchanges:
            key = one.purpose, one.operation, one.ranks, one.stride
            alike[key] = one._replace(bytes=one.bytes + alike[key].bytes) if key in alike else one
        return tuple(
            PlannedCollective(
                one.purpose, one.operation, one.ranks, round(one.bytes), *map(round, one.sent(self._cluster))
            )
            for one in alike.values()
            if one.bytes
        )

    def _gaps(self, split: RankSplit, swaps: bool) -> list[EvidenceGap]:
        model, cluster = self._model, self._cluster
        doubts = [
            (split.gpus > _MOST_MEASURED, f"more than {_MOST_MEASURED} GPUs", NEAR_GAP),
            (split.ep > 1, "spread experts, which are untested", FAR_GAP),
            (model.structure.experts > 0, "a model with experts", FAR_GAP),
            (not model.has_attention_throughout, "blocks with no attention kernel", FAR_GAP),
            (split.cp > 1 and not swaps, "keys that go round a ring", NEAR_GAP),
            (split.cp > 1 and not model.has_attention_throughout, _SPLIT_SCANS, FAR_GAP),
            (model.structure.key_heads % split.tp > 0, _COPIED_KEYS, NEAR_GAP),
            (split.gpus > 1 and cluster.is_pcie, "links over PCIe", FAR_GAP),
            (not model.step.framework.fused_kernels, "the model's own kernels", NEAR_GAP),
            (model.is_lower_bound, "work that could not be counted", FAR_GAP),
        ]
        return [
            *device_gaps(self._speeds, "cluster"),
            *(EvidenceGap(what, width) for applies, what, width in doubts if applies),
        ]


def in_order(layouts: list[PlannedStep], prices: dict[str, float]) -> tuple[PlannedStep, ...]:
    """The quickest that fits comes first. Of those that do not, the nearest does."""
    priced = [replace(one, price=float(prices[one.device])) if one.device in prices else one for one in layouts]
    return tuple(sorted(priced, key=lambda one: (not one.fits, one.seconds if one.fits else one.peak / one.memory)))

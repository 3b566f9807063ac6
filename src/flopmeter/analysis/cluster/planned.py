"""The plain data behind a `Plan` and its layouts."""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass
from typing import Annotated

import msgspec

from flopmeter.analysis.cluster.choices import Cluster, Degree, Framework, RankSplit, Rate
from flopmeter.analysis.cluster.traffic import Operation, Purpose
from flopmeter.analysis.ordered.record import Part
from flopmeter.analysis.timing.predicted import Seconds
from flopmeter.analysis.traced import Whole

SECONDS_A_DAY = 86_400


@dataclass(frozen=True)
class PlannedCollective:
    """One rank's calls of a collective in a step. `bytes` is the sum of the whole tensors, before they are cut."""

    purpose: Purpose
    operation: Operation
    ranks: Degree
    bytes: Whole
    sent_in_the_node: Whole
    sent_on_the_network: Whole


@dataclass(frozen=True)
class Training:
    """What all of a plan's layouts share. `tokens` are those of the whole run."""

    model: str
    facts: tuple[str, ...]
    blocks: Annotated[int, msgspec.Meta(ge=1, le=1 << 16)]
    seq: Degree
    global_batch: Degree
    framework: Framework
    tokens: Whole | None = None
    days: Rate | None = None  # that it may take
    notes: tuple[str, ...] = ()
    precision: str = ""  # of most of its products
    is_partly_frozen: bool = False


@dataclass(frozen=True)
class PlannedStep:
    """One layout on one cluster. `seconds_at_peak` is the time of a step's needed products on all its devices."""

    device: str
    cluster: Cluster
    split: RankSplit
    spent: dict[str, Seconds]
    range: tuple[Seconds, Seconds]
    seconds_at_peak: Seconds
    at_peak: dict[Part, Whole]
    memory: Whole
    fits: bool
    collectives: tuple[PlannedCollective, ...]
    swaps_heads: bool
    evidence: str
    price: Seconds | None = None  # dollars a device-hour
    fits_on: Degree | None = None  # for the nearest of layouts that do not fit, a number of devices on which one does

    @property
    def seconds(self) -> float:
        return functools.reduce(operator.add, self.spent.values(), 0.0)  # `sum` rounds otherwise from Python 3.12 on

    @property
    def peak(self) -> int:
        return sum(self.at_peak.values())

    def days_for(self, training: Training) -> float | None:
        if training.tokens is None:
            return None
        return training.tokens / (training.global_batch * training.seq) * self.seconds / SECONDS_A_DAY

    def gpu_hours_for(self, training: Training) -> float | None:
        days = self.days_for(training)
        return None if days is None else 24 * days * self.split.gpus

    def dollars_for(self, training: Training) -> float | None:
        hours = self.gpu_hours_for(training)
        return None if hours is None or self.price is None else hours * self.price

"""How far a prediction can be trusted: a range that is meant to hold 80% of real runs, and the evidence for it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from flopmeter.analysis.ordered.liveness import is_a_cpu
from flopmeter.analysis.timing.speeds import Speeds
from flopmeter.core.target import sm_number

# What each gap in the evidence adds to a range, as a logarithm on either side. These are judged, and not fitted.
NEAR_GAP, FAR_GAP, NO_EVIDENCE = 0.15, 0.25, 0.45
HOSTS = 0.6, 1.8  # how much quicker and slower hosts launch kernels

_WORK = {"eager": "eager inference", "compiled": "compiled inference", "training": "eager training"}


class EvidenceGap(NamedTuple):
    """Something that no measurement covers, and how much it widens the range."""

    what: str
    width: float


class Confidence(NamedTuple):
    """The factors from a predicted time to its low and its high, and the evidence in words."""

    low: float
    high: float
    evidence: str


def widened(factors: tuple[float, float], basis: str, gaps: Sequence[EvidenceGap]) -> Confidence:
    """Gaps are independent, so their squares add."""
    low, high = (math.hypot(math.log(factor), *(gap.width for gap in gaps)) for factor in factors)
    wider = f" It is wider for {'; '.join(gap.what for gap in gaps)}." if gaps else ""
    return Confidence(math.exp(-low), math.exp(high), f"The range is from {basis}.{wider}")


def device_gaps(speeds: Speeds, measured: str) -> list[EvidenceGap]:
    """What is not known of this device, where the measurements are those of one list in the constants."""
    device, measured_on = speeds.device, speeds.constants.measured_on
    if speeds.own:
        what = "this machine, whose kernels were measured one by one and no whole step"
        return [EvidenceGap(what, NO_EVIDENCE if is_a_cpu(device) else NEAR_GAP)]
    if device.name in measured_on[measured]:
        return []
    if device.name in measured_on["kernels"]:
        return [EvidenceGap("a card of which only single products and attention were measured", NEAR_GAP)]
    if number := sm_number(device.capability):
        return [EvidenceGap("a card that was not measured", NEAR_GAP if number >= 80 else FAR_GAP)]
    return [EvidenceGap("a kind of device that was not measured", NO_EVIDENCE)]


def trust_in_a_step(speeds: Speeds, trains: bool, is_compiled: bool, gaps: Sequence[EvidenceGap]) -> Confidence:
    work = "training" if trains else "compiled" if is_compiled else "eager"
    if trains and is_compiled:
        gaps = [*gaps, EvidenceGap("compiled training, which was not measured", FAR_GAP)]
    basis = f"timm's vision models in {_WORK[work]} on RTX cards, with each family left out of the fit"
    return widened(speeds.constants.ranges[work], basis, [*device_gaps(speeds, "steps"), *gaps])

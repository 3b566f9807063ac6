"""A kernel's time on a device, from the device's datasheet and constants that all devices share."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from flopmeter.analysis.ordered.liveness import is_a_cpu
from flopmeter.analysis.timing.kernel import VECTOR, TimedKernel
from flopmeter.analysis.timing.predicted import Limit
from flopmeter.core.device import Device
from flopmeter.core.errors import InputError
from flopmeter.core.target import sm_number

CONSTANTS_FILE = Path(__file__).with_name("constants.toml")
_VECTOR_RATES = ("fp32", "fp64")


class Shares(msgspec.Struct, frozen=True):
    """The shares of a device's peak and of its bandwidth that a kind of kernel reaches when only that limits it."""

    compute: float
    memory: float


class Constants(msgspec.Struct, frozen=True):
    """The contents of constants.toml, which says what each one means."""

    kernels: dict[str, Shares]
    device: dict[str, float]
    flops_per_joule: dict[str, float]
    host: dict[str, float]
    serving: dict[str, float]
    cluster: dict[str, float]
    ranges: dict[str, tuple[float, float]]
    measured_on: dict[str, tuple[str, ...]]


@functools.cache
def shared_constants() -> Constants:
    return msgspec.toml.decode(CONSTANTS_FILE.read_bytes(), type=Constants)


class Duration(NamedTuple):
    """A kernel's seconds, and whether "compute", "memory" or the "latency" of any kernel accounts for most of them."""

    seconds: float
    limit: Limit


def overlapped(compute: Any, memory: Any, sharpness: Any) -> Any:
    """A smooth maximum, of numbers or of arrays: loads and arithmetic overlap, but never perfectly."""
    return (compute**sharpness + memory**sharpness) ** (1 / sharpness)


def floor_of(kind: str) -> str:
    """The constant for the least time of this kind of kernel."""
    return "least_attention_seconds" if kind.startswith("attention") else "least_kernel_seconds"


def lacking(device: Device, figure: str, key: str) -> InputError:
    return InputError(
        f"{device.name} has no {figure}, which a prediction needs. Give it as {key} in a device file, under "
        f'[[device]] with name = "{device.name}". `flopmeter devices --help` says where that file goes.'
    )


@dataclass(frozen=True)
class Speeds:
    """One device's speeds. `own` has, by kind of kernel, the measured time over that by the shared constants.

    Its "host" is the measured seconds to launch an op.
    """

    device: Device
    constants: Constants = field(default_factory=shared_constants)
    own: dict[str, float] = field(default_factory=dict)

    @property
    def bandwidth(self) -> float:
        if self.device.bandwidth is None:
            raise lacking(self.device, "memory bandwidth", "bandwidth_gbs")
        return self.device.bandwidth

    @functools.cached_property
    def clock_share(self) -> float:
        """The share of its peak that a device holds under its power limit. Power grows with the clock's square."""
        device, by_generation = self.device, self.constants.flops_per_joule
        peak = device.find_peak("fp16") or device.find_peak("bf16")
        if device.origin == "measured" or not peak:
            return 1
        if not device.watts:
            return self.constants.device["usual_clock_share"]
        return min(math.sqrt(device.watts * by_generation.get(device.capability, by_generation["other"]) / peak), 1)

    def rate(self, unit: str) -> float:
        """The FLOP/s that a unit can keep up."""
        # Later SMs have twice the fp32 lanes, and no more of what issues loads and computes indices.
        capability = self.device.capability
        has_few_lanes = 0 < sm_number(capability) <= 80
        if unit == VECTOR:
            return self._peak("fp32") * (2 if has_few_lanes else 1) * self.clock_share
        if unit not in _VECTOR_RATES:
            return self._peak(unit) * self.clock_share
        share = self.constants.device["older_fp32_share" if has_few_lanes or unit == "fp64" else "fp32_share"]
        return self._peak(unit) * (1 if self.device.origin == "measured" else share)

    def _peak(self, precision: str) -> float:
        peak = self.device.find_peak(precision)
        if peak is None and precision == "tf32":
            return self._peak("fp32")
        if peak is None:
            has = ", ".join(self.device.peaks) or "none"
            if precision == "bf16" and "fp16" in self.device.peaks:
                raise InputError(
                    f"{self.device.name} has no bf16 peak (it has {has}). Use fp16 on it, with --dtype or --autocast. "
                    "If it does have bf16, give that as tflops = { bf16 = ... } in a device file."
                )
            raise lacking(self.device, f"{precision} peak (it has {has})", f"tflops = {{ {precision} = ... }}")
        return peak

    @property
    def link_bandwidth(self) -> float:
        if self.device.link_bandwidth is None:
            raise lacking(self.device, "bandwidth to the other devices of its node", "link_gbs")
        return self.device.link_bandwidth

    def at_the_peaks(self, kernel: TimedKernel) -> tuple[float, float]:
        """The seconds of its arithmetic and of its bytes at the device's own rates."""
        compute = kernel.arithmetic / self.rate(kernel.unit)
        if kernel.blocks and self.device.units:  # the last wave of blocks leaves half of the SMs idle on average
            compute *= 1 + self.device.units / (2 * kernel.blocks)
        if kernel.beside:
            compute += kernel.beside / self.rate(VECTOR)
        return compute, kernel.bytes / self.bandwidth

    def time_of(self, kernel: TimedKernel) -> Duration:
        shares, device = self.constants.kernels[kernel.kind], self.constants.device
        compute, memory = self.at_the_peaks(kernel)
        compute, memory = compute / shares.compute, memory / shares.memory
        floor = 0 if is_a_cpu(self.device) else device[floor_of(kernel.kind)]
        busy = overlapped(compute, memory, device["sharpness"]) * self.own.get(kernel.kind, 1)
        return Duration(floor + busy, "latency" if floor > busy else "compute" if compute > memory else "memory")

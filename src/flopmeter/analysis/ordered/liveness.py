"""The bytes that are allocated during each op of a run, with a device's rounding and its libraries' workspaces."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from flopmeter.analysis.ordered.record import BEFORE_THE_CALL, Buffer, OrderedRun, RunOp
from flopmeter.core.device import Device
from flopmeter.core.target import sm_number

MIB = 1 << 20
_PLAIN_PRODUCTS = ("aten.mm", "aten.addmm", "aten.bmm", "aten.baddbmm", "aten._scaled_mm", "aten._grouped_mm")
_COPY_A_STRIDED_INPUT = ("aten._softmax", "aten._log_softmax", "aten._safe_softmax", "aten.native_layer_norm")


class Allocator(NamedTuple):
    """How a kind of device spends memory beside tensors. The sizes are those seen in recordings."""

    rounding: int
    blas_for_each_thread: int = 0  # which stays
    during_addmm: int = 0
    during_any_product: int = 0

    @property
    def is_a_cpu(self) -> bool:
        return self.rounding == 1

    @staticmethod
    def of(device: Device | None) -> Allocator:
        """With no device, that of most NVIDIA cards."""
        if device is not None and is_a_cpu(device):
            return Allocator(1)
        if device is not None and device.vendor == "AMD":
            return Allocator(512, 64 * MIB, during_any_product=76 * MIB)
        is_recent = device is not None and sm_number(device.capability) >= 90
        return Allocator(512, 32 * MIB if is_recent else 8 * MIB + MIB // 8, during_addmm=MIB)

    def rounded(self, size: int) -> int:
        return -(-size // self.rounding) * self.rounding


def is_a_cpu(device: Device) -> bool:
    return device.capability == "cpu"


def buffers_on(run: OrderedRun, allocator: Allocator) -> list[Buffer]:
    """The run's own buffers, and then those that kernels and libraries allocate for themselves."""
    further = []
    for position, op in enumerate(run.ops):
        if size := _workspace_of(op, allocator):
            further.append(Buffer(size, position, "workspace", (), "", op.op, op.module, position + 1))
    # Backward has a thread of its own.
    threads = {op.phase in ("backward", "recompute") for op in run.ops if op.op in _PLAIN_PRODUCTS}
    if lasting := len(threads) * allocator.blas_for_each_thread:
        further.append(Buffer(lasting, BEFORE_THE_CALL, "workspace", (), "", "the BLAS library"))
    return [*run.buffers, *further]


def _workspace_of(op: RunOp, allocator: Allocator) -> int:
    if not op.reads or not op.writes:
        return 0
    first = op.reads[0]
    if op.op in _PLAIN_PRODUCTS:
        return allocator.during_any_product or (allocator.during_addmm if op.op == "aten.addmm" else 0)
    if op.op == "bitsandbytes.gemm_4bit":  # which dequantises the whole weight for more than one row
        return first.itemsize * first.shape[-1] * op.writes[0].shape[-1] if first.numel > first.shape[-1] else 0
    if op.op in _COPY_A_STRIDED_INPUT:
        return 0 if is_row_major(first.shape, first.strides) else first.numel * first.itemsize
    if op.op == "aten.logsumexp":
        return first.numel * first.itemsize
    return _on_a_cpu(op) if allocator.is_a_cpu else _on_a_gpu(op)


def _on_a_cpu(op: RunOp) -> int:
    """oneDNN copies a convolution's tensors into its own layout. Arithmetic copies a narrower operand."""
    if op.op == "aten.convolution":
        return max(op.reads[0].bytes + op.reads[1].bytes, op.writes[0].bytes)
    if op.op == "aten.convolution_backward":
        return max(op.reads[0].bytes + op.reads[1].bytes, op.reads[2].bytes)
    if (
        not op.work.others
        or op.work.products
        or len(op.reads) != 2
        or not op.op.startswith(("aten.mul", "aten.add", "aten.sub", "aten.div"))
    ):
        return 0
    widest = max(use.itemsize for use in (*op.reads, *op.writes) if use.shape or use is op.writes[0])
    return sum(use.numel * widest for use in op.reads if use.itemsize < widest)


def _on_a_gpu(op: RunOp) -> int:
    if op.op == "aten.scaled_dot_product_attention_backward":
        # It sums the queries' gradient in fp32, and gives each query head gradients of its own for keys and values.
        query, key, value = op.reads[:3]
        group = query.shape[-3] // key.shape[-3] if min(len(query.shape), len(key.shape)) > 2 and key.numel else 1
        return 4 * query.numel + (group * (key.bytes + value.bytes) if group > 1 else 0)
    if op.details and "groups" in op.details and op.details["groups"] == 1 and op.work.precision in ("fp16", "bf16"):
        # Tensor cores take channels last, so cuDNN transposes other tensors into a workspace.
        return 0 if op.details["is_channels_last"] else sum(use.bytes for use in (*op.reads, *op.writes)[:3])
    return 0


def is_row_major(shape: Sequence[int], strides: Sequence[int]) -> bool:
    expected = 1
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size > 1 and stride != expected:
            return False
        expected *= size
    return True


def levels(buffers: Sequence[Buffer], sizes: Sequence[int], ops: int) -> list[int]:
    """The bytes that are there when the call begins, and then those during each op."""
    changes = [0] * (ops + 2)
    for buffer, size in zip(buffers, sizes, strict=True):
        changes[min(buffer.born, ops) + 1] += size
        changes[min(buffer.freed, ops) + 1] -= size
    return list(itertools.accumulate(changes[:-1]))


def peak_of(run: OrderedRun, allocator: Allocator) -> int:
    buffers = buffers_on(run, allocator)
    return max(levels(buffers, [allocator.rounded(buffer.bytes) for buffer in buffers], len(run.ops)))


def live_at(buffers: Sequence[Buffer], position: int) -> Iterator[Buffer]:
    return (buffer for buffer in buffers if buffer.born <= position < buffer.freed)

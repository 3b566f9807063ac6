"""Learns where a rank talks to the others, without making a collective."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as distributed

from flopmeter._torch.hooks import never_compile


def collectives_started() -> int:
    """The sum over every process group. It is 0 in a job of one rank, and for a backend that keeps no count."""
    if not (distributed.is_available() and distributed.is_initialized()):
        return 0
    started = 0
    for group in list(distributed.distributed_c10d._world.pg_map):
        with contextlib.suppress(RuntimeError):
            started += group._get_sequence_number_for_group() if group.size() > 1 else 0  # type: ignore[attr-defined]
    return started


def before_meeting_other_ranks(tell: Callable[[int, int], None]) -> None:
    """Has each rendezvous, such as that of `init_process_group`, call `tell(rank, world_size)` before it waits.

    Each is -1 where the program leaves it to the launcher. A program that opens a store of its own is not seen.
    """
    if not distributed.is_available():
        return
    module: Any = sys.modules["torch.distributed.rendezvous"]
    prepare = module._rendezvous_helper

    def tell_and_prepare(url: str, rank: int, world_size: int | None, **options: Any) -> Any:
        tell(rank, world_size or -1)
        return prepare(url, rank, world_size, **options)

    module._rendezvous_helper = tell_and_prepare


def when_gradients_are_computed(run: Any, then: Callable[[], None]) -> Callable[[], None] | None:
    """Has a backward pass call `then` after its last node, and before DDP waits for the other ranks' gradients.

    `run` is what `around_backward_passes` gives. Callbacks run in order, and can only be queued from inside the pass,
    so a hook on its first node queues this one. Returns a function that takes the hook away, if there is one.
    """
    compiled = sys.modules.get("torch._dynamo.compiled_autograd")
    roots = run.args[0]
    if getattr(compiled, "compiled_autograd_enabled", False) or not roots or type(roots[0]) is not torch.Tensor:
        return None  # the compiler would trace the hook, and a subclass would see it being set
    with torch._C.DisableTorchFunction():
        node = roots[0].grad_fn
    if node is None:
        return None
    return node.register_prehook(functools.partial(_queue, then)).remove


@never_compile
def _queue(then: Callable[[], None], gradients: object) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(then)

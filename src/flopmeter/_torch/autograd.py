"""Where the autograd engine is."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch

Node = Any

next_sequence_number = torch._C._autograd._get_sequence_nr  # type: ignore[attr-defined]
current_node = torch._C._current_autograd_node
_top_saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks  # type: ignore[attr-defined]

_CHECKPOINT = "torch.utils.checkpoint"


def sequence_number(node: Node) -> int:
    """Nodes are numbered as their thread makes them. One that accumulates into a leaf has the largest."""
    return node._sequence_nr()  # type: ignore[no-any-return]


def is_in_backward() -> bool:
    """True also in the callbacks that end a backward pass, when no node is current."""
    return torch._C._current_graph_task_id() != -1


def python_frames() -> Iterator[FrameType]:
    """The caller's Python frames, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def checkpoint_region() -> object | None:
    """Something that identifies the non-reentrant checkpoint whose function is running, if one is."""
    hooks = _top_saved_tensor_hooks(False)
    return hooks[0] if hooks is not None and getattr(hooks[0], "__module__", "") == _CHECKPOINT else None


def is_recomputing(node: Node, is_reentrant_checkpoint: bool) -> bool:
    """Whether a checkpoint is running its function again. Grad mode cannot tell: `create_graph` has it on."""
    if is_reentrant_checkpoint:
        # The engine also sums this node's results while it is current, and that is backward work.
        for frame in python_frames():
            if frame.f_code.co_name in ("backward", "_engine_run_backward"):
                return frame.f_code.co_name == "backward"
    if _top_saved_tensor_hooks(False) is None:
        return False
    return any(
        frame.f_code.co_name == "recompute_fn" and frame.f_globals.get("__name__") == _CHECKPOINT
        for frame in python_frames()
    )


def gradient_is_required(tensor: torch.Tensor) -> bool:
    """Whether the running backward pass uses this input's gradient: `autograd.grad` may not."""
    node = current_node()
    if node is None or not tensor.requires_grad:
        return tensor.requires_grad
    leaves = (edge for edge, _ in node.next_functions if getattr(edge, "variable", None) is tensor)
    target = tensor.grad_fn or next(leaves, None)
    try:
        return target is None or torch._C._will_engine_execute_node(target)
    except RuntimeError:
        return True  # raised for exactly the leaves that `autograd.grad` was asked about

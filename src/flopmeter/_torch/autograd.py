"""Says where the autograd engine is: which node runs, and whether in a checkpoint or an optimizer's step."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

import torch

Node = Any

next_sequence_number = torch._C._autograd._get_sequence_nr
current_node = torch._C._current_autograd_node
current_backward_pass = torch._C._current_graph_task_id  # a number that no other pass has
saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks

# A range for the profiler that costs a microsecond, where `record_function` costs ten.
profiler_range = torch._C._profiler._RecordFunctionFast

_CHECKPOINT = "torch.utils.checkpoint"
_CLIPPING = "clip_grad.py"
_SHARDING_FILES = ("_sharding_prop.py", "_decompositions.py")
FIRST_LEAF_NUMBER = 1 << 63
MODULE_CALL = torch.nn.Module._call_impl.__code__
OPTIMIZER_STEP = torch.optim.Optimizer.profile_hook_step(print).__code__  # the wrapper around every `step`


def sequence_number(node: Node) -> int:
    """Nodes are numbered as their thread makes them. One that accumulates into a leaf has the largest number."""
    return node._sequence_nr()  # type: ignore[no-any-return]


def is_in_backward() -> bool:
    """Whether a backward pass is running. That includes the callbacks at its end, when no node is current."""
    return torch._C._current_graph_task_id() != -1


def python_frames() -> Iterator[FrameType]:
    """The caller's Python frames, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def is_on_autograds_thread() -> bool:
    """Whether a backward pass is running here that another thread started."""
    return is_in_backward() and not any(frame.f_code.co_name == "_engine_run_backward" for frame in python_frames())


def when_the_step_has_returned(then: Callable[[], object]) -> Callable[[], None]:
    """A cheap check that an optimizer's step is still running, which calls `then` if it is not."""
    depth = earlier = 1

    def check() -> None:
        nonlocal depth, earlier
        try:
            # It is where it was at one of the last two searches.
            if sys._getframe(depth).f_code is OPTIMIZER_STEP or sys._getframe(earlier).f_code is OPTIMIZER_STEP:
                return
        except ValueError:
            pass
        frame, depth, earlier = sys._getframe().f_back, 1, depth
        while frame is not None and frame.f_code is not OPTIMIZER_STEP:
            frame, depth = frame.f_back, depth + 1
        if frame is None:
            then()

    return check


def is_clipping_gradients() -> bool:
    """Whether the op that a mode is handling was called by torch's clipping of gradients."""
    frame: FrameType | None = sys._getframe(1)
    for _ in range(10):  # past the mode's own frames, and the helpers that clipping calls
        if frame is None:
            break
        if frame.f_code.co_filename.endswith(_CLIPPING):
            return True
        frame = frame.f_back
    return False


def is_finding_sharded_shapes() -> bool:
    """Whether DTensor is running an op on stand-ins, only to learn the shape of its result."""
    return any(frame.f_code.co_filename.endswith(_SHARDING_FILES) for frame in python_frames())


def is_compiled_backward(node: Node) -> bool:
    return type(node).__name__ == "CompiledFunctionBackward"


def is_reentrant_checkpoint(node: Node) -> bool:
    """Whether a node is a reentrant checkpoint's: torch's own, or a library's copy of it."""
    return "Checkpoint" in type(node).__name__


def is_sparse_product(node: Node) -> bool:
    return type(node).__name__ == "SparseAddmmBackward0"


def is_control_flow(node: Node) -> bool:
    """Whether a node is the backward of `cond`, `scan` or their kind."""
    name = type(node).__name__
    return name.endswith("AutogradOpBackward") and not name.startswith("Flex")


def leaf_of(node: Node) -> torch.Tensor | None:
    """The tensor whose gradient a node accumulates, if it is such a node."""
    return getattr(node, "variable", None)


def checkpoint_region() -> object | None:
    """Something that identifies the non-reentrant checkpoint whose function is running, if one is."""
    hooks = saved_tensor_hooks(False)
    return hooks[0] if hooks is not None and getattr(hooks[0], "__module__", "") == _CHECKPOINT else None


def is_recomputing(is_reentrant: bool) -> bool:
    """Whether a checkpoint is running its function again. Grad mode cannot tell: `create_graph` has it on."""
    if is_reentrant:
        # The engine also sums this node's results while it is current, and that is backward work.
        for frame in python_frames():
            if frame.f_code.co_name in ("backward", "_engine_run_backward"):
                return frame.f_code.co_name == "backward"
    if saved_tensor_hooks(False) is None:
        return False
    return any(
        frame.f_code.co_name == "recompute_fn" and frame.f_globals.get("__name__") == _CHECKPOINT
        for frame in python_frames()
    )


def runs_forward_again(node: Node, frame: FrameType | None) -> bool:
    """Whether a checkpoint's function or a module's forward lies between this frame and the engine.

    `node` is the one that the engine is running. It needs no hooks, where `is_recomputing` leaves modules to them.
    """
    while frame is not None and (name := frame.f_code.co_name) != "_engine_run_backward":
        if frame.f_code is MODULE_CALL or (name == "backward" and is_reentrant_checkpoint(node)):
            # A compiled backward graph is a module too, and is no forward.
            if name == "backward" or not isinstance(frame.f_locals["self"], torch.fx.GraphModule):
                return True
        elif name == "recompute_fn" and frame.f_globals.get("__name__") == _CHECKPOINT:
            return True
        frame = frame.f_back
    return False


def is_updating_weights(frame: FrameType | None) -> bool:
    """Whether an optimizer's step, or the clipping of gradients, is among this frame's nearest callers."""
    for _ in range(12):
        if frame is None:
            break
        if frame.f_code is OPTIMIZER_STEP or frame.f_code.co_filename.endswith(_CLIPPING):
            return True
        frame = frame.f_back
    return False


def nodes_since(number: int, outputs: Iterable[torch.Tensor]) -> list[Node]:
    """The nodes behind these tensors that this thread has made since `next_sequence_number` gave that number."""
    made, found = range(number, next_sequence_number()), dict[Node, None]()
    waiting = [tensor.grad_fn for tensor in outputs]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in found and sequence_number(node) in made:
            found[node] = None
            waiting += [earlier for earlier, _ in node.next_functions]
    return list(found)


def gradient_is_required(tensor: torch.Tensor) -> bool:
    """Whether the running backward pass uses this input's gradient: `autograd.grad` may not."""
    node = current_node()
    if node is None or not tensor.requires_grad:
        return tensor.requires_grad
    leaves = (edge for edge, _ in node.next_functions if leaf_of(edge) is tensor)
    target = tensor.grad_fn or next(leaves, None)
    try:
        return target is None or torch._C._will_engine_execute_node(target)
    except RuntimeError:
        return True  # raised for exactly the leaves that `autograd.grad` was asked about


def saved_left_operand(node: Node) -> torch.Tensor | None:
    """A product's first matrix. None under a checkpoint, where reading it would run the forward again."""
    saved = getattr(node, "_raw_saved_mat1", None)
    return None if saved is None or getattr(saved, "unpack_hook", True) is not None else node._saved_mat1

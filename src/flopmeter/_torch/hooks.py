"""Hooks that are cheap enough to switch at every step, and that torch.compile does not see."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as modules
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from flopmeter._torch.autograd import python_frames

GLOBAL_HOOKS_WARNING = "Using `torch.compile\\(module\\)` when there are global hooks"  # as a pattern
Hook = Callable[..., None]

global_pre_hooks: dict[int, Hook] = modules._global_forward_pre_hooks
before_steps: Any = _global_optimizer_pre_hooks
after_steps: Any = _global_optimizer_post_hooks
makes_every_gradient: Callable[[], bool] = (
    torch.autograd._is_checkpoint_valid
)  # False under `autograd.grad` or `inputs=`
has_modes = torch._C._len_torch_dispatch_stack
any_autocast = torch._C._is_any_autocast_enabled
current_backward = torch._C._current_graph_task_id  # −1 outside a backward pass


def new_hook_id() -> int:
    return torch.utils.hooks.RemovableHandle(global_pre_hooks).id


def keywords_of_the_call() -> dict[str, Any]:
    """Called from a global pre-hook, which torch gives only the positional arguments."""
    return sys._getframe(2).f_locals["kwargs"]  # type: ignore[no-any-return]


def _post_hooks(module: nn.Module) -> tuple[dict[int, Any], dict[int, bool]]:
    if isinstance(module, nn.TransformerEncoderLayer):  # a hook of its own would turn its fused path off
        return modules._global_forward_hooks, modules._global_forward_hooks_always_called
    return module._forward_hooks, module._forward_hooks_always_called


def add_post_hook(module: nn.Module, hook_id: int, hook: Hook) -> None:
    """It also follows the call that is starting now, even if that raises."""
    hooks, always_called = _post_hooks(module)
    hooks[hook_id], always_called[hook_id] = hook, True


def remove_post_hook(module: nn.Module, hook_id: int) -> None:
    for table in _post_hooks(module):
        table.pop(hook_id, None)


def tables_of_children(model: nn.Module) -> list[dict[str, Any]]:
    """Each module's own dictionary of children, which shows at once when one is replaced."""
    return [module._modules for module in model.modules() if isinstance(module._modules, dict) and module._modules]


def call_being_compiled() -> tuple[nn.Module, tuple[Any, ...], dict[str, Any]] | None:
    """Called as a compilation starts: the outermost call under way of a module that was compiled in place."""
    frames = (frame for frame in python_frames() if frame.f_code is nn.Module._wrapped_call_impl.__code__)
    calls = [(frame.f_locals["self"], frame.f_locals["args"], frame.f_locals["kwargs"]) for frame in frames]
    return next((call for call in reversed(calls) if compiled_call(call[0]) is not None), None)


def compiled_call(module: nn.Module) -> Callable[..., Any] | None:
    return module._compiled_call_impl


def set_compiled_call(module: nn.Module, call: Callable[..., Any]) -> None:
    module._compiled_call_impl = call


def never_compile(function: Hook) -> None:
    """Its own frame, and those that it calls. A compiled caller can still inline it."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def break_graph() -> None:
    torch._dynamo.graph_break()


def compile_callbacks() -> tuple[list[Any], list[Any]] | None:
    """What runs before and after each compilation. None while the compiler has not been imported."""
    handler = getattr(sys.modules.get("torch._dynamo"), "callback_handler", None)
    return None if handler is None else (handler.start_callbacks, handler.end_callbacks)


def has_compiled() -> bool:
    """Whether `torch.compile` has been given anything in this process, even if that has not run yet."""
    backends = getattr(sys.modules.get("torch._dynamo.eval_frame"), "cached_backends", {})
    return any(type(backend).__name__.startswith("_TorchCompile") for backend in backends.values())


def is_nested_step() -> bool:
    """Called from an optimizer's hook: whether another `step`, a subclass's or a wrapper's, called this one."""
    step = sys._getframe(2)
    frame = step.f_back
    for _ in range(6):
        if frame is None or frame.f_code is step.f_code:
            return frame is not None
        frame = frame.f_back
    return False


def has_cuda_graphs() -> bool:
    """A captured graph keeps its memory in a pool of its own."""
    return torch.cuda.is_initialized() and any(
        tuple(segment.get("segment_pool_id", (0, 0))) != (0, 0) for segment in torch.cuda.memory_snapshot()
    )

"""Kernels that are registered with the dispatcher while something counts, and removed afterwards."""

from __future__ import annotations

import contextlib
import functools
import importlib
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from flopmeter._torch.dispatch import DispatchKey
from flopmeter._torch.hooks import never_compile

KernelFunction = Callable[..., Any]

_IS_OLDEST = torch.__version__ < "2.9"
_AUTOGRAD = DispatchKey.Autograd
MATH_ATTENTION = "aten::_scaled_dot_product_attention_math"


@functools.cache
def _backends() -> tuple[str, ...]:
    accelerator = torch.accelerator.current_accelerator()
    extra = () if accelerator is None else (torch._C._dispatch_key_for_device(accelerator.type),)
    return "CPU", "Meta", "NestedTensor", *extra


def math_attention(*args: Any, **kwargs: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """torch's own written-out attention, whatever overrides it."""
    op = torch.ops.aten._scaled_dot_product_attention_math.default
    return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)  # type: ignore[no-any-return]


_math_kernels: list[KernelFunction] = []
_math_registration = contextlib.ExitStack()
_math_lock = threading.Lock()


@never_compile
def _latest_math_kernel(*args: Any, **kwargs: Any) -> Any:
    return next(reversed(_math_kernels), math_attention)(*args, **kwargs)


@contextlib.contextmanager
def math_attention_through(kernel: KernelFunction) -> Iterator[None]:
    """Puts a kernel in front of attention's math backend. Blocks may overlap, and the latest one's kernel runs.

    The math backend is a composite, so a mode would see its products and never its mask.
    """
    with _math_lock:
        if not _math_kernels:
            # What `torch.library.Library` wraps. That leaves a finalizer behind, and takes twice as long.
            library: Any = torch._C._dispatch_library("IMPL", "aten", "", __file__, 0)
            _math_registration.callback(library.reset)
            for backend in _backends():
                library.impl(MATH_ATTENTION, f"Autograd{backend}", _latest_math_kernel, False)
        _math_kernels.append(kernel)
    try:
        yield
    finally:
        with _math_lock:
            _math_kernels.remove(kernel)
            if not _math_kernels:
                _math_registration.close()


def is_higher_order(op: object) -> bool:
    return isinstance(op, torch._ops.HigherOrderOperator)


def dense_kernel(op: Any) -> KernelFunction | None:
    """A higher-order op's eager implementation."""
    return op.py_kernels.get(DispatchKey.CompositeExplicitAutograd)  # type: ignore[no-any-return]


@functools.cache
def _higher_order_ops() -> Mapping[str, Any]:
    for module in ("cond", "while_loop", "scan", "map", "associative_scan", "flex_attention", "switch"):
        with contextlib.suppress(ImportError):  # not every release has all of them
            importlib.import_module(f"torch._higher_order_ops.{module}")
    return torch._ops._higher_order_ops


@contextlib.contextmanager
def higher_order_autograd_through(kernels: Mapping[str, KernelFunction]) -> Iterator[None]:
    """Gives these ops another autograd kernel, which is called with torch's own and then the arguments."""
    all_ops = _higher_order_ops()
    originals = []
    try:
        for name, kernel in kernels.items():
            if (op := all_ops.get(name)) is not None:
                originals.append((op, original := op.py_kernels[_AUTOGRAD]))
                _set_autograd_kernel(op, functools.partial(kernel, original))
        yield
    finally:
        for op, original in originals:
            _set_autograd_kernel(op, original)


def _set_autograd_kernel(op: Any, kernel: KernelFunction) -> None:
    op.py_kernels[_AUTOGRAD] = kernel
    op._dispatch_cache.clear()


@contextlib.contextmanager
def higher_order_ops_reaching(mode: type) -> Iterator[None]:
    """Lets a class of mode see higher-order ops.

    torch 2.8 hands a higher-order op only to the modes that it has a handler for.
    """
    ops = list(_higher_order_ops().values()) if _IS_OLDEST else []

    def handler(op: Any, active: Any, /, *args: Any, **kwargs: Any) -> Any:
        return active.__torch_dispatch__(op, (), args, kwargs)

    for op in ops:
        op.python_key_table[mode] = functools.partial(handler, op)
    try:
        yield
    finally:
        for op in ops:
            del op.python_key_table[mode]


def associative_scan(combine: KernelFunction, xs: Any, additional_inputs: Any) -> Any:
    from torch._higher_order_ops.associative_scan import generic_associative_scan

    return generic_associative_scan(combine, xs, additional_inputs=additional_inputs)


def written_out_flex_attention(*args: Any) -> Any:
    """Flex attention as ordinary ops, which autograd follows into the tensors that `score_mod` captures."""
    from torch._higher_order_ops.flex_attention import sdpa_dense

    return sdpa_dense(*args)


def flex_score_probe(score_mod: KernelFunction, query: torch.Tensor, buffers: Any) -> torch.Tensor:
    """Runs `score_mod` on one score that needs no gradient, to see whether its result needs one."""
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

    index = torch.zeros((), dtype=torch.int64, device=query.device)
    with TransformGetItemToIndex():
        return score_mod(query.new_zeros(()), index, index, index, index, *buffers)  # type: ignore[no-any-return]


def flex_mask(mask_mod: KernelFunction, indices: tuple[torch.Tensor, ...], buffers: Any) -> torch.Tensor:
    """Runs `mask_mod` over every combination of the batch, head, query and key indices."""
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
    from torch.nn.attention.flex_attention import _vmap_for_bhqkv

    with TransformGetItemToIndex():
        return _vmap_for_bhqkv(mask_mod, prefix=(), suffix=(None,) * len(buffers))(*indices, *buffers)  # type: ignore[no-any-return]

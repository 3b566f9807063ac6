"""CUDA's autocast with no GPU. torch's own acts only on CUDA tensors, so this repeats its choices on any others.

Its kernels sit on the autocast key of a device that is not in use. They act while the CPU's autocast is on, because
that is the switch that checkpointing remembers.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from flopmeter._torch.dispatch import DispatchKey
from flopmeter.core.interrupts import interrupts_held

_KEY = DispatchKey.AutocastIPU  # type: ignore[attr-defined]
_BOTH_KEYS = torch._C.DispatchKeySet(_KEY).add(DispatchKey.AutocastCPU)

# What CUDA's autocast does with an op. All its other ops run in fp32.
NARROWED = frozenset(
    """_convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d convolution prelu
    cudnn_convolution cudnn_convolution_transpose addmm addmv addr matmul einsum mm mv linalg_vecdot linear addbmm
    baddbmm bmm chain_matmul linalg_multi_dot _thnn_fused_lstm_cell _thnn_fused_gru_cell lstm_cell gru_cell
    rnn_tanh_cell rnn_relu_cell _scaled_dot_product_flash_attention scaled_dot_product_attention""".split()  # noqa: SIM905
)
GIVEN_AN_FP32_RESULT = frozenset(
    ("prod", "softmax", "log_softmax", "cumprod", "cumsum", "linalg_vector_norm", "linalg_matrix_norm", "sum")
)
PROMOTED = frozenset(
    "addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add".split()  # noqa: SIM905
)
# The CPU's has its own lists.
_ALSO_NARROWED_ON_A_CPU = ("_addmm_activation", "_native_multi_head_attention", "mkldnn_rnn_layer")
_PROMOTED_ON_A_CPU = ("cat", "stack", "index_copy")


class _InThisThread(threading.local):
    """The open block's casts of weights, by each weight's id and whether gradients were on."""

    is_followed = False
    is_as_on_a_cpu = False
    casts: dict[tuple[int, bool], tuple[torch.Tensor, torch.Tensor]] | None = None


_HERE = _InThisThread()
_lock = threading.Lock()
_users = 0
_OWN_INIT = torch.autocast.__init__
_OWN_QUESTIONS = {name: getattr(torch, name) for name in ("is_autocast_enabled", "get_autocast_dtype")}


def is_followed() -> bool:
    """Whether this thread is inside `following_cuda_autocast`."""
    return _HERE.is_followed


@contextlib.contextmanager
def following_cuda_autocast(as_on_a_cpu: bool = False) -> Iterator[None]:
    """Makes every autocast block of this thread act as CUDA's, whichever device it names. It must cover backward."""
    global _users
    _registered_kernels()
    with _lock:
        _users += 1
        torch.autocast.__init__ = _init_on_the_cpu  # type: ignore[method-assign]
        vars(torch).update({name: functools.partial(_asked_of_the_cpu, own) for name, own in _OWN_QUESTIONS.items()})
    before = _HERE.is_followed, _HERE.is_as_on_a_cpu
    _HERE.is_followed, _HERE.is_as_on_a_cpu = True, as_on_a_cpu
    try:
        with torch._C._IncludeDispatchKeyGuard(_KEY), torch._C._SetExcludeDispatchKeyGuard(_KEY, False):
            yield
    finally:
        _HERE.is_followed, _HERE.is_as_on_a_cpu = before
        with _lock:
            _users -= 1
            if not _users:
                torch.autocast.__init__ = _OWN_INIT  # type: ignore[method-assign]
                vars(torch).update(_OWN_QUESTIONS)


@contextlib.contextmanager
def autocast_block(dtype: torch.dtype) -> Iterator[None]:
    """The outermost block, in which each weight is cast once. Code that asks about CUDA's autocast finds it on."""
    was_on, own_dtype = torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")
    torch.set_autocast_enabled("cuda", True)
    torch.set_autocast_dtype("cuda", dtype)
    _HERE.casts = {}
    try:
        with torch.autocast("cpu", dtype):
            yield
    finally:
        _HERE.casts = None
        torch.set_autocast_enabled("cuda", was_on)
        torch.set_autocast_dtype("cuda", own_dtype)


def open_blocks() -> int:
    """How many `torch.autocast` blocks are open, with any that have switched themselves off."""
    with interrupts_held():  # a block that seems open for good would keep its stale casts of the weights
        torch.autocast_increment_nesting()
        return int(torch.autocast_decrement_nesting())


class AutocastState:
    """This thread's autocast, as it is now."""

    def __init__(self) -> None:
        accelerator = torch.accelerator.current_accelerator()
        kinds = {"cpu", "cuda", *([] if accelerator is None else [accelerator.type])}
        self._settings = [(kind, torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in kinds]
        self._blocks, self._caches, self._casts = open_blocks(), torch.is_autocast_cache_enabled(), _HERE.casts

    def put_back(self) -> None:
        """Closes the blocks that were cut off while they were entered or left."""
        for kind, is_on, dtype in self._settings:
            torch.set_autocast_enabled(kind, is_on)
            torch.set_autocast_dtype(kind, dtype)
        torch.set_autocast_cache_enabled(self._caches)
        _HERE.casts = self._casts
        for _ in range(open_blocks() - self._blocks):
            torch.autocast_decrement_nesting()
        if not self._blocks:
            torch.clear_autocast_cache()


def _init_on_the_cpu(self: Any, device_type: str, *args: Any, **kwargs: Any) -> None:
    _OWN_INIT(self, "cpu" if _HERE.is_followed and device_type in ("cuda", "meta") else device_type, *args, **kwargs)


def _asked_of_the_cpu(question: Callable[..., Any], *args: str, **kwargs: str) -> Any:
    """Code may ask about autocast on its tensors' own device, which torch cannot answer for meta."""
    return question("cpu") if _HERE.is_followed and "meta" in (*args, *kwargs.values()) else question(*args, **kwargs)


def narrowed(value: Any) -> Any:
    """An argument of a product as autocast would hand it on, for code that stands in for such an op."""
    is_on = _HERE.is_followed and torch.is_autocast_enabled("cpu")
    return _cast(value, torch.get_autocast_dtype("cpu")) if is_on else value


@functools.cache
def _registered_kernels() -> list[torch.library.Library]:
    """The kernels stay, which costs nothing: no tensor has their key."""
    everything, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    everything.fallback(torch.library.fallthrough_kernel, _KEY.name)
    on_cuda, on_cpu = (
        set(torch._C._dispatch_get_registrations_for_dispatch_key(f"Autocast{kind}")) for kind in ("CUDA", "CPU")
    )
    for qualified in on_cuda | on_cpu:
        namespace, _, spelling = qualified.partition("::")
        if namespace == "aten":
            name, _, overload = spelling.partition(".")
            op = getattr(getattr(torch.ops.aten, name), overload or "default")
            aten.impl(spelling, _kernel(op, name, qualified in on_cuda, qualified in on_cpu), _KEY.name)
    return [everything, aten]


def _kernel(op: Any, name: str, is_cast_on_cuda: bool, is_cast_on_a_cpu: bool) -> Callable[..., Any]:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        is_on = (is_cast_on_a_cpu if _HERE.is_as_on_a_cpu else is_cast_on_cuda) and torch.is_autocast_enabled("cpu")
        with torch._C._ExcludeDispatchKeyGuard(_BOTH_KEYS):
            if is_on and name in GIVEN_AN_FP32_RESULT and not _HERE.is_as_on_a_cpu:
                has_a_dtype = any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values()))
                if _is_eligible(args[0]) and not has_a_dtype:
                    kwargs["dtype"] = torch.float32
            elif is_on:
                dtype = _dtype_for(name, args)
                args, kwargs = _cast(args, dtype), {key: _cast(value, dtype) for key, value in kwargs.items()}
            return op(*args, **kwargs)

    return kernel


def _dtype_for(name: str, args: tuple[Any, ...]) -> torch.dtype:
    tensors = (item for arg in args for item in (arg if isinstance(arg, (list, tuple)) else [arg]))
    has_fp32 = any(_is_eligible(tensor) and tensor.dtype == torch.float32 for tensor in tensors)
    is_promoted = name in (_PROMOTED_ON_A_CPU if _HERE.is_as_on_a_cpu else PROMOTED)
    is_narrow = name in NARROWED or name in _ALSO_NARROWED_ON_A_CPU or (is_promoted and not has_fp32)
    return torch.get_autocast_dtype("cpu") if is_narrow else torch.float32


def _is_eligible(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.dtype != torch.float64


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, (list, tuple)):
        return type(value)(_cast(item, dtype) for item in value)
    if not _is_eligible(value) or value.dtype == dtype:
        return value
    is_a_weight = value.dtype == torch.float32 and value.requires_grad and value.is_leaf and not value._is_view()
    if _HERE.casts is None or not is_a_weight or not torch.is_autocast_cache_enabled():
        return value.to(dtype)
    key = id(value), torch.is_grad_enabled()
    if key not in _HERE.casts:
        _HERE.casts[key] = value, value.to(dtype)  # which keeps the id from being reused
    return _HERE.casts[key][1]

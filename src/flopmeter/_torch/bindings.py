"""torch's own functions for the commonest ops. They read their arguments a third quicker than `torch.ops` does."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from flopmeter._torch.dispatch import Op, runner_of

# These are C functions, which a program cannot replace as it can `torch.add`.
_FUNCTIONS, _METHODS = torch._C._VariableFunctions, torch._C.TensorBase

# Given the arguments that a mode gets for one of these ops, the function of that name runs this very overload.
# None takes a list of tensors, in which `has_torch_function` would not look.
BOUND_OPS = frozenset(
    f"aten::{name}"
    for names in (
        "detach expand permute select.int t transpose.int unsqueeze view",
        "addmm bmm mm",
        "add.Tensor div.Tensor mul.Tensor sub.Tensor pow.Tensor_Scalar neg relu rsqrt sqrt",
        "add_.Tensor div_.Tensor mul_.Tensor sub_.Tensor addcdiv_ addcmul_ lerp_.Scalar",
        "mean.dim sum.dim_IntList",
    )
    for name in names.split()
)


def quickest_runner_of(op: Op) -> Callable[..., Any]:
    """Runs the op, for a call that no `__torch_function__` would see. One that did could take it for the program's."""
    if op.name() not in BOUND_OPS:
        return runner_of(op)
    name = op._overloadpacket.__name__
    # A function comes first, since it also takes a number as its first operand.
    return getattr(_FUNCTIONS, name, None) or getattr(_METHODS, name)  # type: ignore[no-any-return]

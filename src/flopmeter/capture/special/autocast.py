"""Runs a count under autocast: an accelerator's own, or with none, what CUDA's would do."""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple

import torch

from flopmeter._torch import autocast
from flopmeter._torch.autocast import narrowed as narrowed
from flopmeter.capture.tensors.platforms import autocast_precision
from flopmeter.core.errors import InputError
from flopmeter.core.precision import precision_name

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Autocast(NamedTuple):
    """The 16-bit type of a count's autocast, and the kind of accelerator that it runs on, if any."""

    dtype: torch.dtype
    accelerator: str | None = None

    @staticmethod
    def named(name: object, accelerator: str | None = None) -> Autocast:
        if precision_name(name) not in _DTYPES:
            raise InputError(f"autocast is bf16 or fp16, not {name!r}.")
        return Autocast(_DTYPES[precision_name(name)], accelerator)

    def around_both_passes(self, as_on_a_cpu: bool = False) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if self.accelerator else autocast.following_cuda_autocast(as_on_a_cpu)

    def around_forward(self) -> contextlib.AbstractContextManager[Any]:
        return torch.autocast(self.accelerator, self.dtype) if self.accelerator else autocast.autocast_block(self.dtype)


def has_switched_itself_off() -> bool:
    """Whether the caller is in an autocast block that does nothing, as CUDA's does where there is no GPU."""
    return autocast.open_blocks() > 0 and autocast_precision() is None and not torch.cuda.is_available()

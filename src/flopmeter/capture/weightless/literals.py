"""Keeps the values that `torch.tensor(data, device="meta")` drops before any op is dispatched."""

from __future__ import annotations

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from flopmeter._torch.dispatch import unobserved
from flopmeter.capture.trees import tensors_in
from flopmeter.capture.weightless.contents import Contents

_DATA_POSITION = {torch.tensor: 0, torch.as_tensor: 0, torch.asarray: 0, torch.Tensor.new_tensor: 1}
_BY_ID = {id(function): position for function, position in _DATA_POSITION.items()}


class KeepingLiterals(TorchFunctionMode):
    """Only for weightless runs: any function mode turns the fused transformer paths off."""

    def __init__(self, contents: Contents) -> None:
        super().__init__()
        self._contents = contents

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        position = _BY_ID.get(id(func))
        if position is not None and result.is_meta and len(args) > position:
            data = args[position]
            if next(tensors_in(data), None) is None:
                with unobserved():
                    self._contents.give(result, torch.tensor(data, dtype=result.dtype, device="cpu"))
        return result

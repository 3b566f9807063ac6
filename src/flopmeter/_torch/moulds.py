"""Copies a weightless module many times, more quickly than its constructor or `deepcopy` would."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

import torch
from torch import nn

from flopmeter._torch.tensors import modules_in

_META = torch.device("meta")


class Mould:
    """A weightless module as it is now, with its parts. Later changes to it do not reach the copies.

    Use it with torch functions off, so that no mode sees the weights being made.
    """

    def __init__(self, original: nn.Module) -> None:
        self._original = original
        self._parts = {id(part): _PartMould(part) for part in modules_in(original)}

    def fill(self, empty: nn.Module) -> dict[int, nn.Module]:
        """Makes a copy of a module whose constructor has not run. Returns each new part by its original's id."""
        copies = {key: object.__new__(part.kind) for key, part in self._parts.items()} | {id(self._original): empty}
        for key, part in self._parts.items():
            part.fill(copies[key], copies)
        return copies


class _PartMould:
    """One module's own attributes, sorted by how they are copied."""

    def __init__(self, module: nn.Module) -> None:
        self.kind = type(module)
        self._attributes = dict(vars(module))
        self._empty: list[str] = []  # a module has a dozen tables of hooks, which are quicker to make than to copy
        self._containers: list[tuple[str, Any]] = []
        for name, value in self._attributes.items():
            if type(value) is OrderedDict and not value:
                self._empty.append(name)
            elif isinstance(value, (dict, set, list)):
                self._containers.append((name, value.copy()))
        self._weights = [
            (table, name, type(weight), weight.shape, weight.stride(), weight.dtype, weight.requires_grad)
            for table in ("_parameters", "_buffers")
            for name, weight in self._attributes[table].items()
            if weight is not None
        ]
        self._children = [(name, child) for name, child in module._modules.items() if child is not None]

    def fill(self, module: nn.Module, copies: dict[int, nn.Module]) -> None:
        own = vars(module)
        own.update(self._attributes)
        for name in self._empty:
            own[name] = OrderedDict()
        for name, container in self._containers:
            own[name] = container.copy()
        for table, name, kind, shape, strides, dtype, requires_grad in self._weights:
            weight = torch.empty_strided(shape, strides, dtype=dtype, device=_META)
            own[table][name] = torch.Tensor._make_subclass(kind, weight, requires_grad)
        for name, child in self._children:
            own["_modules"][name] = copies[id(child)]
            for hook in torch.nn.modules.module._global_module_registration_hooks.values():
                hook(module, name, copies[id(child)])

"""Finds and replaces tensors inside the containers that models take and return."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch

_DEEPEST = 12  # also ends the walk through a container that holds itself
SCALARS = frozenset({type(None), bool, int, float, str})


def tensors_in(value: object, depth: int = 0) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif depth < _DEEPEST:
        for item in _items(value):
            if isinstance(item, torch.Tensor):
                yield item
            elif type(item) not in SCALARS:
                yield from tensors_in(item, depth + 1)


def _items(value: object) -> list[object]:
    if isinstance(value, (list, tuple)):
        return list(value)
    if isinstance(value, Mapping):
        return list(value.values())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return []


def map_tensors(function: Callable[[torch.Tensor], Any], value: Any, depth: int = 0) -> Any:
    """Replaces each tensor. A container is copied only if something in it changes."""
    if isinstance(value, torch.Tensor):
        return function(value)
    old = _items(value) if depth < _DEEPEST else []
    new = [map_tensors(function, item, depth + 1) for item in old]
    if all(before is after for before, after in zip(old, new, strict=True)):
        return value
    if isinstance(value, (list, tuple)):
        return type(value)(*new) if hasattr(value, "_fields") else type(value)(new)
    if isinstance(value, Mapping):
        changed = copy.copy(value) if isinstance(value, MutableMapping) else dict(value)
        for key, item in zip(value, new, strict=True):
            changed[key] = item
        return changed
    changed_fields = copy.copy(value)
    for field, item in zip(dataclasses.fields(value), new, strict=True):
        object.__setattr__(changed_fields, field.name, item)
    return changed_fields


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    """A tensor's storage, or None for a layout or a wrapper that has none of its own."""
    try:
        return tensor.untyped_storage()
    except RuntimeError:
        return None

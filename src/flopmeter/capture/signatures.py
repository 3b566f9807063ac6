"""A call's inputs as a structure and its sizes, from which weightless inputs of any size can be made again."""

from __future__ import annotations

import copy
import enum
from collections.abc import Iterator, Sequence
from typing import Any

import torch

_DEEPEST = 8
_CONSTANTS = frozenset({type(None), bool, str, torch.dtype, torch.device})
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


class Incidental:
    """A value that is taken to make no difference to the work, such as a temperature or a file's name."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return hash(type(self.value))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Incidental) and type(other.value) is type(self.value)


class Flattened:
    """`sizes` are every tensor's and every integer. Calls that differ in those alone have one `structure`."""

    __slots__ = ("_places", "sizes", "structure", "tensors")

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.sizes: list[int] = []
        self.tensors: list[torch.Tensor] = []
        self._places: dict[int, int] = {}
        self.structure = self._walk(args, 0), self._walk(kwargs, 0)

    def _walk(self, value: Any, depth: int) -> tuple[Any, ...]:
        kind = type(value)
        if isinstance(value, torch.Tensor):
            if id(value) in self._places:  # self-attention checks that its inputs are one tensor
                return "again", self._places[id(value)]
            self._places[id(value)] = len(self.tensors)
            self.tensors.append(value)
            if kind not in _PLAIN_TENSORS or value.layout != torch.strided or value.is_nested:
                self.sizes.append(int(value.numel()))
                return "unusual", kind.__name__
            self.sizes += value.shape
            return "tensor", value.ndim, value.dtype, value.requires_grad
        if kind is int:
            self.sizes.append(value)
            return ("integer",)
        if kind in _CONSTANTS or isinstance(value, enum.Enum):
            return "constant", value
        if depth < _DEEPEST:
            if isinstance(value, (tuple, list)):
                items = [("other", Incidental(v)) if type(v) is str else self._walk(v, depth + 1) for v in value]
                return "sequence", kind, tuple(items)
            if isinstance(value, dict):
                return "mapping", kind, tuple(value), tuple([self._walk(v, depth + 1) for v in value.values()])
            if hasattr(value, "__dict__") and not callable(value):
                return "object", kind, self._walk(vars(value), depth + 1)
        if isinstance(getattr(value, "shape", None), tuple):  # a NumPy array is used as it is, so its shape is fixed
            return "other", Incidental(value), value.shape
        return "other", Incidental(value)


def rebuilt(structure: Any, sizes: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Arguments and keywords on the meta device. Raises for inputs that have no such form."""
    remaining, tensors = iter(sizes), []

    def build(part: Any, sizes: Iterator[Any]) -> Any:
        match part:
            case ("tensor", ndim, dtype, requires_grad):
                tensor = torch.empty([next(sizes) for _ in range(ndim)], dtype=dtype, device="meta")
                tensors.append(tensor.requires_grad_().clone() if requires_grad else tensor)
                return tensors[-1]
            case ("again", place):
                return tensors[place]
            case ("integer",):
                return next(sizes)
            case ("constant", value):
                return torch.device("meta") if isinstance(value, torch.device) else value
            case ("sequence", kind, items) if kind is not torch.nn.utils.rnn.PackedSequence:
                built = [build(item, sizes) for item in items]
                return kind(*built) if hasattr(kind, "_fields") else kind(built)
            case ("mapping", kind, keys, items):
                mapping = {key: build(item, sizes) for key, item in zip(keys, items, strict=True)}
                return mapping if kind is dict or hasattr(kind, "default_factory") else kind(mapping)
            case ("object", kind, attributes):
                instance = object.__new__(kind)
                vars(instance).update(build(attributes, sizes))
                return instance
            case ("other", held, *_) if not isinstance(held.value, torch.nn.Module):
                return copy.deepcopy(held.value)
        raise NotImplementedError("one of its inputs has no stand-in on the meta device")

    return build(structure[0], remaining), build(structure[1], remaining)

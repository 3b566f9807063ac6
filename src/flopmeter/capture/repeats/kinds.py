"""Describes blocks and their arguments by all that their ops can depend on, so that equal ones can be found."""

from __future__ import annotations

import contextlib
import functools
import re
import sys
import types
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from flopmeter._torch.tensors import attributes_of, buffers_of, children_of, parameters_of

_PLAIN = frozenset({bool, int, float, str, type(None), torch.dtype, torch.device})
_INDEX = re.compile(r"_?(layer|block)_(idx|id|index|num|number)")
_LEAST_BLOCKS = 3
STANDS_IN = "_flopmeter_stands_in"  # marks the `forward` that a run puts on a block


class Form(NamedTuple):
    """A tensor's layout. `stored` is the bytes of its storage, of which a view may use only a part."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    stored: int
    requires_grad: bool

    @staticmethod
    def of(tensor: torch.Tensor) -> Form:
        stored = tensor.untyped_storage().nbytes()
        return Form(
            tensor.shape, tensor.stride(), int(tensor.storage_offset()), tensor.dtype, stored, tensor.requires_grad
        )


class Decision(NamedTuple):
    """Something that a block worked out from its own number, such as `number % 2`."""

    method: str
    operands: tuple[Any, ...]
    result: Any

    def holds_for(self, number: int) -> bool:
        return bool(getattr(int, self.method)(number, *self.operands) == self.result)


class Block:
    """One of a list of blocks. `kind` is the same for those that are built alike, whatever their numbers."""

    def __init__(self, module: nn.Module, number: int, value_kinds: ValueKinds) -> None:
        self.module, self.number = module, number
        self.parts: list[nn.Module] = []
        self.weights: list[torch.Tensor] = []
        self.indices: list[tuple[nn.Module, str]] = []  # the attributes that hold its number
        self.kind = self._describe(module, value_kinds)

    def _describe(self, module: nn.Module, value_kinds: ValueKinds) -> object:
        self.parts.append(module)
        own: list[object] = [type(module)]
        for name, weight in (*parameters_of(module), *buffers_of(module).items()):
            if weight is not None and weight.is_meta and type(weight) in (nn.Parameter, torch.Tensor):
                self.weights.append(weight)
                own.append((name, weight.shape, weight.stride(), weight.dtype, weight.requires_grad))
            else:
                own.append((name, id(weight)))
        for name, value in attributes_of(module):
            if name == "forward" and hasattr(value, STANDS_IN):
                continue
            if type(value) is int and value == self.number and _INDEX.fullmatch(name):
                self.indices.append((module, name))
                own.append(name)
            else:
                own.append((name, value if type(value) in _PLAIN else value_kinds.kind_of(value, self.number)))
        for name, child in children_of(module):
            own += (name, self._describe(child, value_kinds))
        return tuple(own)

    @contextlib.contextmanager
    def deciding(self, is_a_cache: Callable[[str], bool]) -> Iterator[list[Decision]]:
        """Lists what is worked out from the block's number during a call, except by a cache's own Python module."""
        number = _WholeNumber(self.number, is_a_cache)
        for module, name in self.indices:
            vars(module)[name] = number
        try:
            yield number.decisions
        finally:
            for module, name in self.indices:
                vars(module)[name] = self.number


class Number:
    """Stands for a block's number, and lists what is worked out from it in any code that it does not ignore."""

    def __init__(self, value: int, ignores: Callable[[str], bool] = lambda python_module: False) -> None:
        self.value, self.ignores = value, ignores
        self.decisions: list[Decision] = []


class _WholeNumber(Number, int):
    """One that is an `int` too. Python does not tell when it picks from a list, so `ValueKinds` picks from each."""

    def __new__(cls, value: int, ignores: Callable[[str], bool]) -> _WholeNumber:
        return int.__new__(cls, value)


def _watched(method: str) -> Callable[..., Any]:
    def decide(number: Number, *operands: Any) -> Any:
        result = getattr(int, method)(number.value, *operands)
        if not number.ignores(sys._getframe(1).f_globals.get("__name__", "")):  # noqa: SLF001
            number.decisions.append(Decision(method, operands, result))
        return result

    return decide


_BINARY = ("add", "sub", "mul", "mod", "floordiv", "truediv", "divmod", "pow", "and", "or", "xor", "lshift", "rshift")
_OTHERS = ("eq", "ne", "lt", "le", "gt", "ge", "hash", "bool", "neg", "int", "float", "index", "repr", "format")
for _name in (*_BINARY, *(f"r{name}" for name in _BINARY), *_OTHERS):
    setattr(Number, f"__{_name}__", _watched(f"__{_name}__"))


class ValueKinds:
    """Describes the values that the blocks of one list hold or are given."""

    def __init__(self, blocks: int) -> None:
        self._blocks = blocks
        self._by_block: dict[int, tuple[object, list[Sequence[Any]]]] = {}

    def kind_of(self, value: Any, number: int) -> object:
        """A tensor or another object is alike only to itself. Of a list with an item for each block, the own counts."""
        if type(value) is str:  # which may be the name of a module in the block
            return str, value.replace(f".{number}.", ".*.")
        if type(value) in _PLAIN:
            return type(value), value
        if id(value) in self._by_block:  # asked first, since a config is slow to say what it is not
            return self._kind_of_an_object(value, number)
        if isinstance(value, torch.Tensor):
            is_plain = value.layout == torch.strided
            return (weakref.ref(value.untyped_storage()), Form.of(value)) if is_plain else object()
        if isinstance(value, (list, tuple)):
            return tuple(self.kind_of(item, number) for item in value), self._pick(value, number)
        if isinstance(value, (set, frozenset)):
            return frozenset(self.kind_of(item, number) for item in value)
        if isinstance(value, Mapping):
            return tuple((key, self.kind_of(item, number)) for key, item in value.items())
        if isinstance(value, functools.partial):
            return self.kind_of([value.func, value.args, value.keywords], number)
        if isinstance(value, types.MethodType) and isinstance(value.__self__, nn.Module):
            return value.__func__
        if isinstance(value, nn.Module) and not (children_of(value) or parameters_of(value) or buffers_of(value)):
            return type(value), self.kind_of(attributes_of(value), number)
        return self._kind_of_an_object(value, number)

    def _kind_of_an_object(self, value: object, number: int) -> object:
        if id(value) not in self._by_block:  # such as a config. It is held, so that its id stays its own.
            held = getattr(value, "__dict__", {}).values() if not isinstance(value, type) else ()
            # A list may yet grow to have an item for each block.
            self._by_block[id(value)] = value, [one for one in held if isinstance(one, list) or self._has_one_each(one)]
        return id(value), tuple(self._pick(listed, number) for listed in self._by_block[id(value)][1])

    def _pick(self, listed: Sequence[Any], number: int) -> object:
        return self.kind_of(listed[number], number) if self._has_one_each(listed) else None

    def _has_one_each(self, value: object) -> bool:
        """Whether it has an item for each block, and says more than which blocks there are."""
        if isinstance(value, str):
            return len(value) == self._blocks
        return isinstance(value, (list, tuple)) and len(value) >= self._blocks and value != list(range(self._blocks))


def lists_of_blocks(model: nn.Module) -> Iterator[list[nn.Module]]:
    """The outermost lists of modules."""
    children = [child for _, child in children_of(model)]
    if isinstance(model, (nn.ModuleList, nn.Sequential)) and len(children) >= _LEAST_BLOCKS:
        yield children
    else:
        for child in children:
            yield from lists_of_blocks(child)

"""Builds a weightless model's equal blocks by copying one, which is quicker than their own constructor."""

from __future__ import annotations

import contextlib
import functools
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from flopmeter._torch.hooks import without_torch_functions
from flopmeter._torch.moulds import Mould
from flopmeter._torch.tensors import attributes_of, has_hooks
from flopmeter.capture.repeats.kinds import Block, Decision, Number, ValueKinds
from flopmeter.core.faults import log_caught

_MOST_WATCHED = 8
_NO_LIST = 1 << 62  # as a number of blocks. A constructor that picks from a list is seen to do so.
_lock = threading.RLock()


class _Built(NamedTuple):
    """A block that its constructor made. It has a `mould` for copies if an equal one was made before it."""

    block: Block
    arguments: object
    decisions: list[Decision]
    mould: Mould | None


@contextlib.contextmanager
def copying_equal_blocks(classes: Iterable[type[nn.Module]]) -> Iterator[None]:
    """During a block of code, and in this thread alone, these classes' constructors run only when they must."""
    with _lock, contextlib.ExitStack() as undo:
        for kind in classes:
            if (constructor := vars(kind).get("__init__")) is not None:
                undo.callback(setattr, kind, "__init__", constructor)
                kind.__init__ = _Constructor(kind, constructor).as_a_method()  # type: ignore[method-assign]
        yield


class _Constructor:
    """Stands in front of one class's constructor."""

    def __init__(self, kind: type[nn.Module], constructor: Callable[..., None]) -> None:
        self._kind, self._constructor, self._thread = kind, constructor, threading.get_ident()
        self._built: list[_Built] = []
        self._watched = 0

    def as_a_method(self) -> Callable[..., None]:
        @functools.wraps(self._constructor)
        def construct(module: nn.Module, *args: Any, **kwargs: Any) -> None:
            given = dict(enumerate(args)) | kwargs
            numbers = [place for place, value in given.items() if type(value) is int]
            is_ours = threading.get_ident() == self._thread and type(module) is self._kind and len(numbers) == 1
            if not (is_ours and self._made(module, given, numbers[0])):
                self._constructor(module, *args, **kwargs)

        return construct

    def _made(self, module: nn.Module, given: dict[Any, Any], place: int | str) -> bool:
        """Copies a block that would have been built the same, or builds it and watches what it does with its number."""
        number, arguments = given[place], [(key, id(value)) for key, value in given.items() if key != place]
        alike = [
            one for one in self._built if one.arguments == arguments and all(d.holds_for(number) for d in one.decisions)
        ]
        if alike and (mould := alike[-1].mould) is not None:
            with without_torch_functions():
                copies = mould.fill(module)
            for holder, name in alike[-1].block.indices:
                vars(copies[id(holder)])[name] = number
            return True
        self._watched += 1
        decisions = self._watch(module, given, place) if self._watched <= _MOST_WATCHED else None
        if decisions is None:
            return False
        block = Block(module, number, ValueKinds(_NO_LIST))
        earlier = alike[-1].block if alike else None
        is_confirmed = earlier is not None and earlier.kind == block.kind and _can_be_copied(block, earlier)
        with without_torch_functions():
            self._built.append(_Built(block, arguments, decisions, Mould(module) if is_confirmed else None))
        return True

    def _watch(self, module: nn.Module, given: dict[Any, Any], place: int | str) -> list[Decision] | None:
        """None if the block must be built again, because it needs a true `int` or has hidden the stand-in somewhere."""
        number = Number(given[place])
        decisions, stand_in = number.decisions, weakref.ref(number)
        watched = given | {place: number}
        try:
            args = [value for key, value in watched.items() if isinstance(key, int)]
            self._constructor(module, *args, **{key: value for key, value in watched.items() if isinstance(key, str)})
        except Exception as error:
            log_caught(error, "building a block with a stand-in for its number")
            is_whole = False
        else:
            is_whole = _put_back(module, number)
        del number, watched, args
        if is_whole and stand_in() is None:
            return decisions
        vars(module).clear()
        self._watched = _MOST_WATCHED
        return None


def _put_back(module: nn.Module, number: Number) -> bool:
    """Gives the attributes that hold the stand-in its value. False if one is not named as a block's number is."""
    holders = [(part, name) for part in module.modules() for name, value in attributes_of(part) if value is number]
    for part, name in holders:
        vars(part)[name] = number.value
    indices = Block(module, number.value, ValueKinds(_NO_LIST)).indices
    return {(id(part), name) for part, name in holders} == {(id(part), name) for part, name in indices}


def _can_be_copied(block: Block, earlier: Block) -> bool:
    """Whether it shares no part with another, and nothing in it refers back to a part."""
    parts = [id(part) for one in (block, earlier) for part in (*one.parts, *one.weights)]
    attributes = (value for part in block.parts for _, value in attributes_of(part))
    refers_back = any(isinstance(value, (types.MethodType, functools.partial, torch.Tensor)) for value in attributes)
    is_plain = len(block.weights) == len([*block.module.parameters(), *block.module.buffers()])
    return is_plain and len(set(parts)) == len(parts) and not refers_back and not any(map(has_hooks, block.parts))

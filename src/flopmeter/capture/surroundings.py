"""Puts back what a copy of a model shares with the program: the globals and closures that its code names."""

from __future__ import annotations

import collections
import contextlib
import functools
import operator
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

Undo = Callable[[], None]

_LIBRARIES = frozenset({"torch", "transformers", "timm", "diffusers", "peft", "numpy", "flopmeter"})
_DEEPEST = 6
_MOST_ITEMS = 10_000  # a larger container is data, which a forward pass at most appends to
_MISSING = object()


@contextlib.contextmanager
def restoring_surroundings(model: nn.Module) -> Iterator[None]:
    """A forward pass may append to a list, count its calls or draw from a generator that lives outside the model."""
    survey = _Survey()
    for module in model.modules():
        if _is_users(type(module)):
            survey.visit(type(module), 0)
        for value in vars(module).values():
            if callable(value) and not isinstance(value, nn.Module):
                survey.visit(value, 0)
    try:
        yield
    finally:
        for undo in survey.undos:
            undo()


def _is_users(thing: object) -> bool:
    package = str(getattr(thing, "__module__", "")).partition(".")[0]
    return package == "__main__" or not (package in _LIBRARIES or package in sys.stdlib_module_names)


class _Survey:
    def __init__(self) -> None:
        self.undos: list[Undo] = []
        self._seen: dict[int, object] = {}

    def visit(self, value: Any, depth: int) -> None:
        if depth > _DEEPEST or id(value) in self._seen or isinstance(value, (nn.Module, str, int, float)):
            return
        self._seen[id(value)] = value
        for inner in self._protected(value):
            self.visit(inner, depth + 1)

    def _protected(self, value: Any) -> Iterable[Any]:
        """Arranges for the value to be put back, and gives what it holds."""
        if isinstance(value, types.FunctionType):
            return self._function(value) if _is_users(value) else [getattr(value, "__wrapped__", None)]
        if isinstance(value, (types.MethodType, functools.partial)):
            return [getattr(value, name, None) for name in ("__func__", "__self__", "func", "args")]
        if isinstance(value, type):
            return [held for kind in value.__mro__ if _is_users(kind) for held in self._attributes(kind, vars(kind))]
        if isinstance(value, (list, collections.deque, dict, set)):
            return self._container(value)
        if isinstance(value, tuple):
            return value[:_MOST_ITEMS]
        if (undo := _generator_undo(value)) is not None:
            self.undos.append(undo)
        elif isinstance(value, types.SimpleNamespace) or (_is_users(type(value)) and hasattr(value, "__dict__")):
            return [type(value), vars(value)]
        return ()

    def _function(self, function: types.FunctionType) -> list[Any]:
        names, space = _names_in(function.__code__), function.__globals__
        held = [space.get(name) for name in names]
        for module in [m for m in held if isinstance(m, types.ModuleType)]:
            if _is_users(types.SimpleNamespace(__module__=module.__name__)):
                held += self._attributes(module, names)
        for name in names & space.keys():
            self.undos.append(functools.partial(space.__setitem__, name, space[name]))
        for cell in function.__closure__ or ():
            held += self._attributes(cell, ["cell_contents"])
        return held

    def _attributes(self, holder: object, names: Iterable[str]) -> list[Any]:
        def read(name: str) -> Any:
            with contextlib.suppress(ValueError):  # an empty cell
                return vars(holder).get(name, _MISSING) if hasattr(holder, "__dict__") else getattr(holder, name)
            return _MISSING

        def undo() -> None:
            for name, value in before.items():
                if value is not _MISSING and read(name) is not value:
                    setattr(holder, name, value)

        before = {name: read(name) for name in names}
        self.undos.append(undo)
        return list(before.values())

    def _container(self, container: Any) -> Iterable[Any]:
        def contents() -> list[Any]:
            return [*container, *container.values()] if isinstance(container, dict) else list(container)

        def undo() -> None:
            if len(container) != length or any(map(operator.is_not, contents(), before)):
                container.clear()
                if isinstance(container, dict):
                    for key, value in zip(before, before[length:], strict=False):
                        container[key] = value
                else:
                    (container.update if isinstance(container, set) else container.extend)(before)

        length = len(container)
        if length > _MOST_ITEMS:
            if isinstance(container, list):
                self.undos.append(functools.partial(container.__delitem__, slice(length, None)))
            return ()
        before = contents()
        self.undos.append(undo)
        return before


def _names_in(code: types.CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(part) for part in code.co_consts if isinstance(part, types.CodeType)))


def _generator_undo(value: Any) -> Undo | None:
    if type(value) is random.Random:
        return functools.partial(value.setstate, value.getstate())
    if isinstance(value, torch.Generator) or type(value).__name__ == "RandomState":
        return functools.partial(value.set_state, value.get_state())
    if type(value).__module__.startswith("numpy.random") and hasattr(value, "bit_generator"):
        return functools.partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    return None

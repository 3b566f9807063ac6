"""Applies flopmeter's own costs to libraries' autograd functions, such as Liger's.

torch has no hook for such a call, so each function's `forward` is wrapped for as long as something counts. Compiled
code checks that method, so under a meter it is put back while any runs.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from flopmeter._torch import hooks
from flopmeter.capture.scopes.declarations import Declaration, library_declaration
from flopmeter.capture.special.declared import run_in_counts
from flopmeter.capture.watching.audience import AUDIENCE, HERE
from flopmeter.rules.class_costs import rule_for_class

_Function: Any = torch.autograd.Function


class LibraryFunctions:
    """The functions that have a cost, and whether they are wrapped now."""

    def __init__(self) -> None:
        self._known: weakref.WeakSet[Any] = weakref.WeakSet()
        self._looked_at: object = None
        self._wrapped: dict[Any, tuple[Any, Any]] | None = None  # each class's own `forward`, and the wrapper
        self._is_counted = False
        self._lock = threading.RLock()

    @contextlib.contextmanager
    def for_counts(self) -> Iterator[None]:
        """Keeps the functions wrapped during a block, with those that are defined meanwhile."""

        def on_definition(cls: Any, /, **options: Any) -> None:
            super(_Function, cls).__init_subclass__(**options)  # a mixin may have a hook of its own
            self._meet(cls)

        self._is_counted = True
        _Function.__init_subclass__ = classmethod(on_definition)
        try:
            self.follow_if_wanted()
            yield
        finally:
            del _Function.__init_subclass__
            self._is_counted = False
            self.follow_if_wanted()

    @hooks.never_compile
    def follow_if_wanted(self) -> None:
        """Wraps the functions or puts them back, according to who is counting now."""
        if self._wrapped is None and not (self._is_counted or AUDIENCE.watches):
            return
        with self._lock:
            if self._is_counted or (AUDIENCE.watches and not hooks.are_hidden_hooks_away()):
                self._wrap_all()
            elif self._wrapped is not None:
                self._put_all_back()

    def _wrap_all(self) -> None:
        self._wrapped = self._wrapped or {}
        functions = _Function.__subclasses__()
        if self._looked_at != (state := (len(sys.modules), len(functions), id(functions[-1]))):
            self._looked_at = state
            while functions:
                self._meet(cls := functions.pop())
                functions += cls.__subclasses__()
        for cls in list(self._known):
            self._wrap(cls)

    def _meet(self, cls: Any) -> None:
        if "forward" in vars(cls) and rule_for_class(cls.__module__, cls.__name__) is not None:
            with self._lock:
                self._known.add(cls)
                self._wrap(cls)

    def _wrap(self, cls: Any) -> None:
        declaration = library_declaration(cls)
        if self._wrapped is not None and cls not in self._wrapped and declaration is not None:
            self._wrapped[cls] = vars(cls)["forward"], staticmethod(_declared_forward(cls.forward, declaration))
            cls.forward = self._wrapped[cls][1]

    def _put_all_back(self) -> None:
        wrapped, self._wrapped = self._wrapped or {}, None
        for cls, (own, wrapper) in wrapped.items():
            if vars(cls)["forward"] is wrapper:  # the program may have put in its own since
                cls.forward = own


def _declared_forward(own: Any, declaration: Declaration) -> Any:
    @functools.wraps(own)
    def forward(context: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_a_node = isinstance(context, torch.autograd.function.BackwardCFunction)
        if not is_a_node or HERE.is_hidden:
            return own(context, *args, **kwargs)
        return run_in_counts(declaration, functools.partial(own, context), args, kwargs, context)

    return forward


LIBRARY_FUNCTIONS = LibraryFunctions()

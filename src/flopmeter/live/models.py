"""The models that a program calls, and what each call of theirs costs."""

from __future__ import annotations

import contextlib
import itertools
import math
import operator
import time
import weakref
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import nn

from flopmeter.api.aside import Form, Outputs, Passes, SideCounter, Sizes
from flopmeter.capture.modules import type_name
from flopmeter.capture.outermost import nodes_made, tables_of_children
from flopmeter.capture.platforms import as_if_on
from flopmeter.capture.weightless.copies import WeightlessCopy, unwrapped, weightless_copy
from flopmeter.core.errors import summarise
from flopmeter.live.faults import Notes
from flopmeter.live.sources import pass_on

IS_TRAINABLE = operator.attrgetter("requires_grad")
_TOKEN_TYPES = (torch.int64, torch.int32)
_MOST_KEPT = 64
_MOST_SIZES = 4096
_FREE_COUNTS = 64
_COUNTING_SHARE = 0.02
_ESTIMATED = "Calls keep changing in ways that have no formula, so some are estimated from the nearest counted one."


class Counting:
    """Runs side counts off the clock. Past the first few, they get only a small share of the time."""

    def __init__(self, stopped: Callable[[], contextlib.AbstractContextManager[None]], notes: Notes) -> None:
        self.notes = notes
        self.is_active = False
        self.nodes = 0  # the autograd nodes that counts have made
        self._stopped = stopped
        self._counts, self._spent, self._since = 0, 0.0, time.perf_counter()

    @property
    def is_affordable(self) -> bool:
        return self._counts < _FREE_COUNTS or self._spent < _COUNTING_SHARE * (time.perf_counter() - self._since)

    @contextlib.contextmanager
    def off_the_clock(self) -> Iterator[None]:
        start, nodes, self.is_active = time.perf_counter(), nodes_made(), True
        try:
            with self._stopped():
                yield
        finally:
            self.is_active, self.nodes = False, self.nodes + nodes_made() - nodes
            self._counts, self._spent = self._counts + 1, self._spent + time.perf_counter() - start


class Model:
    """It holds no reference to the module, which the program may want freed."""

    def __init__(self, module: nn.Module, counting: Counting) -> None:
        self.parameters = list(module.parameters())
        self.backward_passes = 0
        self._tables = tables_of_children(module)
        self._children = self._children_now()
        for held in (self.parameters, self._tables, self._children):
            weakref.finalize(module, held.clear).atexit = False
        config = getattr(unwrapped(module), "config", None)
        self.name = str(getattr(config, "name_or_path", "") or type_name(module).removeprefix("FSDP"))
        self.counting = counting
        self.recent: dict[int, Passes] = {}  # by the size of a call's largest input, for estimates
        self._copies: dict[object, WeightlessCopy | str] = {}
        self._variants: dict[object, Variant] = {}

    def _children_now(self) -> list[nn.Module]:
        return [*itertools.chain.from_iterable(map(dict.values, self._tables))]

    @property
    def is_current(self) -> bool:
        """False once a layer has been added or replaced."""
        return self._children_now() == self._children

    @property
    def devices(self) -> tuple[torch.device, ...]:
        """The CPU is among them only if it is alone."""
        places = dict.fromkeys(parameter.device for parameter in self.parameters if not parameter.is_meta)
        return tuple(place for place in places if place.type != "cpu") or tuple(places)

    def variant(self, module: nn.Module, form: Form) -> Variant:
        state = module.training, tuple(map(IS_TRAINABLE, self.parameters))
        variant = self._variants.get((state, form))
        if variant is None:
            if state not in self._copies:
                _make_room(self._copies, _MOST_KEPT // 8)
                self._copies[state] = self._copy(module)
            _make_room(self._variants, _MOST_KEPT)
            variant = self._variants[state, form] = Variant(self, self._copies[state], form)
        return variant

    def _copy(self, module: nn.Module) -> WeightlessCopy | str:
        with self.counting.off_the_clock():
            try:
                return weightless_copy(module, keeps_hooks=False)
            except Exception as error:
                return summarise(error)


class Variant:
    """A model in one state, called in one form. `failure` says why it cannot be counted without weights."""

    def __init__(self, model: Model, copy: WeightlessCopy | str, form: Form) -> None:
        self.model = model
        self.form = form
        self.failure = copy if isinstance(copy, str) else ""
        self._copy = copy
        self._counters: dict[Outputs, SideCounter] = {}
        self._passes: dict[tuple[Sizes, Outputs], Passes] = {}

    def passes(self, call: Call, outputs: Outputs) -> Passes | None:
        """With no `outputs`, only the forward pass is meant."""
        known = self._passes.get((call.sizes, outputs))
        if known is None and not self.failure and min(outputs, default=0) >= 0:
            _make_room(self._passes, _MOST_SIZES)
            known = self._counted(call, outputs)
            if known is not None:
                self._passes[call.sizes, outputs] = self._passes[call.sizes, ()] = known
        return known

    def _counted(self, call: Call, outputs: Outputs) -> Passes | None:
        counting, recent = self.model.counting, self.model.recent
        if outputs not in self._counters:
            assert not isinstance(self._copy, str)
            target, notes = as_if_on(self.form.device), counting.notes
            self._counters[outputs] = SideCounter(self._copy, self.form, outputs, target, lambda t: pass_on(t, notes))
        counter = self._counters[outputs]
        if (passes := counter.by_formula(call.sizes)) is not None:
            return passes
        alike = [size for size, known in recent.items() if bool(known.backward.flops) >= bool(outputs)]
        if alike and not counting.is_affordable:
            counting.notes.warn(_ESTIMATED)
            nearest = min(alike, key=lambda size: abs(math.log(size / call.elements)))
            return Passes(*(load.scaled(call.elements / nearest) for load in recent[nearest]))
        with counting.off_the_clock():
            try:
                passes = counter.count(call.sizes)
            except Exception as error:
                self.failure = summarise(error)
                return None
        _make_room(recent, _MOST_KEPT)
        recent[call.elements] = passes
        return passes


class Call(NamedTuple):
    """`elements` is the size of its largest input."""

    variant: Variant
    sizes: Sizes
    elements: int
    tokens: int
    samples: int


def amounts_of(tensors: list[torch.Tensor], kwargs: dict[str, object]) -> tuple[int, int, int]:
    """A call's elements, tokens and samples. Tokens are `input_ids`, or a first input of integers."""
    if not tensors:
        return 1, 0, 0
    first = kwargs.get("input_ids")
    first = first if isinstance(first, torch.Tensor) else tensors[0]
    rows = first.ndim
    tokens = first.numel() if rows == 2 and first.dtype in _TOKEN_TYPES else 0
    return int(max(map(torch.numel, tensors))) or 1, tokens, int(first.size(0)) if rows else 1


def _make_room(cache: dict, most: int) -> None:  # type: ignore[type-arg]
    while len(cache) >= most:
        del cache[next(iter(cache))]

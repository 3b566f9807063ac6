"""Learns each step's work by watching which models it calls, with which shapes, and which get a backward pass."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import math
import sys
import time
import weakref
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from flopmeter.api.aside import Form, Outputs, optimizer_load
from flopmeter.capture.outermost import OutermostCalls, current_backward, prepare_process
from flopmeter.capture.platforms import autocast_precision
from flopmeter.capture.signatures import Flattened
from flopmeter.capture.trees import tensors_in
from flopmeter.core.load import Load, total_load
from flopmeter.live.models import Call, Counting, Model, amounts_of
from flopmeter.live.padding import Padding
from flopmeter.live.real_steps import RealSteps, Step
from flopmeter.live.sources import Source, with_stated_amounts
from flopmeter.live.windows import Windows

_MOST_OUTPUTS = 32
_MOST_STEPS = 4096
_UNSEEN_SHARE = 0.01  # a lone temperature or scale may well belong to no model


class WatchedSource(Source):
    """`looks_through` picks modules whose children are to be taken for the outermost calls."""

    def __init__(self, model: nn.Module | None, windows: Windows) -> None:
        self.looks_through: Callable[[nn.Module], bool] = lambda module: False
        self.calls = OutermostCalls(self, windows.notes.fault)
        self.real = RealSteps(windows.notes)
        self._catch_up = windows.catch_up
        self._counting = Counting(windows.stopwatch.stopped, windows.notes)
        self._devices: tuple[torch.device, ...] = ()
        self._padding = Padding()
        self._models: weakref.WeakKeyDictionary[nn.Module, Model] = weakref.WeakKeyDictionary()
        self._optimizers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._optimizer_loads: list[Load] = []
        self._trained: list[tuple[int, ...]] = []  # for each optimizer, the ids of its larger parameters
        self._side_loads: dict[Step, Load | None] = {}
        self._coverage: dict[object, bool] = {}
        self._forward: list[Call] = []
        self._backward: dict[tuple[int, int], tuple[Call, list[int]]] = {}
        self._stepped: list[int] = []
        self._running: Call | None = None
        self._numbers = itertools.count()
        self._was_hidden = self._has_begun = False
        self.last_seen = 0.0  # when a call or a backward pass last ended
        self._given = None if model is None else self._model_of(model)
        self._main = self._given
        prepare_process()

    @property
    def model(self) -> str:  # type: ignore[override]
        return self.real.model if self._main is None else self._main.name

    @property
    def devices(self) -> tuple[torch.device, ...]:  # type: ignore[override]
        self._devices = (self._main.devices if self._main else ()) or self.real.devices or self._devices
        return self._devices

    @property
    def is_recording(self) -> bool:  # type: ignore[override]
        return self.real.is_recording

    @property
    def is_settled(self) -> bool:  # type: ignore[override]
        return not self.real.is_wanted and not self.real.is_recording

    @property
    def is_counting(self) -> bool:
        return self._counting.is_active

    @property
    def open_passes(self) -> int:
        return len(self._forward) + len(self._backward)

    def begin(self, sizes: dict[str, Any]) -> None:
        self.calls.start()
        if not self._has_begun:
            self._has_begun = True
            self.real.check_next()
        self.record_if_wanted()

    def look_away(self) -> None:
        self.calls.stop()
        self.real.stop()  # it would count what the pause leaves out

    def look_back(self) -> None:
        self.calls.start()

    def record_if_wanted(self) -> None:
        if self.real.is_wanted and not self.real.is_recording:
            self._catch_up()
            with self._counting.off_the_clock():
                self.real.start()

    def end(self, sizes: dict[str, Any]) -> Hashable:
        self.calls.stop()
        return self.take_step(sizes)

    def abandon(self) -> None:
        self.calls.stop()
        self.real.stop()
        self._forward, self._backward, self._stepped = [], {}, []

    def take_step(self, sizes: dict[str, Any]) -> Step:
        """All that has been seen since the last one."""
        recorder = self.real.stop() if self.real.is_recording else None
        passes = [(call, tuple(sorted(outputs))) for call, outputs in self._backward.values()]
        passes += [(call, ()) for call in self._forward]
        optimizers = tuple(self._stepped)
        self._forward, self._backward, self._stepped = [], {}, []
        # A count runs compiled code eagerly, and so shows calls that the steps around it hide.
        self._was_hidden = (recorder is not None and self._was_hidden) or self._is_hidden(passes, optimizers)
        step = Step(() if self._was_hidden else tuple(passes), optimizers, tuple(sizes.items()), self._was_hidden)
        side = self._side_loads.get(step)
        if side is None and step not in self._side_loads:
            if len(self._side_loads) >= _MOST_STEPS:
                self._side_loads.clear()
            side = self._side_loads[step] = self._side_load(step)
        if recorder is not None:
            self.real.learn(recorder, step, side)
        if side is None or self.real.distrusted:
            self.real.note_step(step, side)
        return step

    def load(self, key: Step) -> Load | None:
        load = self.real.load(key, self._side_loads[key] if key in self._side_loads else self._side_load(key))
        if load is None:
            return None
        calls = [call for call, outputs in key.passes if not outputs]
        # A teacher or a discriminator sees the same samples again.
        first = [call for call in calls if call.variant.model is calls[0].variant.model]
        load = replace(load, tokens=sum(call.tokens for call in first), samples=sum(call.samples for call in first))
        return with_stated_amounts(load, dict(key.sizes))

    def take_padding(self) -> tuple[int, int]:
        return self._padding.take()

    def wants(self, module: nn.Module) -> bool:
        if self._counting.is_active or isinstance(module, nn.parallel.DistributedDataParallel):
            return False
        if module not in self._models and next(module.parameters(), None) is None:  # a loss or a transform
            return False
        return not self.looks_through(module)

    def called(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], method: str = "") -> None:
        model, inputs = self._models.get(module) or self._model_of(module), Flattened(args, kwargs)
        device = model.parameters[0].device
        if device.type == "meta" and all(tensor.is_meta for tensor in inputs.tensors):
            return
        form = Form(inputs.structure, method, torch.is_grad_enabled(), autocast_precision(), device)
        variant = model.variant(module, form)
        self._running = Call(variant, tuple(inputs.sizes), *amounts_of(inputs.tensors, kwargs))
        self._forward.append(self._running)
        self._padding.see(kwargs.get("attention_mask"))
        if not model.was_called:
            model.was_called = True
            self._coverage.clear()
        if self._main is None or (self._main is not self._given and not self._main.parameters):
            self._main = model

    def returned(self, output: Any) -> None:
        call, self._running = self._running, None
        if call is None:
            return
        if output is None and self._forward and self._forward[-1] is call and sys.exc_info()[1] is not None:
            self._forward.pop()
        number, self.last_seen = next(self._numbers), time.perf_counter()
        for place, tensor in _watched_outputs(output) if call.variant.form.has_gradients else ():
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(functools.partial(self._reached, number, call, place, tensor.output_nr))

    def expect(self, module: nn.Module, method: str, args: tuple[Any, ...]) -> None:
        """A call that no hook will see, whose first output gets a backward pass."""
        takes = len(inspect.signature(getattr(module, method)).parameters)
        self.called(module, args[:takes], {}, method)
        if self._running is not None:
            self._backward[next(self._numbers), -1] = self._running, [0]
        self._running = None

    def _reached(self, number: int, call: Call, place: int, slot: int, gradients: tuple[Any, ...]) -> None:
        self.last_seen = math.inf  # its end is not seen
        if gradients[slot] is not None:
            self._backward.setdefault((number, current_backward()), (call, []))[1].append(place)

    def stepped(self, optimizer: torch.optim.Optimizer) -> None:
        if self._counting.is_active:
            return
        if optimizer not in self._optimizers:
            self._optimizers[optimizer] = len(self._optimizer_loads)
            self._trained.append(_larger(p for g in optimizer.param_groups for p in g["params"] if p.grad is not None))
            self._optimizer_loads.append(Load())
            with self._counting.off_the_clock(), contextlib.suppress(Exception):  # a real count may still show it
                self._optimizer_loads[-1] = optimizer_load(optimizer) or Load()
        self._stepped.append(self._optimizers[optimizer])

    def _model_of(self, module: nn.Module) -> Model:
        self._models[module] = model = Model(module, self._counting)
        return model

    def _side_load(self, step: Step) -> Load | None:
        loads = [self._optimizer_loads[number] for number in step.optimizers]
        for call, outputs in step.passes:
            passes = call.variant.passes(call, outputs)
            if passes is None:
                return None
            loads.append(passes.backward if outputs else passes.forward)
        return None if step.is_hidden else total_load(loads)

    def _is_hidden(self, passes: list[tuple[Call, Outputs]], optimizers: tuple[int, ...]) -> bool:
        """Whether an optimizer trained weights that no model seen so far holds, or nothing was seen at all."""
        if optimizers not in self._coverage:
            held = {
                id(parameter) for model in self._models.values() if model.was_called for parameter in model.parameters
            }
            trained = filter(None, (self._trained[number] for number in optimizers))
            self._coverage[optimizers] = any(held.isdisjoint(parameters) for parameters in trained)
        # A second optimizer may step straight after the first, with no call between.
        return self._coverage[optimizers] or not (passes or optimizers)


def _watched_outputs(output: Any) -> Iterable[tuple[int, torch.Tensor]]:
    return enumerate(itertools.islice(tensors_in(output), _MOST_OUTPUTS))


def _larger(parameters: Iterable[torch.Tensor]) -> tuple[int, ...]:
    listed = list(parameters)
    least = _UNSEEN_SHARE * max((parameter.numel() for parameter in listed), default=0)
    return tuple(id(parameter) for parameter in listed if parameter.numel() > least)

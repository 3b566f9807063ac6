"""Learns each step's work by watching which models it calls, with which shapes, and which get a backward pass."""

from __future__ import annotations

import functools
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

from flopmeter.api.aside import Form, Outputs
from flopmeter.capture.outermost import (
    OutermostCalls,
    current_backward,
    is_usual_backward,
    nodes_made,
    prepare_process,
    runs_optimised_code,
)
from flopmeter.capture.platforms import autocast_precision
from flopmeter.capture.signatures import Flattened
from flopmeter.capture.trees import tensors_in
from flopmeter.core.load import Load, total_load
from flopmeter.live.models import Call, Counting, Model, amounts_of
from flopmeter.live.optimizers import Stepper, Steppers
from flopmeter.live.padding import Padding
from flopmeter.live.real_steps import UNUSUAL_BACKWARD, VARIES, RealSteps, Step
from flopmeter.live.sameness import Sameness
from flopmeter.live.sources import Source, with_stated_amounts
from flopmeter.live.windows import Windows

_MOST_OUTPUTS = 32
_MOST_STEPS = 4096
_ODD_BY_CHANCE = 2
_ENOUGH_AGREEMENTS = 6  # then other ops mean the same work, as when experts are run in a loop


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
        self._steppers, self._sameness = Steppers(self._counting), Sameness()
        self._notes, self._nodes_before, self._odd_steps = windows.notes, -1, 0
        self._companies: list[object] = []
        self._side_loads: dict[Step, Load | None] = {}
        self._forward: list[Call] = []
        self._backward: dict[tuple[int, int], tuple[Call, list[int]]] = {}
        self._stepped: list[Stepper] = []
        self._running: Call | None = None
        self._numbers = itertools.count()
        self._was_hidden = self._has_begun = False
        self.last_seen = 0.0  # when a call or a backward pass last ended
        self._given = None if model is None else self._model_of(model)
        self._main = self._given
        prepare_process()
        for module in () if model is None else model.modules():
            self.calls.follow_directly(module)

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
    def open_models(self) -> frozenset[object]:
        return frozenset(call.variant.model for call in self._forward)

    @property
    def open_passes(self) -> int:
        return len(self._forward) + len(self._backward)

    def begin(self, sizes: dict[str, Any]) -> None:
        self.calls.start()
        if not self._has_begun:
            self._has_begun = True
            self.real.check_next()
        self.record_if_wanted()
        self._nodes_before = nodes_made() - self._counting.nodes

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
        nodes = nodes_made() - self._counting.nodes
        recorder = self.real.stop() if self.real.is_recording else None
        step = self._seen(sizes, recorder is not None)
        side = self._side_loads.get(step)
        if side is None and step not in self._side_loads:
            if len(self._side_loads) >= _MOST_STEPS:
                self._side_loads.clear()
            side = self._side_loads[step] = self._side_load(step)
            self._note_models(step)
        if recorder is not None:
            self.real.learn(recorder, step, side)
        self.real.note_step(step, side)
        before, self._nodes_before = self._nodes_before, nodes_made() - self._counting.nodes
        is_comparable = recorder is None and before >= 0 and self.real.agreements <= _ENOUGH_AGREEMENTS
        if is_comparable and (sameness := self._sameness.of(step, nodes - before)) != "usual":
            return self._unusual(step, has_changed=sameness == "changed")
        return step

    def _seen(self, sizes: dict[str, Any], was_recorded: bool) -> Step:
        passes = [(call, _outputs_of(places)) for call, places in self._backward.values()]
        for call, _ in passes:
            call.variant.model.backward_passes += 1
        passes += [(call, ()) for call in self._forward]
        steppers, self._forward, self._backward, self._stepped = tuple(self._stepped), [], {}, []
        unexplained = [one for one in steppers if not one.follows_a_backward_pass(self._models.values())]
        is_hidden = bool(unexplained) or not (passes or steppers)
        if (is_hidden or (was_recorded and self._was_hidden)) and runs_optimised_code():
            is_hidden, passes = True, []  # a count runs compiled code eagerly, and shows calls that other steps hide
        self._was_hidden = is_hidden
        return Step(tuple(passes), steppers, tuple(sizes.items()), is_hidden)

    def _note_models(self, step: Step) -> None:
        """A model that joins the training may be used in ways that its calls do not show."""
        classes = sorted(model.name for model in {call.variant.model for call, _ in step.passes})
        if any(outputs for _, outputs in step.passes) and classes not in self._companies and self.real.can_count:
            self._companies.append(classes)
            if len(self._companies) > 1:
                self.real.check_next()

    def _unusual(self, step: Step, has_changed: bool) -> Step:
        if runs_optimised_code():  # compiling makes nodes too
            return step
        self._odd_steps += 1
        if (has_changed or self._odd_steps > _ODD_BY_CHANCE) and self.real.can_count:
            self._models.clear()  # an attribute may have changed what a model does
            self.real.check_next()
        return step._replace(is_odd=True)

    def load(self, key: Step) -> Load | None:
        step = key._replace(is_odd=False)
        load = self.real.load(step, self._side_loads[step] if step in self._side_loads else self._side_load(step))
        if load is None:
            return None
        if key.is_odd and self.real.agreements <= _ENOUGH_AGREEMENTS:
            self._notes.warn(VARIES)
            load = replace(load, is_estimate=True)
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
        model, inputs = self._models.get(module), Flattened(args, kwargs)
        if model is None or not model.is_current:
            model = self._model_of(module)
        device = (model.parameters or inputs.tensors)[0].device
        if device.type == "meta" and all(tensor.is_meta for tensor in inputs.tensors):
            return
        form = Form(inputs.structure, method, torch.is_grad_enabled(), autocast_precision(), device)
        variant = model.variant(module, form)
        self._running = Call(variant, tuple(inputs.sizes), *amounts_of(inputs.tensors, kwargs))
        self._forward.append(self._running)
        self._padding.see(kwargs.get("attention_mask"))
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

    def expect(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], method: str = "") -> None:
        """A call whose end no hook will see. If it has gradients, its first output gets a backward pass."""
        self.called(module, args, kwargs, method)
        if self._running is not None and torch.is_grad_enabled():
            self._backward[next(self._numbers), -1] = self._running, [0]
        self._running = None

    def _reached(self, number: int, call: Call, place: int, slot: int, gradients: tuple[Any, ...]) -> None:
        self.last_seen = math.inf  # its end is not seen
        if gradients[slot] is not None:
            self._backward.setdefault((number, current_backward()), (call, []))[1].append(
                place if is_usual_backward() else -1
            )

    def stepped(self, optimizer: torch.optim.Optimizer) -> None:
        if not self._counting.is_active:
            self._stepped.append(self._steppers.of(optimizer))

    def _model_of(self, module: nn.Module) -> Model:
        self._models[module] = model = Model(module, self._counting)
        return model

    def _side_load(self, step: Step) -> Load | None:
        loads = [stepper.load for stepper in step.optimizers]
        for call, outputs in step.passes:
            passes = call.variant.passes(call, outputs)
            if passes is None:
                return None
            loads.append(passes.backward if outputs else passes.forward)
        return None if step.is_hidden else total_load(loads)


def _outputs_of(places: list[int]) -> Outputs:
    return UNUSUAL_BACKWARD if -1 in places else tuple(sorted(places))


def _watched_outputs(output: Any) -> Iterable[tuple[int, torch.Tensor]]:
    return enumerate(itertools.islice(tensors_in(output), _MOST_OUTPUTS))

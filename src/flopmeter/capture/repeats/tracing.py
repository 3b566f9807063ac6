"""Follows one real call of a block, forward and backward, and checks that it touches nothing but its own."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import torch

from flopmeter._torch.dispatch import unobserved
from flopmeter.capture.dispatch.count_state import CountState
from flopmeter.capture.repeats.calls import Pass, TracedCall
from flopmeter.capture.repeats.kinds import Block, Decision, Form
from flopmeter.capture.repeats.states import NotRepeatableError, forms_in
from flopmeter.capture.tensors.trees import storage_of, tensors_in


class Given(NamedTuple):
    """What a block is given that is its own: the hidden state, and its layer of any cache. `shared` is the rest."""

    hidden: torch.Tensor
    layer: Any
    shared: list[Any]

    def cached(self) -> list[torch.Tensor]:
        return [] if self.layer is None else [one for one in tensors_in(vars(self.layer)) if one.is_meta]


def begun(count: CountState, ports: list[torch.Tensor]) -> Pass:
    log = count.log
    return Pass(len(count.attribution.sites), len(log or ()), ports=[] if log is None else log.places_of(ports))


class Tracing:
    """It is made just before the call."""

    def __init__(self, block: Block, given: Given, count: CountState, notices: list[Any]) -> None:
        self._given, self._count, self._notices, self._first_notice = given, count, notices, len(notices)
        records = [count.index.by_id[id(part)] for part in block.parts]
        self._call = TracedCall(block, records, begun(count, [given.hidden, *block.weights, *given.cached()]))
        self._call.first_module_call = count.module_calls
        self._ops_elsewhere = _ops_outside(count, self._call)
        self._storages = [weakref.ref(one.untyped_storage()) for one in (given.hidden, *given.cached())]

    def finished(self, result: Any, decisions: list[Decision], earlier: TracedCall | None) -> TracedCall:
        """Raises `NotRepeatableError` if the call cannot stand for others."""
        call, count, given = self._call, self._count, self._given
        with unobserved():
            call.returned, call.cached = forms_in(result), given.layer and forms_in(vars(given.layer))
        outputs, own = list(tensors_in(result)), set(call.records)
        if not outputs or _ops_outside(count, call) != self._ops_elsewhere:
            raise NotRepeatableError
        shared = {id(storage_of(one)) for one in tensors_in(given.shared)}
        if any(id(one.untyped_storage()) in shared for one in outputs):
            raise NotRepeatableError
        if outputs[0].requires_grad != given.hidden.requires_grad or (outputs[0].requires_grad and given.layer):
            raise NotRepeatableError
        call.made = self._made([*outputs, *given.cached()], len(outputs))
        call.recipes = [count.meta_values.recipe_of(one) for one in (*outputs, *given.cached())]
        call.decisions, call.notices = decisions, self._notices[self._first_notice :]
        call.module_calls = count.module_calls - call.first_module_call
        call.sites = [site for site in count.attribution.sites.values() if site.module in own]
        call.choices = {choice: time for choice, time in count.choices.items() if choice.where in own}
        if count.log is not None:
            call.forward.end = len(count.log)
            call.forward.ports += count.log.places_of([*outputs, *given.cached()])
        if outputs[0].requires_grad:
            backward = _Backward(call, count)
            outputs[0].register_hook(backward.begin)
            given.hidden.register_hook(backward.end)
            for further in filter(lambda one: one.requires_grad, outputs[1:]):
                further.register_hook(backward.spoil)
        if earlier is not None and _outcome(earlier) == _outcome(call):
            call.agrees_with = earlier
        return call

    def _made(self, tensors: list[torch.Tensor], outputs: int) -> list[Form | int]:
        """A cache may keep a tensor that it had, and may have written to it. Any other must be new."""
        before = [storage() for storage in self._storages]
        made: list[Form | int] = []
        seen: list[torch.UntypedStorage] = []
        for position, tensor in enumerate(tensors):
            storage = tensor.untyped_storage()
            place = next((place for place, old in enumerate(before) if old is storage), None)
            if any(storage is other for other in seen) or (place is not None and (position < outputs or not place)):
                raise NotRepeatableError
            if position < outputs and not (tensor.is_meta and self._count.meta_values.depends_on_weights(tensor)):
                raise NotRepeatableError  # the run knows its values, which may differ from block to block
            seen.append(storage)
            made.append(Form.of(tensor) if place is None else place - 1)
        return made


class _Backward:
    """The hooks around a traced call's backward. They hold no tensor, so that each is freed when it would be."""

    def __init__(self, call: TracedCall, count: CountState) -> None:
        self._call, self._count, self._ops_elsewhere = call, count, 0

    def begin(self, gradient: torch.Tensor) -> None:
        self._call.backward = begun(self._count, [gradient])
        self._call.backward.gradient = Form.of(gradient)
        self._ops_elsewhere = _ops_outside(self._count, self._call)

    def end(self, gradient: torch.Tensor) -> None:
        """A block that is left out hands back a gradient of the form that it was given, so this one must have too."""
        call, log = self._call, self._count.log
        if call.backward is None or call.backward.gradient != Form.of(gradient):
            self.spoil(gradient)
            return
        call.is_sound_in_backward &= _ops_outside(self._count, call) == self._ops_elsewhere
        call.backward.end = len(log or ())
        if log is not None:
            call.backward.ports += log.places_of([gradient, *(weight.grad for weight in call.block.weights)])

    def spoil(self, gradient: torch.Tensor | None) -> None:
        self._call.is_sound_in_backward &= gradient is None


def _ops_outside(count: CountState, call: TracedCall) -> int:
    own = set(call.records)
    tallies = [site.tally.values() for site in count.attribution.sites.values() if site.module not in own]
    return sum(map(sum, tallies))


def _outcome(call: TracedCall) -> object:
    return call.work_in(call.sites), call.returned, call.cached, call.made, call.decisions

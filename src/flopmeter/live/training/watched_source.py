"""The source of a meter that is given a model, or nothing: it watches the program's own steps."""

from __future__ import annotations

import threading
from typing import Any

import torch
from torch import nn

from flopmeter.analysis.jobs.stalls import StepInputs
from flopmeter.capture.events.closures import ClosureCalls
from flopmeter.capture.events.input_sizes import NO_INPUTS, input_sizes, named_tensors
from flopmeter.capture.events.model_calls import CompiledCall, HiddenHook, ModelCalls, named_by
from flopmeter.capture.events.model_facts import KnownModels, ModelFacts
from flopmeter.capture.watcher import Watcher
from flopmeter.live.sources import Source
from flopmeter.live.training.sampled_ledger import SampledLedger
from flopmeter.live.training.schedule import Level, Schedule
from flopmeter.live.training.steps import ModelCall
from flopmeter.live.windows import Windows


class WatchedSource(Source):
    """Notes each model's calls in every step, and counts products in the steps that the schedule picks."""

    ledger: SampledLedger
    hook: HiddenHook

    def __init__(self, model: nn.Module | None, windows: Windows, overhead: float) -> None:
        self.schedule = Schedule(overhead, windows.pace.steps, windows.pace.longest_seconds)
        self.ledger = SampledLedger(self.schedule, windows.notes)
        self.watcher = Watcher(windows.notes.fault)
        self.models = KnownModels()
        self._backlog = windows.backlog
        self.calls: list[ModelCall] = self._backlog.calls
        self.model_calls = ModelCalls(self, self.calls, windows.marks, windows.notes.fault)
        self.level = Level.UNWATCHED
        self._watch, self.hook = self.watcher.watch, self.model_calls.hook
        self._may_reuse_samples = False  # as a step with several models or with a closure does
        self._marks = windows.marks
        self._catch_up = windows.catch_up
        self._given = None if model is None else self.models.of(model, is_given=True)
        self._named_after: tuple[tuple[bool, bool], ModelFacts] | None = None
        self._updates_when_named = 0
        self.stand_ins: list[ModelCall] = []  # calls of a compiled function that hides the model's
        self._first_compiled: object = None
        self._updates_at_first_call: dict[ModelFacts, int] = {}
        self._closures = ClosureCalls()
        self._has_next_level = False

    @property
    def model(self) -> str:  # type: ignore[override]
        """The given model's name, or that of the model that trains."""
        main = self._main_model()
        return "" if main is None else main.name

    def _main_model(self) -> ModelFacts | None:
        """The model that names the job: the given one, or else the largest that trains."""
        if self._given is not None:
            return self._given
        called, self.ledger.called = self.ledger.called, {}
        ranked = [
            ((has_gradients and model.is_being_trained, has_gradients and model.is_trainable), model)
            for model, has_gradients in called.items()
        ]
        if self._named_after is not None and self._named_after[1].times_updated() != self._updates_when_named:
            ranked.append(self._named_after)  # it still trains, though a short window may have none of its calls
        best = max(ranked, key=lambda one: (one[0], one[1].elements), default=None)
        # A window with nothing but evaluation does not rename the job.
        if best is not None and (self._named_after is None or best[0][1] >= self._named_after[0][1]):
            self._named_after, self._updates_when_named = best, best[1].times_updated()
        return None if self._named_after is None else self._named_after[1]

    @property
    def devices(self) -> tuple[torch.device, ...]:  # type: ignore[override]
        weight = None if self._given is None else self._given.weight()
        return self.ledger.devices or (() if weight is None or weight.is_meta else (weight.device,))

    def set_level(self, level: Level) -> None:
        self.level, self.is_watching, self.is_watching_all_ops = level, bool(level), level is Level.ALL_OPS
        self.model_calls.may_repeat_notes = not level and not self._may_reuse_samples

    def begin(self) -> None:
        thread = threading.get_ident()
        if self.model_calls.thread != thread:
            self.model_calls.thread, self.model_calls.is_shared = thread, False
            self._watch.keep_to(thread)
        if self._has_next_level:
            self._has_next_level = False
        elif (level := self.schedule.next_step()) is not self.level:
            self.set_level(level)
        self.hook.switch_on()
        if self.is_watching:
            if self.is_watching_all_ops:
                self._catch_up()  # this step is not timed, so the earlier ones' time must end here
            self._start_watching()

    @property
    def unwatched_steps_left(self) -> int:
        return 0 if self.is_watching or self._watch.has_seen_other_threads else self.schedule.quiet_steps_left

    def pass_over_a_step(self) -> None:
        self.schedule.pass_over_a_step()

    def end(self, sizes: dict[str, Any]) -> Any:
        self.hook.switch_off()
        if not self._watch.has_seen_other_threads:
            if self.is_watching:
                self.watcher.stop()
            return self.take_step(sizes)
        # Such a thread works between steps too, and that belongs to the next one, as the time does.
        key = self.take_step(sizes)
        self.set_level(self.schedule.next_step())
        self._has_next_level = self._watch.is_between_steps = True
        if self.is_watching:
            self.watcher.start()
        else:
            self.watcher.stop()
        return key

    def overlap(self) -> None:
        if self.model_calls.thread not in (None, threading.get_ident()):
            self.model_calls.thread, self.model_calls.is_shared = None, True
            self.hook.switch_on()  # the hook is away if the first thread is in a call

    def cut(self, sizes: dict[str, Any]) -> Any:
        key = self.take_step(sizes)
        level = self.schedule.next_step()
        # A dispatch mode belongs to one thread, and cannot begin or end in the middle of another's step.
        self.set_level(min(level, Level.PRODUCTS))
        if self.is_watching:
            self.watcher.start()
        else:
            self.watcher.stop()
        return key

    def is_in_a_model(self) -> bool:
        return self.model_calls.is_in_a_call

    def abandon(self) -> None:
        self.pause_watching()
        self.take_step({})

    def close(self) -> None:
        self.abandon()
        self._watch.give_up_its_thread()
        self.model_calls.thread = None

    def pause_watching(self) -> None:
        self.hook.switch_off()
        self.watcher.stop()

    def resume_watching(self) -> None:
        self.hook.switch_on()
        if self.is_watching:
            self._start_watching()

    def resume_watching_between_steps(self) -> None:
        if self._has_next_level and self.is_watching:
            self.watcher.start()

    def _start_watching(self) -> None:
        self._watch.is_between_steps = False
        self.watcher.start()
        if self.is_watching_all_ops:
            self.watcher.start_on_all_ops()

    def take_calls(self, may_be_in_a_closure: bool = False) -> tuple[ModelCall, ...]:
        """The calls since the last step's. All else is forgotten, but for a closure that may be called again."""
        calls = tuple(self.calls)
        del self.calls[: len(calls)]  # another thread may have added one since
        calls = calls or tuple(self.stand_ins)
        self._backlog.take_calls = None
        if self.stand_ins or self._updates_at_first_call:
            self.stand_ins, self._first_compiled, self._updates_at_first_call = [], None, {}
            if not may_be_in_a_closure:
                self._closures.forget()
        return calls

    def key_of(self, calls: tuple[ModelCall, ...], sizes: dict[str, Any], optimizer: int = 0) -> Any:
        return (calls, tuple(sizes.items()), optimizer), None

    def take_step(self, sizes: dict[str, Any], optimizer: int = 0, may_be_in_a_closure: bool = False) -> Any:
        """The ledger's key for all that has been seen since the last one."""
        parts, _ = self.key_of(self.take_calls(may_be_in_a_closure), sizes, optimizer)
        if not self.is_watching:
            return parts, None
        tally = self.watcher.take()
        self.schedule.spend(tally.seconds, tally.is_full)
        return parts, tally

    def inputs_of(self, key: Any) -> StepInputs:
        calls = key[0][0]
        trained = evaluated = 0
        for call in calls:
            if call.has_gradients:
                trained += call.inputs.elements
            else:
                evaluated += call.inputs.elements
        return StepInputs(trained, evaluated)

    def is_model(self, module: nn.Module) -> bool:
        return self.models.of(module) is not None

    def called(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ModelCall | None:
        """Notes a model's call. Returns the note if it can serve for any call of the same shapes."""
        self._backlog.take_calls = self.take_calls
        model, tensors = self.models.of(module), named_tensors(args, kwargs)
        sizes = input_sizes(tensors)
        if model is None or sizes is None:
            return None
        model.has_had_gradients |= model.is_trainable and torch.is_grad_enabled()
        can_bring_samples = self._can_bring_samples(model)
        if not can_bring_samples:  # an optimizer has changed some weights
            self._marks.mark_an_update()
        if self.is_watching:
            self.watcher.look_for_new_ops()
            self.ledger.padding.see(tensors.get("attention_mask"))
            if self.level is Level.ALL_OPS and model.look_for_a_pipeline():
                can_bring_samples = False
        self.calls.append(call := ModelCall(model, torch.is_grad_enabled(), sizes, can_bring_samples))
        return call if can_bring_samples else None

    def _can_bring_samples(self, model: ModelFacts) -> bool:
        """Whether a call may bring new samples. Once one of several models is updated, the others train on the same."""
        before = self._updates_at_first_call
        if model not in before and model.is_trainable:
            before[model] = model.times_updated()
        if model.is_trainable and self._closures.is_a_repeat(model):
            self._hear_every_call()
            return False
        if len(before) < 2:
            return True
        self._hear_every_call()
        return all(known.times_updated() == updates for known, updates in before.items())

    def _hear_every_call(self) -> None:
        self._may_reuse_samples, self.model_calls.may_repeat_notes = True, False

    def returned(self) -> None:
        pass

    def called_compiled(self, call: CompiledCall) -> bool:
        if (stand_in := self.stand_in_for_a_model(call)) is not None:
            self.add_stand_in(call, stand_in)
        return stand_in is not None

    def stand_in_for_a_model(self, call: CompiledCall) -> ModelCall | None:
        """A note for a compiled function's call, as if it were the model's, or None.

        In a step with no other call, the first compiled function that reaches a model or trains stands for it.
        """
        if self.calls or (self.stand_ins and call.function is not self._first_compiled):
            return None
        sizes = input_sizes(named_tensors(call.args, call.kwargs))
        reached = filter(None, map(self.models.of, named_by(call, nn.Module)))
        model = max(reached, key=lambda one: (one.is_trainable, one.elements), default=None)
        if sizes is None or (model is None and (sizes == NO_INPUTS or not torch.is_grad_enabled())):
            return None
        return ModelCall(model, torch.is_grad_enabled(), sizes, True)

    def add_stand_in(self, call: CompiledCall, stand_in: ModelCall) -> None:
        self._backlog.take_calls = self.take_calls
        self._first_compiled = call.function
        self.stand_ins.append(stand_in)
        if self.is_watching:
            self.watcher.look_for_new_ops()
            self.ledger.padding.see(named_tensors(call.args, call.kwargs).get("attention_mask"))

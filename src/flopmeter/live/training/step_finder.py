"""Finds the steps of a program that does not mark them.

A step ends with an optimizer's step. With no optimizer it is a backward pass, and with none of those, a model's call.
Each finding outranks the ones after it, and what were taken for steps before it are forgotten.

The work is entered in turns. A turn is a step, or the part of one that ends with a second optimizer, or evaluation.
A long one is cut into several.
"""

from __future__ import annotations

import functools
import itertools
import math
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from flopmeter.analysis.jobs.phases import Mark
from flopmeter.analysis.jobs.status import FINISHED, Status
from flopmeter.capture.events import backward_passes
from flopmeter.capture.events.model_calls import CompiledCall
from flopmeter.capture.events.updates import follow_updates
from flopmeter.capture.watching.audience import HERE
from flopmeter.core.notes import missed
from flopmeter.live.identity import BACKWARD_STEPS, CALL_STEPS, OPTIMIZER_STEPS, rank, world_size
from flopmeter.live.training.earlier_turns import EarlierTurns
from flopmeter.live.training.schedule import FREE_SECONDS, Level
from flopmeter.live.training.steps import ModelCall, Step
from flopmeter.live.training.usual_updates import UsualUpdates
from flopmeter.live.training.watched_source import WatchedSource
from flopmeter.live.windows import Windows

_MOST_CALLS = 512  # in one turn
_LONGEST_EVALUATION = 5.0  # seconds without a step, after which the work so far is entered
_OUTSIDE_ANY_STEP = missed(
    "Many products ran outside any model's step. Past the budget, that work is not counted: a lower bound."
)
_SAMPLES_LEFT_OUT = (
    "An optimizer stepped after calls with no gradients, which look like evaluation. Their FLOPs count, but tokens and "
    "samples may be too low. State those to a Meter, as meter.step(tokens=, samples=)."
)


class StepFinder(WatchedSource):
    """The source under `flopmeter run`, which finds the steps as well as watching them.

    `on_first_work` is called at the first sign of a step. If it returns False, the process is not metered.
    """

    def __init__(self, windows: Windows, overhead: float, on_first_work: Callable[[], bool]) -> None:
        super().__init__(None, windows, overhead)
        self._windows = windows
        self._takes_part = functools.cache(on_first_work)
        self._lock = threading.RLock()
        self._usual = UsualUpdates(self, windows.backlog, self._lock)
        self._step_is = CALL_STEPS
        self._has_begun = self._has_ended = self._has_entered_a_turn = False
        self._has_backward = False  # in this turn
        self._is_in_a_turn = False  # and not before the first call, or after a step with nothing since
        self._turn_began = self._last_seen = 0.0
        self._optimizers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._numbers = itertools.count(1)
        self._round: set[int] = set()  # the optimizers of this step
        self._rounds = 0
        self._earlier = EarlierTurns(_MOST_CALLS)
        self._optimized: set[int] = set()  # the ids of the weights that this job's optimizers hold
        self._models_before: set[object] = set()
        self.model_calls.follows_training_to_other_threads = True
        self._marks.ends_at_last_mark = True
        self._is_in_backward = False
        self.fault = windows.notes.fault
        windows.outlets.name_as(step=CALL_STEPS, workload="inference")

    def start(self) -> None:
        """Products count from now on, so that none of the first step's is missed."""
        self.set_level(Level.PRODUCTS)
        self.watcher.watch.on_overrun = self._give_up_on_stray_products
        self._watch_next_turn()
        self.hook.switch_on()
        follow_updates(self._usual)
        backward_passes.follow_backward_passes()
        backward_passes.LISTENERS[self] = None

    def stop(self) -> None:
        self._has_ended = True
        follow_updates(None)
        backward_passes.LISTENERS.pop(self, None)
        self.pause_watching()

    def finish(self, ending: Status, stands_for_the_job: bool = False) -> bool:
        """Enters the last turn and closes the sinks. Returns whether the process is reported."""
        with self._lock:
            if not self._has_ended:
                self._end_the_last_turn()
                self.stop()
                self._windows.close(ending, stands_for_the_job)
        return self._windows.presence.has_started

    def meets_other_ranks(self, own_rank: int, ranks: int) -> bool:
        """A job of several ranks holds its devices from here, and may hang or fail before it calls a model.

        Returns whether the process is reported.
        """
        with self._lock, self._windows.notes.catching():
            ranks = ranks if ranks > 0 else world_size()
            if ranks > 1 and not self._windows.presence.has_started:
                own_rank = own_rank if own_rank >= 0 else rank()
                self._windows.outlets.name_as(rank=int(own_rank), world_size=int(ranks))
                self._windows.report_the_start_up()
        return self._windows.presence.has_started

    def end_at_once(self, ending: Status) -> None:
        """Records how the process ends, and leaves its open window as it is, so that the device is not waited for."""
        self._windows.total.end_at_once(ending)

    def write_now(self) -> None:
        """Ends the turn and writes the window, for a process that may be killed at any time or be given more work."""
        with self._lock, self._windows.notes.catching():
            if not self._has_ended:
                self._end_the_last_turn()
                self._windows.outlets.log_sparingly()
                self._windows.flush(Status(FINISHED))

    def _end_the_last_turn(self) -> None:
        """What follows the last call or step is not the models' time."""
        with self._windows.notes.catching():
            has_products = bool(self.is_watching and self.watcher.watch.tally.products)
            if self._has_begun or (has_products and self._takes_part()):
                self._windows.leave_out_the_time_since(self._last_seen)
                if self._is_in_a_turn or self.calls or has_products:
                    self._end_turn(steps=int(self._is_a_whole_step()))

    def _is_a_whole_step(self) -> bool:
        """Whether the turn so far, which no optimizer has ended, makes a step."""
        if self._step_is == CALL_STEPS:
            return self._is_in_a_turn
        return self._step_is == BACKWARD_STEPS and self._has_backward

    # The program's events.

    def called(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ModelCall | None:
        with self._lock:
            call = super().called(module, args, kwargs) if self._before_a_call() else None
        # Any other call may end a turn, so it must always be heard.
        return call if self._step_is == OPTIMIZER_STEPS and torch.is_grad_enabled() else None

    def add_stand_in(self, call: CompiledCall, stand_in: ModelCall) -> None:
        with self._lock:
            if self._before_a_call():
                super().add_stand_in(call, stand_in)

    def _before_a_call(self) -> bool:
        if not self._has_begun and not self._begin():
            return False
        if self._is_a_whole_step():
            self._end_turn(steps=1)
        elif self._is_long_evaluation():
            self._end_turn(steps=0)
        self._enter_turn()
        return True

    def _is_long_evaluation(self) -> bool:
        if len(self.calls) + len(self.stand_ins) > _MOST_CALLS:
            return True
        turn_began = max(self._turn_began, self._backlog.last_ended)
        return not torch.is_grad_enabled() and time.perf_counter() - turn_began > _LONGEST_EVALUATION

    def returned(self) -> None:
        self._last_seen = time.perf_counter()
        if self._step_is == CALL_STEPS:
            self._marks.mark(Mark.RETURNED)
        if self._step_is == CALL_STEPS and not torch.is_grad_enabled():  # no backward pass can follow
            with self._lock:
                if self._is_in_a_turn:
                    self._end_turn(steps=1)

    def backward_starts(self, fills_grads: bool) -> bool:
        # A model may take derivatives as part of its answer, as a force field does.
        if not fills_grads and self.model_calls.is_in_a_call:
            return False
        if self._step_is != OPTIMIZER_STEPS:
            self._before_a_backward_pass()
        self._is_in_backward = True
        return self._marks.mark_a_backward_pass()

    def gradients_computed(self) -> None:
        self._marks.mark(Mark.GRADIENTS_COMPUTED)

    def _before_a_backward_pass(self) -> None:
        with self._lock:
            if not self._has_begun and not self._begin():
                return
            if self._step_is == CALL_STEPS:
                self._steps_are(BACKWARD_STEPS)
            elif self._has_backward and not (self.calls or self.stand_ins):
                self._end_turn(steps=1)  # a program with no modules
            self._has_backward = True
            self._enter_turn()

    def backward_ended(self) -> None:
        self._last_seen = time.perf_counter()
        if self._is_in_backward:
            self._is_in_backward = False
            self._marks.mark(Mark.BACKWARD_ENDED)

    def stepped(self, optimizer: torch.optim.Optimizer) -> None:
        """Ends the turn, since an optimizer has stepped. `UsualUpdates` calls it, and holds the lock."""
        if HERE.is_hidden or not (self._has_begun or self._begin()):  # a hidden step is the compiler's
            return
        if self._step_is != OPTIMIZER_STEPS:
            if self._step_is == BACKWARD_STEPS and not self._has_backward:
                # What followed the last backward pass is no batch of its own.
                self.calls[:] = [call._replace(can_bring_samples=False) for call in self.calls]
            self._steps_are(OPTIMIZER_STEPS)
            self._marks.ends_at_last_mark = False
        self.model_calls.thread = threading.get_ident()
        number, starts_a_step = self._place_in_the_step(optimizer)
        self._last_seen = time.perf_counter()
        self._is_in_a_turn = True
        if not starts_a_step:
            self._marks.mark(Mark.UPDATED)
        self._end_turn(int(starts_a_step), number)

    def _place_in_the_step(self, optimizer: torch.optim.Optimizer) -> tuple[int, bool]:
        """The optimizer's number, and whether it starts a step: it has come round again, or it takes over."""
        models: set[object] = {call.model for call in self.calls}
        number = self._optimizers.get(optimizer)
        is_new_job = False
        if number is None:
            weights = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
            takes_over = not weights.isdisjoint(self._optimized)  # from one that was made for the same weights
            is_new_job = takes_over or (self._rounds > 1 and models.isdisjoint(self._models_before))
            self._optimized = weights if is_new_job else self._optimized | weights
            number = self._optimizers[optimizer] = 1 if is_new_job else next(self._numbers)
            self.models.mark_those_with(weights)
            if is_new_job:  # it takes the first one's number, so that steps of one kind stay so
                self._optimizers = weakref.WeakKeyDictionary({optimizer: number})
                self._numbers = itertools.count(2)
        self._usual.expect(optimizer if self._round == {number} else None, number)
        starts_a_step = number in self._round or not self._round or is_new_job
        if starts_a_step:
            self._round.clear()
            self._rounds += 1
        self._round.add(number)
        self._models_before = models
        return number, starts_a_step

    # Turns.

    def _begin(self) -> bool:
        """The clock starts here. Products before it count as work, in no step and in no rate."""
        if self._has_ended or not self._takes_part():
            self.stop()
            return False
        self._has_begun = True
        self._windows.outlets.name_as(workload="inference")  # until a backward pass shows otherwise
        self._windows.start()
        self._turn_began = time.perf_counter()
        self.set_level(self.schedule.next_step())
        return True

    def _steps_are(self, step: str) -> None:
        if self._has_entered_a_turn:
            self._windows.forget_steps(with_samples=self._step_is == CALL_STEPS)
        self.calls[:0] = self._earlier.take_the_forward_pass()
        self._windows.outlets.name_as(step=step, workload="training")
        self._step_is = step
        self.schedule.number_steps_afresh()

    def _enter_turn(self) -> None:
        self._is_in_a_turn = True
        if self.is_watching:
            self.watcher.watch.most_seconds = math.inf
            if not self.watcher.is_on:
                self.watcher.start()
            if self.is_watching_all_ops:
                self.watcher.start_on_all_ops()

    def take_calls(self, may_be_in_a_closure: bool = False) -> tuple[ModelCall, ...]:
        self._has_backward = self._is_in_a_turn = False
        self._turn_began = time.perf_counter()
        return super().take_calls(may_be_in_a_closure)

    def _end_turn(self, steps: int, optimizer: int = 0) -> None:
        """Enters the turn as so many steps, and chooses how closely to watch the next."""
        self._windows.enter_the_backlog()  # which numbers its steps
        is_timed = self._has_begun and bool(self._is_in_a_turn or self.calls) and not self.is_watching_all_ops
        if self.is_watching:
            self._windows.outlets.name_as(rank=rank())  # the process group may be gone by the last window
        key = self._take_turn(steps, optimizer)
        self._has_entered_a_turn = True
        # The next turn is chosen before the window can end, so that no other thread's product falls between two.
        if steps:
            self.set_level(self.schedule.next_step())
        elif not optimizer:  # ranks may evaluate for different times, so this takes no step's number
            self.set_level(Level.PRODUCTS if self.schedule.spare_seconds > 0 else Level.UNWATCHED)
        self._watch_next_turn()
        self._windows.add(key, is_timed, steps)
        if self._has_ended or self._usual.is_next_step_usual:
            backward_passes.LISTENERS.pop(self, None)
        else:
            backward_passes.LISTENERS[self] = None
        if self.is_watching_all_ops:
            self._start_a_full_turn()

    def _take_turn(self, steps: int, optimizer: int) -> Any:
        """The ledger's key for the turn."""
        parts, tally = self.take_step({}, optimizer, may_be_in_a_closure=not optimizer)
        step = Step(*parts)
        if self._earlier.ends_a_step_taken_for_evaluation(step) and steps:
            self._windows.notes.warn(_SAMPLES_LEFT_OUT)
        if self._step_is == CALL_STEPS:
            self._earlier.keep_as_a_forward_pass(step.calls)
        elif steps or optimizer:
            step = self._earlier.add_to(step)
        else:
            self._earlier.keep_the_samples_of(step.calls)
        if self._earlier.samples is not None:  # the backlog would know nothing of them
            self._usual.expect(None, 0)
        return step, tally

    def _start_a_full_turn(self) -> None:
        """Starts to watch every op.

        Without an optimizer it starts with the next call, which may be long in coming.
        """
        self._catch_up()  # it is not timed, so the last turn's time must end here
        if self._step_is == OPTIMIZER_STEPS:
            self.watcher.start_on_all_ops()

    def _watch_next_turn(self) -> None:
        if self.is_watching:
            self.watcher.watch.most_seconds = max(self.schedule.spare_seconds, FREE_SECONDS)
            self.watcher.start()
        elif self.watcher.is_on:
            self.watcher.stop()

    def _give_up_on_stray_products(self) -> None:
        """Stops watching products that no step would ever end, once they have used the budget up."""
        self.watcher.watch.most_seconds = math.inf
        self.watcher.stop()
        self._windows.notes.warn(_OUTSIDE_ANY_STEP)

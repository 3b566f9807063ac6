"""Finds the steps of a program that does not mark them: from its optimizers, or else from its models' calls."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import nn

from flopmeter.live.identity import CALL_STEPS
from flopmeter.live.watching import WatchedSource
from flopmeter.live.windows import Windows

_MOST_OPEN_PASSES = 512
_CHECKED_CALL = 64  # with no optimizer by this call, there is taken to be none
_LONGEST_EVALUATION = 5.0  # seconds without an optimizer's step, after which the work so far is entered


class FoundSteps(WatchedSource):
    """Each optimizer's step ends a turn. A new step starts when an optimizer comes round again."""

    def __init__(self, windows: Windows) -> None:
        super().__init__(None, windows)
        self._windows = windows
        self._round: weakref.WeakSet[Any] = weakref.WeakSet()
        self._known: weakref.WeakSet[Any] = weakref.WeakSet()
        self._models_before: frozenset[object] = frozenset()
        self._rounds = self._calls = 0
        self._turn_began = 0.0
        self._windows.outlets.name_as(step=CALL_STEPS, workload="inference")

    def called(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], method: str = "") -> None:
        stopwatch = self._windows.stopwatch
        self.calls.look_for_compiler()
        if (
            not self._rounds
            or self.open_passes > _MOST_OPEN_PASSES
            or (not torch.is_grad_enabled() and stopwatch.now() - self._turn_began > _LONGEST_EVALUATION)
        ):
            self._end_turn()
        super().called(module, args, kwargs, method)
        if self.open_passes:
            stopwatch.start()
            self._calls += 1
            if not self._rounds:
                if self._calls == _CHECKED_CALL and torch.is_grad_enabled():
                    self.real.check_next()
                self.record_if_wanted()

    def returned(self, output: Any) -> None:
        super().returned(output)
        if not self._rounds and not torch.is_grad_enabled():  # a count must end inside the block that it began in
            self._end_turn()

    def stepped(self, optimizer: torch.optim.Optimizer) -> None:
        if self.is_counting:
            return
        super().stepped(optimizer)
        self._windows.stopwatch.start()
        is_first = not self._rounds
        if is_first:
            self._windows.forget_steps()
            self._windows.outlets.name_as(step="optimizer", workload="training")
        models = self.open_models
        is_new_job = optimizer not in self._known and self._rounds > 1 and models.isdisjoint(self._models_before)
        starts_round = optimizer in self._round or not self._round or is_new_job
        if starts_round:
            self._round.clear()
            self._rounds += 1
        self._round.add(optimizer)
        self._known.add(optimizer)
        # A later optimizer of the same step trains on the same samples.
        is_timed, step = not self.is_recording, self.take_step({} if starts_round else {"tokens": 0, "samples": 0})
        self._models_before, self._turn_began = models, self._windows.stopwatch.now()
        self._windows.add(step, is_timed, int(starts_round))
        if is_first:
            self.real.check_next()
        if not torch.is_inference_mode_enabled():
            self.record_if_wanted()

    def finish(self) -> None:
        """What follows the last call or step is not the models' time."""
        with self._windows.notes.catching():
            self.calls.stop()
            self._windows.stopwatch.rewind_to(self.last_seen)
            self._end_turn()
        self._windows.close()

    def _end_turn(self) -> None:
        if self.open_passes:
            is_timed = not self.is_recording
            self._turn_began = self._windows.stopwatch.now()
            self._windows.add(self.take_step({}), is_timed, steps=int(not self._rounds))

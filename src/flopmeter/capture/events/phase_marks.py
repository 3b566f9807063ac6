"""Notes the moments at which each step passes from one phase to the next. They are read later, so nothing waits."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Callable
from typing import Any

import torch

from flopmeter._torch import hooks
from flopmeter._torch.collectives import collectives_started
from flopmeter.analysis.jobs.phases import BACKWARD, PHASES, Mark, by_phase
from flopmeter.analysis.jobs.stalls import StepInputs, TimedStep
from flopmeter.capture.events.compilations import compilations
from flopmeter.capture.events.loader_waits import loader_waits
from flopmeter.machine.clock import EventClock, HostClock

_WITH_EVENTS = ("cuda", "xpu")
# Dividing a step takes about 0.3 ms, with the bookkeeping that it brings forward. So past the first steps, short ones
# are divided only this often.
_ALWAYS_DIVIDED, _SECONDS_BETWEEN_DIVIDED = 100, 1.0
_MOST_MARKS = 4096  # in one step
_MOST_WAITING = 2048  # steps
# The steps in which collectives are counted. They are the same on every rank, and after DDP's own first two.
_FIRST_PROBED, _LAST_PROBED = 3, 5
_UPDATED, _BACKWARD_BEGAN = Mark.UPDATED, Mark.BACKWARD_BEGAN  # a plain name is much quicker to look up

# The moment at which a step ended, and by then the compilations begun and the seconds waited for loaders.
StepEnd = tuple[Any, int, float]


class PhaseMarks:
    """The marks of a meter's steps: on the host's clock, or as an accelerator's events.

    `moved_at` is when the program last showed any progress, by the host's clock. `with_collectives` are the phases
    in which every step makes a collective, so that this rank may be waiting for others there. A step that is
    not `is_divided` has only its end marked.
    """

    def __init__(self, now: Callable[[], float]) -> None:
        self.moved_at = now()
        self.with_collectives: tuple[str, ...] = ()
        self.compilations = compilations()
        self.is_full = self._times_the_exchange = False
        self.ends_at_last_mark = False  # for steps that are only known to be over when the next one starts
        self._now, self._host = now, HostClock(now)
        self._clock: Any = self._host
        self._next_clock: Any = self._host
        self._device = torch.device("cpu")
        self._marks: list[tuple[Mark, Any]] = []  # those of the open step
        self._ended: list[tuple[Any, ...]] = []
        self._counts: list[tuple[Mark, int]] | None = None  # of collectives at each mark, in a step that is probed
        self._probed: list[set[str]] = []
        self._steps = self._stops = 0
        self.is_divided = True
        self._next_divided = self._longest_gap = 0  # in steps
        self._chance = random.Random(0)  # so that no cycle in the steps, such as a loader's, falls between the divided
        self._loader_waits = loader_waits()
        self._waited_before = self._loader_waits.seconds
        self._compilations_before = -1  # so that the first step is start-up

    def follow(self, device: torch.device) -> None:
        """Times the steps after the open one on this device."""
        if device != self._device:
            self._device = device
            self._next_clock = EventClock(device) if device.type in _WITH_EVENTS else self._host

    def start_step(self) -> None:
        """Starts a step here, and forgets the open one."""
        self._clock = self._next_clock
        self._marks, self._counts = [(_UPDATED, self._clock.now())], None
        self.moved_at = self._now()

    def start_again(self) -> None:
        """What were taken for steps so far were not, so the open step is the first of its kind."""
        self._compilations_before, self._steps, self._probed = -1, 0, []
        self._next_divided, self.is_divided = 0, True

    @hooks.never_compile
    def mark(self, mark: Mark) -> None:
        self.moved_at = now = self._now()
        marks = self._marks
        if self.is_divided and marks and marks[-1][0] is not mark and not self._stops:
            marks.append((mark, now if self._clock is self._host else self._clock.now()))
            self.is_divided = len(marks) < _MOST_MARKS
            if self._counts is not None:
                self._counts.append((mark, collectives_started()))

    def mark_a_backward_pass(self) -> bool:
        """Marks its start. Returns whether to mark its gradients too, which tells waiting for other ranks apart."""
        self.mark(_BACKWARD_BEGAN)
        return self._times_the_exchange and self.is_divided

    def mark_an_update(self) -> None:
        """A model's weights are found changed. If a backward pass came last, the time since was an optimizer's."""
        if self._marks and self._marks[-1][0] is Mark.BACKWARD_ENDED:
            self.mark(_UPDATED)

    def stop(self) -> None:
        """Leaves the time until `resume` out."""
        self._stops += 1
        if self._stops == 1 and self._marks:
            self._marks.append((Mark.STOPPED, self._clock.now()))

    def resume(self) -> None:
        self._stops -= 1
        if not self._stops and self._marks:
            self._marks.append((Mark.RESUMED, self._clock.now()))

    def ending_now(self) -> StepEnd:
        """Notes that a step ends here."""
        self.moved_at = now = self._now()
        moment = now if self._clock is self._host else self._clock.now()
        return moment, self.compilations.begun, self._loader_waits.seconds

    @property
    def events(self) -> EventClock | None:
        """The clock that times the open step, unless that is the host's."""
        return None if self._clock is self._host else self._clock

    @property
    def undivided_steps_left(self) -> int:
        """How many steps can end before one whose end changes what is marked. `end_step` may be told of those later."""
        return 0 if self.is_divided or self._clock is not self._next_clock else self._next_divided - self._steps - 1

    def end_step(self, end: StepEnd, is_slowed: bool, overlaps: bool, inputs: StepInputs) -> None:
        """Ends the open step, and starts the next at the same moment."""
        marks, clock = self._marks, self._clock
        if not marks:
            return
        moment, compiled, waited_so_far = end
        is_starting, self._compilations_before = compiled != self._compilations_before, compiled
        if self.ends_at_last_mark and marks[-1][0] in (Mark.RETURNED, Mark.BACKWARD_ENDED):
            moment = marks[-1][1]
        else:
            marks.append((_UPDATED, moment))
        self._marks = [(_UPDATED, moment)]
        waited, self._waited_before = waited_so_far - self._waited_before, waited_so_far
        self._ended.append((clock, marks, self.is_divided, (is_starting, is_slowed, overlaps, waited, inputs)))
        self.is_full = len(self._ended) >= _MOST_WAITING
        if clock is not self._next_clock:
            self.start_step()
        self._steps += 1
        self.is_divided = self._steps >= self._next_divided or self.ends_at_last_mark
        if self.is_divided and self._steps >= _ALWAYS_DIVIDED:
            self._next_divided = self._steps + 1 + self._chance.randint(0, self._longest_gap)
        elif self._steps <= _LAST_PROBED:
            self._probe()

    def _probe(self) -> None:
        """Learns which phases of the step that has ended had collectives, and counts them in the next."""
        started = collectives_started()
        if self._counts is not None:
            pairs = itertools.pairwise([*self._counts, (_UPDATED, started)])
            sums = by_phase(_UPDATED, ((mark, count - before) for (_, before), (mark, count) in pairs))
            self._probed.append({phase for phase, count in sums.items() if count})
            self.with_collectives = tuple(phase for phase in PHASES if all(phase in one for one in self._probed))
        self._times_the_exchange = self._steps == _LAST_PROBED and BACKWARD in self.with_collectives
        self._counts = [(_UPDATED, started)] if _FIRST_PROBED <= self._steps + 1 <= _LAST_PROBED else None

    def expect_steps_of(self, seconds: float) -> None:
        """Sets how many steps may go undivided in a row."""
        self._longest_gap = int(2 * _SECONDS_BETWEEN_DIVIDED / seconds) if seconds > 0 else 0

    def take(self) -> list[TimedStep]:
        """The steps that have ended, as far as the device has finished them."""
        steps = []
        for clock, marks, is_divided, facts in self._ended:
            if clock is not self._host and not all(clock.has_passed(moment) for _, moment in reversed(marks)):
                break
            if not is_divided and len(marks) == 2:  # only its start and its end, as most have
                steps.append(TimedStep(clock.seconds_between(marks[0][1], marks[1][1]), None, *facts))
                continue
            gaps = [(mark, clock.seconds_between(a, b)) for (_, a), (mark, b) in itertools.pairwise(marks)]
            phases = by_phase(_UPDATED, gaps)
            seconds = math.fsum(phases.values())
            steps.append(TimedStep(seconds, phases if is_divided else None, *facts))
        del self._ended[: len(steps)]
        self.is_full = False
        return steps

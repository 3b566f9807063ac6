"""Counts a real step where a count on the side cannot be trusted, and carries what it shows to other steps."""

from __future__ import annotations

import collections
import contextlib
import math
import operator
from dataclasses import replace
from typing import NamedTuple

import torch

from flopmeter.api.aside import Outputs
from flopmeter.capture.outermost import runs_optimised_code
from flopmeter.capture.recorder import Recorder
from flopmeter.core.load import Load, total_load
from flopmeter.core.tables import Provenance
from flopmeter.live.faults import Notes
from flopmeter.live.models import Call
from flopmeter.live.optimizers import Stepper
from flopmeter.live.sources import pass_on

UNUSUAL_BACKWARD = (-1,)  # in place of a pass's outputs

_MOST_COUNTED = 12
_MOST_MISSES = 7
_MOST_WAITING = 64
_AGREEMENT = 1e-3
_FIRST_RECHECK, _LONGEST_UNCHECKED = 100, 20_011  # steps; a prime, so as not to keep time with the program
_CHECKED = "A step was counted as it ran, to find any work outside the model. It is left out of the rates."
_UNCHECKED = "Compiled steps are never run eagerly, so any products outside the models' calls make this a lower bound."
_UNTIMED = "A step that is counted as it runs is eager, and is left out of the rates."
_HIDDEN = (
    f"The model's calls cannot be seen, as happens inside a compiled function. {_UNTIMED} The others are estimated "
    "to do the same work, unless meter.step() is given other sizes."
)
_MASKED = "Padding or packing masked {:.1%} of one step's products. A meter counts those as work: an upper bound."
_SCALED = "Steps keep changing, so those unlike any counted one are estimated by the size of their inputs."
VARIES = "Steps with the same shapes do different work, so their figures are estimates."


class Step(NamedTuple):
    """What was seen of one step. A backward pass is its call again, with the outputs that it started from."""

    passes: tuple[tuple[Call, Outputs], ...]
    optimizers: tuple[Stepper, ...]
    sizes: tuple[tuple[str, int], ...]
    is_hidden: bool
    is_odd: bool = False  # it ran other ops than steps of its shapes usually do

    @property
    def elements(self) -> int:
        stated = math.prod(size for _, size in self.sizes if isinstance(size, int) and size > 0)
        return sum(call.elements for call, _ in self.passes) or stated

    @property
    def kind(self) -> tuple[frozenset[object], tuple[Stepper, ...], bool]:
        """Equal for steps that use the same models and optimizers in the same way."""
        is_unusual = any(outputs == UNUSUAL_BACKWARD for _, outputs in self.passes)
        return frozenset(call.variant.model for call, _ in self.passes), self.optimizers, is_unusual


class RealSteps:
    def __init__(self, notes: Notes) -> None:
        self.devices: tuple[torch.device, ...] = ()
        self.model = ""
        self.distrusted: set[object] = set()
        self.agreements = self._misses = 0
        self._notes = notes
        self._samples: dict[Step, collections.deque[Load]] = {}
        self._extra: dict[object, Load] = {}  # by kind: arithmetic outside the model, where it has no products
        self._sides: dict[Step, float] = {}  # the products that a count on the side gave each sampled step
        self._varying: set[object] = set()
        self._waiting: set[Step] = set()
        self._wants_check = False
        self._counts_left = _MOST_COUNTED
        self._gap = self._until_check = _FIRST_RECHECK
        self._recorder: Recorder | None = None
        self._recording = contextlib.ExitStack()

    @property
    def is_recording(self) -> bool:
        return self._recorder is not None

    @property
    def is_wanted(self) -> bool:
        return self._wants_check or (bool(self._waiting) and self._counts_left > 0)

    @property
    def can_count(self) -> bool:
        return self._counts_left > 0

    def note_step(self, step: Step, side: Load | None) -> None:
        """Decides whether steps like this one need a real count."""
        self._until_check -= 1
        if not self._until_check:  # a program can change what it does, with no sign in its shapes
            self._gap = self._until_check = min(4 * self._gap + 1, _LONGEST_UNCHECKED)
            self._wants_check = not runs_optimised_code()
        if (side is None or self.distrusted) and self._counts_left and self._lacks_samples(step, side):
            self._waiting |= {step} if len(self._waiting) < _MOST_WAITING else set()
            self._explain(step)

    def _lacks_samples(self, step: Step, side: Load | None) -> bool:
        """A disagreement may be chance, as with LayerDrop, and a second count shows whether it is."""
        kind = step.kind
        wanted = _MOST_COUNTED if kind in self._varying else 2 if kind in self.distrusted else int(side is None)
        return len(self._samples.get(step, ())) < wanted

    def check_next(self) -> None:
        """Has the next step counted as it runs, unless an eager step would differ from the others."""
        self._wants_check = not runs_optimised_code()
        if not self._wants_check:
            self._notes.add(_UNCHECKED)

    def _explain(self, step: Step) -> None:
        failed = next((call.variant for call, _ in step.passes if call.variant.failure), None)
        if failed is not None:
            self._notes.warn(f"{failed.model.name} does not run without weights ({failed.failure}). {_UNTIMED}", "real")
        elif step.is_hidden:
            self._notes.warn(_HIDDEN, "real")
        elif step.kind[2]:
            self._notes.add(f"A backward pass makes only some gradients, or a graph of its own. {_UNTIMED}")

    def start(self) -> None:
        self._counts_left, self._wants_check = max(self._counts_left - 1, 0), False
        recorder = Recorder()
        self._recording.enter_context(recorder.watching())
        self._recorder = recorder

    def stop(self) -> Recorder | None:
        recorder, self._recorder = self._recorder, None
        self._recording.close()
        return recorder

    def learn(self, recorder: Recorder, step: Step, side: Load | None) -> None:
        tables = recorder.tables(Provenance())
        real, kind = Load.of(tables.rows), step.kind
        self.model, self.devices = tables.provenance.model, tuple(recorder.devices()) if tables.rows else ()
        pass_on(tables, self._notes)
        self._misses = 0 if step in self._waiting else self._misses + 1
        self._waiting = self._waiting - {step} if self._misses < _MOST_MISSES else set()  # it may never come again
        if not tables.rows:  # nothing ran, or a CUDA graph's replay, which another count would not show either
            self._counts_left //= 4
        elif side is not None and _agree(real, side) and kind not in self.distrusted:
            others = (real.flops - real.matmul.needed) - (side.flops - side.matmul.needed)
            self._extra[kind] = Load(max(round(others), 0), max(real.bytes - side.bytes, 0))
            self.agreements += 1
            self._notes.add(_CHECKED)
            if real.matmul.needed < (1 - 10 * _AGREEMENT) * side.matmul.needed:
                self._notes.add(_MASKED.format(1 - real.matmul.needed / side.matmul.needed), "masked")
        else:
            self._add_sample(step, real, side)

    def _add_sample(self, step: Step, real: Load, side: Load | None) -> None:
        if side is None:
            self._explain(step)
        elif step.kind not in self.distrusted:
            share = side.matmul.dense / real.matmul.dense if real.matmul.dense else math.inf
            self._notes.warn(f"The models' own calls came to {share:.1%} of a step's products. {_UNTIMED}", "real")
            self.distrusted.add(step.kind)
            self._counts_left = max(self._counts_left, _MOST_COUNTED // 3)
        if step not in self._samples and len(self._samples) >= _MOST_WAITING:
            del self._samples[next(iter(self._samples))]
        samples = self._samples.setdefault(step, collections.deque(maxlen=_MOST_COUNTED))
        if samples and not _agree(real, samples[-1]):
            self._varying.add(step.kind)
            self.distrusted.add(step.kind)
            self._notes.warn(VARIES)
        samples.append(real)
        self._sides = {other: size for other, size in self._sides.items() if other in self._samples}
        self._sides[step] = 0 if side is None else side.matmul.dense

    def load(self, step: Step, side: Load | None) -> Load | None:
        kind = step.kind
        if side is not None and kind not in self.distrusted:
            return side + self._extra.get(kind, Load())
        if step in self._samples:
            return self._mean(step)
        alike = [other for other in self._samples if other.kind == kind]
        if not alike:
            return None
        if not self.is_wanted:
            self._notes.warn(_SCALED)
        if side is not None and side.matmul.dense and all(self._sides[other] for other in alike):
            nearest = min(alike, key=lambda other: abs(math.log(self._sides[other] / side.matmul.dense)))
            return self._mean(nearest).scaled(side.matmul.dense / self._sides[nearest])
        return self._between(step.elements, alike)

    def _mean(self, step: Step) -> Load:
        samples = self._samples[step]
        if step.kind in self._varying:
            return total_load(samples).scaled(1 / len(samples))
        return replace(samples[-1], is_estimate=step.is_hidden)

    def _between(self, elements: int, counted: list[Step]) -> Load:
        """On the line through the nearest counted steps on either side, or in proportion to the nearest."""
        size = operator.attrgetter("elements")
        below = max((step for step in counted if step.elements <= elements), key=size, default=None)
        above = min((step for step in counted if step.elements > elements), key=size, default=None)
        if below is None or above is None:
            nearest = below or above
            assert nearest is not None
            return self._mean(nearest).scaled(elements / nearest.elements)
        share = (elements - below.elements) / (above.elements - below.elements)
        return self._mean(below).scaled(1 - share) + self._mean(above).scaled(share)


def _agree(one: Load, other: Load) -> bool:
    """In dense FLOPs, which do not depend on padding."""
    return abs(one.matmul.dense - other.matmul.dense) <= _AGREEMENT * one.matmul.dense

"""Counts a real step where a count on the side cannot be trusted, and carries what it shows to other steps."""

from __future__ import annotations

import contextlib
import math
import operator
from dataclasses import replace
from typing import NamedTuple

import torch

from flopmeter.api.aside import Outputs
from flopmeter.capture.outermost import runs_optimised_code
from flopmeter.capture.recorder import Recorder
from flopmeter.core.load import Load
from flopmeter.core.tables import Provenance
from flopmeter.live.faults import Notes
from flopmeter.live.models import Call
from flopmeter.live.sources import pass_on

_MOST_COUNTED = 8
_MOST_WAITING = 64
_AGREEMENT = 1e-3
_CHECKED = "One step was counted as it ran, to find any work outside the model. It is left out of the rates."
_UNCHECKED = "Compiled steps are never run eagerly, so work outside the models' calls and the optimizers is left out."
_UNTIMED = "A step that is counted as it runs is eager, and is left out of the rates."
_HIDDEN = (
    "The model's calls cannot be seen, as happens inside a compiled function. {} Steps are taken to do the same "
    "work unless meter.step() is given other sizes. Compile the model itself, and every step is counted exactly."
)
_MASKED = "Padding or packing masked {:.1%} of one step's products. A meter counts those as work."
_SCALED = "Steps keep changing, so those unlike any counted one are estimated by the size of their inputs."


class Step(NamedTuple):
    """What was seen of one step. A backward pass is its call again, with the outputs that it started from."""

    passes: tuple[tuple[Call, Outputs], ...]
    optimizers: tuple[int, ...]
    sizes: tuple[tuple[str, int], ...]
    is_hidden: bool

    @property
    def elements(self) -> int:
        stated = math.prod(size for _, size in self.sizes if isinstance(size, int) and size > 0)
        return sum(call.elements for call, _ in self.passes) or stated

    @property
    def kind(self) -> tuple[frozenset[object], tuple[int, ...]]:
        """Equal for steps that call the same models and optimizers."""
        return frozenset(call.variant.model for call, _ in self.passes), self.optimizers


class RealSteps:
    def __init__(self, notes: Notes) -> None:
        self.devices: tuple[torch.device, ...] = ()
        self.model = ""
        self._notes = notes
        self._counted: dict[Step, Load] = {}
        self._extra: dict[object, Load] = {}  # by kind: arithmetic outside the model, where it has no products
        self.distrusted: set[object] = set()
        self._waiting: set[Step] = set()
        self._wants_check = False
        self._counts_left = _MOST_COUNTED
        self._recorder: Recorder | None = None
        self._recording = contextlib.ExitStack()

    @property
    def is_recording(self) -> bool:
        return self._recorder is not None

    @property
    def is_wanted(self) -> bool:
        return self._wants_check or (bool(self._waiting) and self._counts_left > 0)

    def note_step(self, step: Step, side: Load | None) -> None:
        """Decides whether steps like this one need a real count."""
        if step in self._counted or len(self._waiting) >= _MOST_WAITING or not self._counts_left:
            return
        if side is None or step.kind in self.distrusted:
            self._waiting.add(step)
            self._explain(step)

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
            self._notes.warn(_HIDDEN.format(_UNTIMED), "real")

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
        real = Load.of(tables.rows)
        self.model, self.devices = tables.provenance.model, tuple(recorder.devices()) if tables.rows else ()
        pass_on(tables, self._notes)
        if not tables.rows:  # nothing ran, or a CUDA graph's replay, which another count would not show either
            self._counts_left //= 4
            return
        # Dense FLOPs do not depend on padding, which a count on the side takes for work.
        if side is not None and abs(real.matmul.dense - side.matmul.dense) <= _AGREEMENT * real.matmul.dense:
            others = (real.flops - real.matmul.needed) - (side.flops - side.matmul.needed)
            self._extra[step.kind] = Load(max(round(others), 0), max(real.bytes - side.bytes, 0))
            self._notes.add(_CHECKED)
            if real.matmul.needed < (1 - 10 * _AGREEMENT) * side.matmul.needed:
                self._notes.add(_MASKED.format(1 - real.matmul.needed / side.matmul.needed))
            return
        if side is not None:
            share = side.matmul.dense / real.matmul.dense if real.matmul.dense else math.inf
            self._notes.warn(f"The model's own calls are {share:.1%} of a step's products. {_UNTIMED}", "real")
            self.distrusted.add(step.kind)
        else:
            self._explain(step)
        self._counted[step] = real
        self._waiting.discard(step)

    def load(self, step: Step, side: Load | None) -> Load | None:
        if step in self._counted:
            return self._counted[step]
        if side is not None and step.kind not in self.distrusted:
            return side + self._extra.get(step.kind, Load())
        alike = [other for other in self._counted if other.kind == step.kind]
        if not alike:
            return None
        if not self.is_wanted:
            self._notes.warn(_SCALED)
        return self._between(step.elements, alike)

    def _between(self, elements: int, counted: list[Step]) -> Load:
        """On the line through the nearest counted steps on either side, or in proportion to the nearest."""
        size = operator.attrgetter("elements")
        below = max((step for step in counted if step.elements <= elements), key=size, default=None)
        above = min((step for step in counted if step.elements > elements), key=size, default=None)
        if below is None or above is None:
            nearest = below or above
            assert nearest is not None
            return self._counted[nearest].scaled(elements / nearest.elements)
        share = (elements - below.elements) / (above.elements - below.elements)
        return replace(self._counted[below].scaled(1 - share) + self._counted[above].scaled(share), is_estimate=True)

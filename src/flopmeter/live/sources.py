"""Where a meter learns a step's work from: a report, a formula, or by watching."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import torch

from flopmeter.analysis.jobs.stalls import StepInputs
from flopmeter.analysis.step_work import StepWork
from flopmeter.capture.events.model_calls import HiddenHook
from flopmeter.core.errors import InputError
from flopmeter.core.notes import with_effects
from flopmeter.core.tables import Tables
from flopmeter.core.units import whole_size
from flopmeter.live.ledger import KeyedLedger, Ledger
from flopmeter.live.note_log import NoteLog
from flopmeter.results.report import Report

_UNKNOWN_INPUTS = StepInputs()
_STATED = ("tokens", "samples")
_MOST_REMEMBERED = 4096


class Source:
    """Tells a meter each step's work. It gives the step a key, which its ledger turns into work."""

    ledger: Ledger
    model = ""
    hook: HiddenHook | None = None  # it is on during steps
    devices: tuple[torch.device, ...] = ()  # as far as they are known
    is_watching = False  # this step's products are counted
    is_watching_all_ops = False  # every op of this step is watched, so it is not timed

    def check(self, sizes: dict[str, Any]) -> None:
        """Raises for sizes that can never work."""

    def begin(self) -> None:
        pass

    def end(self, sizes: dict[str, Any]) -> Hashable:
        return self.key_of((), sizes)

    @property
    def unwatched_steps_left(self) -> float:
        """How many of the next steps need nothing of it but `hook`, and so can do without `begin` and `end`."""
        return math.inf

    def pass_over_a_step(self) -> None:
        """One of those has been taken."""

    def key_of(self, calls: tuple[Any, ...], sizes: dict[str, Any], optimizer: int = 0) -> Hashable:
        """The key of a step that was not watched."""
        return tuple(sizes.items())

    def overlap(self) -> None:
        """Another step has begun, in another thread or task, while one is open."""

    def cut(self, sizes: dict[str, Any]) -> Hashable:
        """Ends one of several open steps."""
        return self.end(sizes)

    def inputs_of(self, key: Any) -> StepInputs:
        """How much input the step with this key had, if that is known."""
        return _UNKNOWN_INPUTS

    def is_in_a_model(self) -> bool:
        return False

    def abandon(self) -> None:
        """The step raised."""

    def close(self) -> None:
        pass

    def pause_watching(self) -> None:
        """The meter is paused."""

    def resume_watching(self) -> None:
        """The pause has ended inside a step."""

    def resume_watching_between_steps(self) -> None:
        pass


class StatedSource(Source):
    """The source of a meter that is given a report for every step, or a function from a step's sizes to one."""

    def __init__(self, stated: Report | Callable[..., Report], notes: NoteLog, names: tuple[str, ...] | None) -> None:
        self._stated = stated
        self._notes = notes
        self._names = names
        self._known_work: dict[Hashable, StepWork | None] = {}
        self.ledger = KeyedLedger(self.work_of, notes)

    def check(self, sizes: dict[str, Any]) -> None:
        if self._names is not None and self._own(sizes).keys() != set(self._names):
            wanted = ", ".join(f"{name}=..." for name in self._names)
            raise InputError(f"This meter's formula needs meter.step({wanted}), not {', '.join(sizes) or 'no sizes'}.")

    def work_of(self, key: Any) -> StepWork | None:
        """The work of a step with these sizes, or None if that has failed before."""
        if key not in self._known_work:
            if len(self._known_work) >= _MOST_REMEMBERED:
                self._known_work.clear()
            self._known_work[key] = None  # stays so if this raises
            sizes = dict(key)
            report = self._stated if isinstance(self._stated, Report) else self._stated(**self._own(sizes))
            if not isinstance(report, Report):
                raise InputError(f"The meter's function returned a {type(report).__name__}. It must return a report.")
            rows = report.coarse_rows
            self._notes.pass_on(Tables(rows).unknown(), with_effects(report.notes, report.note_effects))
            if not self.model:
                self.model, place = report.provenance.model, report.provenance.device
                self.devices = (torch.device(place),) if place == "mps:0" else ()  # which has no sign of being in use
            self._known_work[key] = with_stated_amounts(StepWork.of(rows, report.figures.get("tokens", 0)), sizes)
        return self._known_work[key]

    def _own(self, sizes: dict[str, Any]) -> dict[str, Any]:
        return {name: size for name, size in sizes.items() if name in (self._names or ()) or name not in _STATED}


def with_stated_amounts(work: StepWork, sizes: dict[str, Any]) -> StepWork:
    """Takes a step's tokens and samples from the sizes given to `meter.step`.

    `tokens=` and `samples=` say so outright. Otherwise `batch` is the samples, and `batch` × `seq` the tokens.
    """
    given = {name: whole_size(name, sizes[name], least=0) for name in (*_STATED, "batch", "seq") if name in sizes}
    tokens = work.tokens or given.get("batch", 1) * given.get("seq", 0)
    samples = work.samples or given.get("batch", 0)
    return replace(work, tokens=given.get("tokens", tokens), samples=given.get("samples", samples))

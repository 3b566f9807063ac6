"""Adds up steps of which only some were watched. An unwatched one costs a look-up, and is estimated later."""

from __future__ import annotations

import time
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch

from flopmeter.analysis.reading import Reading
from flopmeter.analysis.step_work import StepWork
from flopmeter.analysis.utilisation import Products
from flopmeter.capture.events.model_facts import ModelFacts
from flopmeter.capture.watching.tally import StepSums, StepTally
from flopmeter.core.notes import Effect, Note, missed
from flopmeter.core.units import format_share
from flopmeter.live.ledger import Entered
from flopmeter.live.note_log import NoteLog
from flopmeter.live.padding import Padding
from flopmeter.live.sources import with_stated_amounts
from flopmeter.live.training.estimates import Estimates
from flopmeter.live.training.samples import SampleCount
from flopmeter.live.training.schedule import Schedule
from flopmeter.live.training.steps import Step

_MOST_WAITING = 512
_LEAST_DEVICE_SHARE = 0.01  # a stray product does not make a device one of the job's
_ERROR_THAT_MATTERS = 0.05
_FAR_OFF = (
    "Steps vary in their work, and only a sample is watched: the total so far may be off by {}. That shrinks as the "
    "run goes on. A higher overhead watches more steps, and 1 watches all."
)
_NO_OTHER_WORK = missed("No step could be watched op by op, so flops has the products alone, and is a lower bound.")


@dataclass
class StepBlock:
    """A watched step, and the unwatched ones after it. Those are counted by their step and their number of steps."""

    watched: tuple[Step, StepTally, int, bool] | None  # with its number of steps, and whether it was timed
    unwatched: dict[tuple[Any, int], list[int]] = field(default_factory=dict)


class WorkSums:
    """A `StepWork` that is added to in place, which is several times as quick."""

    def __init__(self) -> None:
        self.products: dict[str, list[float]] = {}
        self.other_flops = self.bytes = self.tokens = self.samples = 0

    def add(self, products: dict[str, Products], factor: float, amounts: tuple[int, ...], times: int) -> None:
        """Adds a step that is `factor` times these products, so many `times`.

        `amounts` are the other FLOPs, the bytes, the tokens and the samples.
        """
        for precision, flops in products.items():
            sums = self.products.setdefault(precision, [0, 0, 0])
            for place, part in enumerate(flops):
                sums[place] += round(part * times if factor == 1 else part * factor * times)
        other_flops, moved, tokens, samples = amounts
        self.other_flops += other_flops * times
        self.bytes += moved * times
        self.tokens += tokens * times
        self.samples += samples * times

    def as_work(self) -> StepWork:
        products = {precision: Products(*sums) for precision, sums in self.products.items()}
        flops = self.other_flops + int(sum(flops.needed for flops in products.values()))
        return StepWork(flops, self.bytes, products, self.tokens, self.samples)


class SampledLedger:
    """The ledger of a meter that watches some steps and estimates the others.

    Its key for a step is the step's parts, and its tally if it was watched.
    """

    def __init__(self, schedule: Schedule, notes: NoteLog) -> None:
        self.padding = Padding()
        self.called: dict[ModelFacts, bool] = {}  # since this was last cleared, and whether with gradients
        self._schedule, self._notes = schedule, notes
        self._estimates = Estimates()
        self._blocks = [StepBlock(None)]
        self._flops_by_device: dict[torch.device, int] = {}
        self._padding_share = 0.0
        self._latest: tuple[Any, int] | None = None  # an unwatched step, whose count is in `_repeats`
        self._repeats = [0]
        self.is_full = self._is_last_timed = False
        self._variance_taken = self._all_products = 0.0
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._timed, self._untimed, self._seconds = WorkSums(), WorkSums(), 0.0
        self._steps = self._timed_steps = self._estimated = self._uncounted = self._unread_masks = 0

    @property
    def devices(self) -> tuple[torch.device, ...]:
        """Where the products have run. The CPU is among them only if it is alone."""
        accelerators = {device: flops for device, flops in self._flops_by_device.items() if device.type != "cpu"}
        least = _LEAST_DEVICE_SHARE * max(accelerators.values(), default=0)
        return tuple(device for device, flops in accelerators.items() if flops >= least) or (*self._flops_by_device,)

    def add(self, key: Any, seconds: float | None, steps: int = 1) -> None:
        parts, tally = key
        self._is_last_timed = seconds is not None
        self._seconds += seconds or 0.0
        if tally is None:
            if (parts, steps) != self._latest:  # the same calls are the same objects, so this is quicker than a hash
                self._latest = parts, steps
                self._repeats = self._blocks[-1].unwatched.setdefault(self._latest, [0])
            self._repeats[0] += 1
            return
        self._latest = None
        step = Step(*parts)
        self._blocks.append(StepBlock((step, tally, steps, seconds is not None)))
        self.is_full = len(self._blocks) > _MOST_WAITING
        # Steps are entered in order. One that is not ready waits for a later step, or for the window's end.
        if not tally.is_full and all(_is_ready(block, seconds or 0.0) for block in self._blocks):
            self._settle()

    def lengthen_last(self, seconds: float) -> None:
        if self._is_last_timed:
            self._seconds += seconds

    def take(self) -> Entered:
        """The device has been waited for."""
        self._settle()
        masked, padding = self.padding.take()
        if masked:
            self._padding_share = padding / masked
        counts = Reading(
            steps=self._steps,
            timed_steps=self._timed_steps,
            estimated_steps=self._estimated,
            uncounted_steps=self._uncounted,
            masked_tokens=masked + self._unread_masks,
            padding_tokens=padding + round(self._unread_masks * self._padding_share),
            matmul_variance=self._estimates.variance - self._variance_taken,
        )
        timed = self._timed.as_work()
        entered = Entered(counts, timed + self._untimed.as_work(), timed, self._seconds)
        self._variance_taken = self._estimates.variance
        self._start_afresh()
        self._all_products += entered.whole.matmul.needed
        self._warn_if_far_off()
        return entered

    def _warn_if_far_off(self) -> None:
        def error(variance: float) -> float:
            return Reading(matmul_flops=int(self._all_products), matmul_variance=variance).error or 0

        if error(self._estimates.variance_with_a_cause) > _ERROR_THAT_MATTERS:
            far_off = _FAR_OFF.format(format_share(error(self._estimates.variance)))
            self._notes.warn(Note(far_off, Effect.ESTIMATE), topic="error")

    def _settle(self) -> None:
        """Enters the steps that are waiting, in order, so that each estimate rests on the watched steps before it."""
        start = time.perf_counter()
        blocks, self._blocks, self._latest, self.is_full = self._blocks, [StepBlock(None)], None, False
        has_a_full_step = False
        for block in blocks:
            if block.watched is not None:
                has_a_full_step |= block.watched[1].is_full
                with self._notes.catching():
                    self._enter_watched(*block.watched)
            for (parts, steps), (times,) in block.unwatched.items():
                self._enter_unwatched(Step(*parts), steps, times)
        if not has_a_full_step and len(blocks) > 1:
            self._schedule.spend(time.perf_counter() - start)

    def _enter_watched(self, step: Step, tally: StepTally, steps: int, is_timed: bool) -> None:
        """Enters a watched step, and learns from it."""
        self._steps += steps
        self._uncounted += steps  # until it is known that nothing below raises
        sums, kind = tally.sums(), step.kind
        self._note(sums)
        if step.calls or steps or step.optimizer:  # not the odd products before the first step or after the last
            if sums.other is None and not self._estimates.knows_other_work_of(kind):
                self._schedule.watch_all_ops_soon()
            self._estimates.learn(kind, step.features(), sums.products, sums.other)
        self._enter(step, kind, sums.products, 1, steps, 1, is_timed)
        self._uncounted -= steps

    def _enter_unwatched(self, step: Step, steps: int, times: int) -> None:
        """Enters some equal steps that were not watched, by an estimate."""
        self._steps += steps * times
        self._unread_masks += step.tokens_with_a_mask * times
        kind = step.kind
        estimate = self._estimates.estimate(kind, step.features(), times)
        if estimate is None:
            self._uncounted += steps * times
        else:
            self._estimated += steps * times
            self._enter(step, kind, estimate.products, estimate.factor, steps, times, is_timed=True)

    def _enter(
        self,
        step: Step,
        kind: Hashable,
        products: dict[str, Products],
        factor: float,
        steps: int,
        times: int,
        is_timed: bool,
    ) -> None:
        """Adds the products of `times` equal steps to the sums, with their other work, tokens and samples."""
        other = self._estimates.other_work(kind, factor * sum([flops.needed for flops in products.values()]))
        if other is None and steps:
            self._notes.add(_NO_OTHER_WORK)
        amounts = self._amounts_of(step) if steps else (0, 0)  # the rest of a step trains on the same samples
        (self._timed if is_timed else self._untimed).add(products, factor, (*(other or (0, 0)), *amounts), times)
        if is_timed:
            self._timed_steps += steps * times
        for model, has_gradients, _, _ in step.calls:
            if model is not None:
                self.called[model] = has_gradients or self.called.get(model, False)

    def _amounts_of(self, step: Step) -> tuple[int, int]:
        tokens, samples = step.tokens_and_samples or SampleCount(step.calls).tokens_and_samples()
        if step.sizes:
            with self._notes.catching():
                stated = with_stated_amounts(StepWork(tokens=tokens, samples=samples), dict(step.sizes))
                return stated.tokens, stated.samples
        return tokens, samples

    def _note(self, sums: StepSums) -> None:
        self._notes.pass_on(sums.unknown_ops, sums.notes)
        for device, flops in sums.flops_by_device.items():
            self._flops_by_device[device] = self._flops_by_device.get(device, 0) + flops


def _is_ready(block: StepBlock, seconds: float) -> bool:
    """Whether it can be entered now, with no wait for a device, after up to `seconds` of getting it ready."""
    if block.watched is None:
        return True
    step, tally, _, _ = block.watched
    return not any(isinstance(size, torch.Tensor) for _, size in step.sizes) and tally.get_ready(seconds / 2)

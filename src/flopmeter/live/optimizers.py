"""The optimizers that a program steps: what a step costs, and whether the meter saw its gradients being made."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from flopmeter.api.aside import optimizer_load
from flopmeter.core.load import Load
from flopmeter.live.models import IS_TRAINABLE, Counting, Model

_UNSEEN_SHARE = 0.01  # a lone temperature or scale may well belong to no model
_NO_COUNT_ASIDE = (
    "The optimizer {} cannot be counted on the side. If it skips the steps that are counted as they run, "
    "its work is missed, and the figures are lower bounds."
)


@dataclass(eq=False)
class Stepper:
    """An optimizer, for as long as the same number of its parameters train. `trained` has the larger ones' ids."""

    trainable: int
    trained: frozenset[int]
    load: Load = field(default_factory=Load)
    owners: list[Model] = field(default_factory=list)
    backward_passes: int = 0

    def follows_a_backward_pass(self, models: Iterable[Model]) -> bool:
        """Of a model that holds its weights, since this was last asked."""
        if not self._has_new_passes():
            self.owners = [model for model in models if not self.trained.isdisjoint(map(id, model.parameters))]
            return self._has_new_passes() or not self.trained
        return True

    def _has_new_passes(self) -> bool:
        before, self.backward_passes = self.backward_passes, sum([model.backward_passes for model in self.owners])
        return self.backward_passes not in (before, 0)


class Steppers:
    def __init__(self, counting: Counting) -> None:
        self._counting = counting
        self._known: weakref.WeakKeyDictionary[Any, Stepper] = weakref.WeakKeyDictionary()

    def of(self, optimizer: torch.optim.Optimizer) -> Stepper:
        trainable = sum([sum(map(IS_TRAINABLE, group["params"])) for group in optimizer.param_groups])
        stepper = self._known.get(optimizer)
        if stepper is None or stepper.trainable != trainable:
            trained = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
            least = _UNSEEN_SHARE * max((parameter.numel() for parameter in trained), default=0)
            self._known[optimizer] = stepper = Stepper(
                trainable, frozenset(id(p) for p in trained if p.numel() > least)
            )
            load = None
            with self._counting.off_the_clock(), contextlib.suppress(Exception):  # a real count may still show it
                load = optimizer_load(optimizer)
            if load is None:
                self._counting.notes.add(_NO_COUNT_ASIDE.format(type(optimizer).__name__))
            else:
                stepper.load = load
        return stepper

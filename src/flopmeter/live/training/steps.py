"""What is noted of every step, watched or not, and what follows from it: its kind and its size."""

from __future__ import annotations

import math
import numbers
from collections.abc import Hashable
from typing import Any, NamedTuple

from flopmeter.capture.events.input_sizes import InputSizes
from flopmeter.capture.events.model_facts import ModelFacts

_FORWARD_SHARE = 1 / 3  # of a training call's work


class ModelCall(NamedTuple):
    """An outermost call. `model` is None for a compiled function whose model is not known.

    `can_bring_samples` is False if the call reuses the step's samples, or is a pipeline's trial for shapes.
    """

    model: ModelFacts | None
    has_gradients: bool
    inputs: InputSizes
    can_bring_samples: bool


class Features(NamedTuple):
    """Sums over a step's calls that its work may be linear in. Work is first taken to be proportional to `size`.

    `size`, `calls`, `length` and `pairs` weigh each call by its model's parameters.
    """

    one: float  # the fit's constant
    size: float  # all the inputs' elements
    calls: float
    length: float  # the main input's elements
    pairs: float  # those within each of its rows, as attention has
    stated: float  # from the sizes given to `meter.step`


class Step(NamedTuple):
    """What is known of a step without watching it: its models' calls.

    `sizes` are those given to `meter.step`. `optimizer` is a number for the one that ended it, if that is known.
    A step that is entered in parts has the `tokens_and_samples` of them all in its last one.
    """

    calls: tuple[ModelCall, ...]
    sizes: tuple[tuple[str, Any], ...]
    optimizer: int
    tokens_and_samples: tuple[int, int] | None = None

    @property
    def kind(self) -> Hashable:
        """Equal for steps that use the same models and optimizer in the same way, whatever their sizes."""
        return frozenset([(call.model, call.has_gradients) for call in self.calls]), self.optimizer

    def features(self) -> Features:
        """The sums by which this step's work is estimated."""
        given = {name: float(size) for name, size in self.sizes if isinstance(size, numbers.Real) and float(size) > 0}
        stated = given.get("tokens") or math.prod(given.values())
        if not self.calls:
            rows = given.get("batch") or given.get("samples") or 1
            return Features(1, stated, 0, 0, stated**2 / rows, stated)
        size = calls = length = pairs = 0.0
        for model, has_gradients, inputs, _ in self.calls:
            weight = max(model.elements if model else 1, 1) * (1 if has_gradients else _FORWARD_SHARE)
            main = math.prod(inputs.shape)
            size += weight * max(inputs.elements, 1)
            calls += weight
            length += weight * main
            pairs += weight * main * math.prod(inputs.shape[1:])
        return Features(1, size, calls, length, pairs, stated)

    @property
    def tokens_with_a_mask(self) -> int:
        return sum([call.inputs.masked for call in self.calls])

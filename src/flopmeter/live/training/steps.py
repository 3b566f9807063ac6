"""What is noted of every step, watched or not, and what follows from it: its kind, its size and its samples."""

from __future__ import annotations

import math
import numbers
from collections.abc import Hashable
from typing import Any, NamedTuple

from flopmeter.capture.events.input_sizes import InputSizes
from flopmeter.capture.events.model_facts import ModelFacts

_FORWARD_SHARE = 1 / 3  # of a training call's work
_MINOR = 0.01  # of the largest model's weights; a smaller one may be a helper, such as a table of positions


class ModelCall(NamedTuple):
    """An outermost call. `model` is None for a compiled function whose model is not known.

    `can_bring_samples` is False if the call reuses the step's samples, or is a pipeline's trial for shapes.
    """

    model: ModelFacts | None
    has_gradients: bool
    inputs: InputSizes
    can_bring_samples: bool

    @property
    def trains(self) -> bool:
        return self.has_gradients and (self.model is None or self.model.has_had_gradients)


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
    """

    calls: tuple[ModelCall, ...]
    sizes: tuple[tuple[str, Any], ...]
    optimizer: int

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

    def tokens_and_samples(self) -> tuple[int, int]:
        """The step's tokens and samples, each counted once.

        Each model that the data passes through sees all of it, and some see it twice. So this takes the smallest
        count among the models.
        """
        by_model: dict[ModelFacts | None, list[ModelCall]] = {}
        for call in self.calls:
            if call.can_bring_samples and (call.model is None or call.model.takes_new_samples):
                by_model.setdefault(call.model, []).append(call)
        largest = max((model.elements for model in by_model if model), default=0)
        amounts = {
            model: _amounts_in(calls)
            for model, calls in by_model.items()
            if model is None or model.elements >= _MINOR * largest or (model.is_trainable and _is_on_batches(calls))
        }
        # A frozen model may be run on anything. Its count is used only if no trained model gives one.
        trained = [amount for model, amount in amounts.items() if model is None or model.has_had_gradients]
        tokens, samples = _least(trained)
        fallback_tokens, fallback_samples = _least(list(amounts.values()))
        return tokens or fallback_tokens, samples or fallback_samples

    @property
    def tokens_with_a_mask(self) -> int:
        return sum([call.inputs.masked for call in self.calls])


def _least(amounts: list[tuple[int, int]]) -> tuple[int, int]:
    least_tokens = min((tokens for tokens, _ in amounts if tokens), default=0)
    return least_tokens, min((samples for _, samples in amounts if samples), default=0)


def _is_on_batches(calls: list[ModelCall]) -> bool:
    """Whether these calls are on batches.

    A batch has rows. A table of positions or queries is called on one axis, or on a batch of one.
    """
    return all(len(call.inputs.shape) > 1 and call.inputs.shape[0] > 1 for call in calls)


def _amounts_in(calls: list[ModelCall]) -> tuple[int, int]:
    """The tokens and samples of one model's calls. If any call has gradients, only those calls count."""
    inputs = [call.inputs for call in calls if call.has_gradients] or [call.inputs for call in calls]
    tokens = sum(math.prod(one.shape) for one in inputs if one.is_tokens)
    return tokens, sum(one.shape[0] if one.shape else int(one.elements > 0) for one in inputs)

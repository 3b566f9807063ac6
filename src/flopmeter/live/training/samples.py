"""Counts the tokens and samples of a step once each, however many models they pass through."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

from flopmeter.capture.events.model_facts import ModelFacts
from flopmeter.live.training.steps import ModelCall

_MINOR = 0.01  # of the largest model's weights; a smaller one may be a helper, such as a table of positions


@dataclass
class _Seen:
    """What one model was called on. If any call has gradients, only those calls count."""

    tokens: int = 0
    samples: int = 0
    has_gradients: bool = False
    is_on_batches: bool = True

    def add(self, call: ModelCall) -> None:
        shape = call.inputs.shape
        # A batch has rows. A table of positions or queries is called on one axis, or on a batch of one.
        self.is_on_batches = self.is_on_batches and len(shape) > 1 and shape[0] > 1
        if call.has_gradients and not self.has_gradients:
            self.tokens, self.samples, self.has_gradients = 0, 0, True
        if call.has_gradients == self.has_gradients:
            self.tokens += math.prod(shape) if call.inputs.is_tokens else 0
            self.samples += shape[0] if shape else int(call.inputs.elements > 0)


class SampleCount:
    """The tokens and samples in a step's calls. A long step's calls may be added in parts, and none is kept."""

    def __init__(self, calls: Iterable[ModelCall] = ()) -> None:
        self._by_model: dict[ModelFacts | None, _Seen] = {}
        self.add(calls)

    def add(self, calls: Iterable[ModelCall]) -> None:
        for call in calls:
            if call.can_bring_samples and (call.model is None or call.model.takes_new_samples):
                self._by_model.setdefault(call.model, _Seen()).add(call)

    def tokens_and_samples(self) -> tuple[int, int]:
        """The smallest counts among the models: each one sees all of the data, and some see it twice."""
        largest = max((model.elements for model in self._by_model if model), default=0)
        main = {
            model: seen
            for model, seen in self._by_model.items()
            if model is None or model.elements >= _MINOR * largest or (model.is_trainable and seen.is_on_batches)
        }
        # A frozen model may be run on anything. Its count is used only if no trained model gives one.
        tokens, samples = _least([seen for model, seen in main.items() if model is None or model.has_had_gradients])
        fallback_tokens, fallback_samples = _least(list(main.values()))
        return tokens or fallback_tokens, samples or fallback_samples


def _least(counts: list[_Seen]) -> tuple[int, int]:
    least_tokens = min((seen.tokens for seen in counts if seen.tokens), default=0)
    return least_tokens, min((seen.samples for seen in counts if seen.samples), default=0)

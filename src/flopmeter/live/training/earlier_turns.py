"""Keeps what an open step needs of its turns that have ended, so that where it was cut changes none of its samples."""

from __future__ import annotations

from collections.abc import Sequence

from flopmeter.live.training.samples import SampleCount
from flopmeter.live.training.steps import ModelCall, Step


class EarlierTurns:
    """It holds at most `most_calls` calls, and of the others only their `samples`."""

    def __init__(self, most_calls: int) -> None:
        self.samples: SampleCount | None = None
        self._most_calls = most_calls
        self._forward_pass: list[ModelCall] = []
        self._had_gradients: set[bool] = set()  # of each call since an optimizer stepped

    def ends_a_step_taken_for_evaluation(self, turn: Step) -> bool:
        """Whether an optimizer ends this turn, after earlier ones, and no call in any of them had gradients.

        It must be asked of every turn.
        """
        has_gradients = {call.has_gradients for call in turn.calls}
        if not turn.optimizer:
            self._had_gradients |= has_gradients
            return False
        earlier, self._had_gradients = self._had_gradients, set()
        return earlier == {False} and True not in has_gradients

    def keep_as_a_forward_pass(self, calls: Sequence[ModelCall]) -> None:
        """While calls are taken for steps, those with gradients may yet turn out to be the first step's."""
        self._forward_pass += [call for call in calls if call.has_gradients]
        self.keep_the_samples_of(self._forward_pass[: -self._most_calls])
        del self._forward_pass[: -self._most_calls]

    def take_the_forward_pass(self) -> list[ModelCall]:
        calls, self._forward_pass = self._forward_pass, []
        return calls

    def keep_the_samples_of(self, calls: Sequence[ModelCall]) -> None:
        """Keeps them for the turn that ends the step, unless these calls were only evaluation."""
        if any(call.has_gradients for call in calls):
            self.samples = self.samples or SampleCount()
            self.samples.add(calls)

    def add_to(self, last_turn: Step) -> Step:
        """Gives the turn that ends a step the samples of the whole step."""
        if self.samples is None:
            return last_turn
        samples, self.samples = self.samples, None
        samples.add(last_turn.calls)
        return last_turn._replace(tokens_and_samples=samples.tokens_and_samples())

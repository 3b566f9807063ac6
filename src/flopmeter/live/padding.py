"""The share of tokens that are padding, read from attention masks without waiting for the device."""

from __future__ import annotations

import torch

from flopmeter.capture.recorder import outside_any_count


class Padding:
    def __init__(self) -> None:
        self._masked = 0
        self._real: dict[torch.device, torch.Tensor] = {}

    def see(self, mask: object) -> None:
        if type(mask) is not torch.Tensor or mask.ndim != 2 or mask.is_meta:
            return
        if mask.is_cuda and torch.cuda.is_current_stream_capturing():  # the sum would become part of the graph
            return
        with outside_any_count():
            real = torch.count_nonzero(mask)
            self._real[mask.device] = real + self._real[mask.device] if mask.device in self._real else real
        self._masked += mask.numel()

    def take(self) -> tuple[int, int]:
        """The tokens that came with a mask since this was last asked, and how many of them were padding."""
        masked, counts, self._masked, self._real = self._masked, self._real, 0, {}
        with outside_any_count():
            return masked, masked - sum(int(count) for count in counts.values())

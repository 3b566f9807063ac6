"""Knows when torch.compile is at work, since that time is start-up wherever in a job it falls."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

from flopmeter._torch import compiled


class Compilations:
    """How many compilations this process has begun and ended."""

    def __init__(self) -> None:
        self.begun = self.ended = 0

    @property
    def is_compiling(self) -> bool:
        return self.begun > self.ended

    @contextlib.contextmanager
    def counting_one(self) -> Iterator[None]:
        self.begun += 1
        try:
            yield
        finally:
            self.ended += 1


@functools.cache
def compilations() -> Compilations:
    """The process's one count, which starts when it is first asked for."""
    count = Compilations()
    compiled.around_compilations(count.counting_one)
    return count

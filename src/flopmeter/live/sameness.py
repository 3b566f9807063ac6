"""Whether steps with the same shapes do the same work. The autograd nodes that a step makes are a free sign of it."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Literal

_MOST_KEPT = 4096


class Sameness:
    def __init__(self) -> None:
        self._nodes: dict[Hashable, tuple[int, int]] = {}  # the usual number, and the latest

    def of(self, step: Hashable, nodes: int) -> Literal["usual", "odd", "changed"]:
        """An odd step that comes twice running is a change, and becomes the usual one."""
        known = self._nodes.get(step)
        if known is None and len(self._nodes) >= _MOST_KEPT:
            self._nodes.clear()
        if known == (nodes, nodes):
            return "usual"
        usual, latest = known or (nodes, nodes)
        self._nodes[step] = (nodes if nodes == latest else usual), nodes
        return "usual" if nodes == usual else "changed" if nodes == latest else "odd"

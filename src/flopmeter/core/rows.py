"""The row: one op at one call site, with labels to filter and a cost to sum."""

from __future__ import annotations

from typing import Literal, NamedTuple, get_args

from flopmeter.core.cost import Cost

Phase = Literal["forward", "backward", "recompute", "optimizer"]
Kind = Literal["matmul", "elementwise", "reduction", "other", "movement", "communication"]
Status = Literal["counted", "estimated", "free", "unknown"]
Shape = tuple[int, ...]

PHASES: tuple[Phase, ...] = get_args(Phase)
KINDS: tuple[Kind, ...] = get_args(Kind)
STATUSES: tuple[Status, ...] = get_args(Status)


class Row(NamedTuple):
    op: str
    module: str
    phase: Phase
    kind: Kind
    precision: str
    shapes: tuple[Shape, ...]
    status: Status
    cost: Cost

    def costing(self, cost: Cost) -> Row:
        return Row(*self[:-1], cost)


def is_within(module: str, ancestor: str) -> bool:
    """Whether `module` is `ancestor` or lies below it. The root is named ""."""
    return not ancestor or module == ancestor or module.startswith(ancestor + ".")


def parent_of(module: str) -> str:
    return module.rpartition(".")[0]


def child_of(module: str, name: str) -> str:
    return f"{module}.{name}" if module and name else module or name

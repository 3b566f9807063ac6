"""Everything that a count found: rows, parameters, modules, notes and provenance."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from flopmeter.core.cost import total
from flopmeter.core.rows import Row, Shape

NOT_COUNTED = "is not counted:"  # marks a note on missed work, which even the briefest output must show


class Parameter(NamedTuple):
    """One parameter tensor, listed once however many modules hold it."""

    name: str
    modules: tuple[str, ...]
    shape: Shape
    precision: str
    elements: int
    active: int
    bytes: int
    trainable: bool


class Module(NamedTuple):
    """One module of the tree, with the shapes that its first call returned."""

    name: str
    type: str
    outputs: tuple[Shape, ...] = ()


class MissingRule(NamedTuple):
    """Why an op is unknown, and the argument names that a rule for it can take."""

    op: str
    arguments: tuple[str, ...]
    reason: str


@dataclass(frozen=True)
class Provenance:
    """What was counted, and with what."""

    model: str = ""
    mode: str = ""
    inputs: tuple[str, ...] = ()
    device: str = ""
    selection: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    target: str = ""


class Totals(NamedTuple):
    flops: int
    matmul_flops: int
    macs: int
    dense_flops: int
    hardware_flops: int
    other_ops: int
    bytes: int
    params: int
    trainable_params: int
    active_params: int
    param_bytes: int


@dataclass(frozen=True)
class Tables:
    rows: tuple[Row, ...] = ()
    parameters: tuple[Parameter, ...] = ()
    modules: tuple[Module, ...] = ()
    missing: tuple[MissingRule, ...] = ()
    notes: tuple[str, ...] = ()
    provenance: Provenance = field(default_factory=Provenance)
    figures: dict[str, int] = field(default_factory=dict)

    def totals(self) -> Totals:
        cost = total(row.cost for row in self.rows)
        matmul_flops = sum(row.cost.flops for row in self.rows if row.kind == "matmul")
        return Totals(
            flops=cost.flops,
            matmul_flops=matmul_flops,
            macs=matmul_flops // 2,
            dense_flops=cost.dense_flops,
            hardware_flops=cost.hardware_flops,
            other_ops=cost.other_ops,
            bytes=cost.bytes,
            params=sum(parameter.elements for parameter in self.parameters),
            trainable_params=sum(parameter.elements for parameter in self.parameters if parameter.trainable),
            active_params=sum(parameter.active for parameter in self.parameters),
            param_bytes=sum(parameter.bytes for parameter in self.parameters),
        )

    def unknown(self) -> tuple[str, ...]:
        return tuple(sorted({row.op for row in self.rows if row.status == "unknown"}))

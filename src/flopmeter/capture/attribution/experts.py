"""Finds routed experts, from a choice of k among n and the n sets of weights that run after it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from flopmeter._torch.tensors import children_of, parameters_of
from flopmeter.capture.attribution.modules import ModuleIndex, ModuleRecord
from flopmeter.core.notes import upper_bound
from flopmeter.core.rows import child_of, is_within, parent_of
from flopmeter.core.tables import Parameter

_UNROUTED = upper_bound("No top-k choice was seen for some experts, so active parameters include all of those.")
_SKIPPING = upper_bound(
    "A router has options that skip its experts. Active parameters take all options as equally likely. "
    "With no weights, FLOPs may take every pick for a real expert, which is an upper bound."
)
_LEVELS_UP = 3  # a router sits in the block that holds its experts, or a level or two below it


class Choice(NamedTuple):
    """A pick of `chosen` among `options` that a module made, as a router does."""

    where: ModuleRecord
    options: int
    chosen: int


class Bank(NamedTuple):
    """A module of experts. Each token visits `chosen` of `experts` options, of which a few may skip the layer."""

    module: str
    experts: int
    chosen: int


def find_banks(choices: dict[Choice, int], named: list[tuple[str, nn.Module]], index: ModuleIndex) -> list[Bank]:
    """Finds the modules that hold routed experts.

    `choices` says after how many module calls each was first made. Of two that fit, the later holds.
    """
    by_name = dict(named)
    banks: dict[str, Bank] = {}
    for (where, options, chosen), time in choices.items():
        block = where.name
        for _ in range(_LEVELS_UP):
            found = list(_banks_below(block, by_name[block], options, time, index)) if block in by_name else []
            for name, record in found:
                handed = record.choices_per_token if record else None
                banks[name] = Bank(name, options, handed if handed and handed <= options else chosen)
            if found or not block:
                break
            block = parent_of(block)
    for name, module in named:  # with no top-k, as in routing by hash, the experts are still handed their tokens
        handed = record.choices_per_token if (record := index.by_id.get(id(module))) else None
        if handed and name not in banks and handed < (held := _stacked_experts(module)):
            banks[name] = Bank(name, held, handed)
    return list(banks.values())


def doubts(banks: list[Bank], named: list[tuple[str, nn.Module]]) -> list[str]:
    """Notes for experts whose routing is not fully known."""
    by_module = {bank.module: bank for bank in banks}
    notes: list[str] = []
    for name, module in named:
        held = _stacked_experts(module) or _listed_experts(name, module)
        if held > 1 and not any(is_within(name, bank) for bank in by_module):
            notes.append(_UNROUTED)
        elif held and name in by_module and held < by_module[name].experts:
            notes.append(_SKIPPING)
    return notes


def _stacked_experts(module: nn.Module) -> int:
    """How many experts a module that is named for them stacks in its weights."""
    name = type(module).__name__.lower()
    if "expert" not in name or "shared" in name:
        return 0
    stacks = (tensor for _, tensor in parameters_of(module) if not nn.parameter.is_lazy(tensor) and tensor.ndim == 3)
    return next((stack.size(0) for stack in stacks), 0)


def _listed_experts(name: str, module: nn.Module) -> int:
    is_named_so = name.rpartition(".")[2] == "experts"
    return len(module) if is_named_so and isinstance(module, (nn.ModuleList, nn.ModuleDict)) else 0


def _banks_below(
    name: str, module: nn.Module, experts: int, time: int, index: ModuleIndex, depth: int = 0
) -> Iterator[tuple[str, ModuleRecord | None]]:
    """The modules at or below this one that hold this many experts, and first ran after the choice was made."""
    if _holds_experts(name, module, experts):
        calls = [record.first_call for part in module.modules() if (record := index.by_id.get(id(part)))]
        is_callers = depth == 0 and not isinstance(module, (nn.ModuleList, nn.ModuleDict))
        if is_callers or all(call is None or call >= time for call in calls):
            yield name, index.by_id.get(id(module))
            return
    if depth < _LEVELS_UP:
        for child_name, child in children_of(module):
            yield from _banks_below(child_of(name, child_name), child, experts, time, index, depth + 1)


def _holds_experts(name: str, module: nn.Module, experts: int) -> bool:
    """Whether a module has this many experts: as children, stacked in one weight, or laid end to end."""
    if isinstance(module, (nn.ModuleList, nn.ModuleDict)):
        return len(module) == experts and len({type(child) for child in module.children()}) == 1
    if isinstance(module, (nn.Conv1d, nn.Bilinear)) or "shared" in name.rpartition(".")[2]:
        return False
    shapes = [tensor.shape for _, tensor in parameters_of(module) if not nn.parameter.is_lazy(tensor)]
    if (
        any(len(shape) == 3 and shape[0] == experts for shape in shapes)
        or experts <= 2 * _stacked_experts(module) < 2 * experts
    ):
        return True
    # Some models lay their experts' matrices end to end.
    is_named_so = "expert" in type(module).__name__.lower() and bool(shapes)
    return is_named_so and all(len(shape) == 2 and shape[0] % experts == 0 and shape[0] > experts for shape in shapes)


def with_active_shares(
    parameters: tuple[Parameter, ...], banks: list[Bank], routers: set[str]
) -> tuple[Parameter, ...]:
    """Scales each routed parameter by top-k / experts. A bank that routes for itself keeps its router whole."""
    if not banks:
        return parameters
    by_module = {bank.module: bank for bank in banks}
    carried = dict.fromkeys(banks, 0)  # so that rounding each share loses nothing from the total

    def scaled(parameter: Parameter) -> Parameter:
        holder = module = parameter.modules[0]
        while module not in by_module and module:
            module = parent_of(module)
        bank = by_module.get(module)
        if bank is None:
            return parameter
        is_stacked = holder == module and len(parameter.shape) == 3
        if not is_stacked and any(is_within(router, module) for router in routers):
            return parameter
        active, carried[bank] = divmod(parameter.elements * bank.chosen + carried[bank], bank.experts)
        return parameter._replace(active=active)

    return tuple(map(scaled, parameters)) if banks else parameters

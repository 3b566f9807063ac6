"""Which modules a program used, what they are called, and which parameters they hold."""

from __future__ import annotations

import itertools
import math
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from flopmeter._torch.graphs import origins_by_line
from flopmeter._torch.tensors import children_of, class_name_of, parameters_of
from flopmeter._torch.tensors import first_weight_in as first_weight_in
from flopmeter._torch.tensors import modules_in as modules_in
from flopmeter._torch.tensors import tensors_held_in as tensors_held_in
from flopmeter.capture.tensors.quantised import LAZY_SHAPE, weights_of
from flopmeter.capture.tensors.shapes import shape_of
from flopmeter.capture.tensors.trees import storage_of, tensors_in
from flopmeter.core.rows import Shape, child_of
from flopmeter.core.tables import Module, Parameter

_MOST_OUTPUTS = 4


@dataclass(eq=False, slots=True)
class ModuleRecord:
    """What a count knows of one module. Its name is settled at the end, when every root is known."""

    module: nn.Module | None
    caller: ModuleRecord | None = None
    name: str = ""
    first_call: int | None = None
    outputs: tuple[Shape, ...] | None = None
    choices_per_token: int | None = None
    autocast: str | None = None  # the precision that autocast would give its products, in a weightless run
    hidden_ops: Sequence[str] = ()  # those of a TorchScript module that bypass the dispatcher
    graph_lines: Mapping[int | None, ModuleRecord] | None = None  # an exported program's modules
    class_name: str = ""  # in the original model, for a module of an exported program

    def note_outputs(self, result: object) -> None:
        if type(result) is torch.Tensor:
            self.outputs = (shape_of(result),)
        else:
            self.outputs = tuple(map(shape_of, itertools.islice(tensors_in(result), _MOST_OUTPUTS)))


class ModuleIndex:
    """The records of all modules that a count has met."""

    def __init__(self, model: nn.Module | None, on_found: Callable[[nn.Module], None]) -> None:
        self.outside = ModuleRecord(None)
        self.by_id: dict[int, ModuleRecord] = {}
        self._model = model
        self._on_found = on_found
        self._roots: list[ModuleRecord] = []
        self._bare_by_type: dict[type, ModuleRecord] = {}
        self._holders: dict[int, ModuleRecord] = {}
        self.copied_from: weakref.WeakKeyDictionary[Any, weakref.ref[Any]] = weakref.WeakKeyDictionary()
        if model is not None:
            self._add_tree(model, self.outside)

    def find(self, module: nn.Module, caller: ModuleRecord) -> ModuleRecord:
        """Registers a module that is new. One made on the fly, like `nn.ReLU()(x)`, is part of its caller."""
        if children_of(module) or parameters_of(module) or next(module.buffers(), None) is not None:
            return self._add_tree(module, caller)
        if caller is not self.outside:
            return caller
        if type(module) not in self._bare_by_type:
            self._bare_by_type[type(module)] = record = ModuleRecord(module, caller)
            self._roots.append(record)
        return self._bare_by_type[type(module)]

    def _add_tree(self, root: nn.Module, caller: ModuleRecord) -> ModuleRecord:
        for module in modules_in(root):
            if id(module) not in self.by_id:
                self.by_id[id(module)] = ModuleRecord(module, caller)
                self._on_found(module)
        self._roots.append(self.by_id[id(root)])
        return self.by_id[id(root)]

    def records_by_line(self, module: nn.Module) -> dict[int | None, ModuleRecord]:
        """The module of each line of an exported program. It has kept only those that hold weights."""
        parts: dict[str, nn.Module] = {}
        records: dict[int | None, ModuleRecord] = {}
        for line, origins in origins_by_line(module).items():
            parts = parts or dict(module.named_modules(remove_duplicate=False))
            for path, class_name in origins:
                if (record := self.by_id.get(id(parts.get(path)))) is not None:
                    records[line], record.class_name = record, class_name
        return records

    def name_of(self, module: nn.Module) -> str | None:
        """A module's name, once names are settled. None for a module that is part of its caller."""
        record = self.by_id.get(id(module)) or self._bare_by_type.get(type(module))
        return None if record is None else record.name

    def holder_of(self, parameter: torch.Tensor) -> ModuleRecord:
        if id(parameter) not in self._holders:
            self._holders[id(parameter)] = self.outside
            for record in reversed(self.by_id.values()):
                assert record.module is not None
                for _, tensor in parameters_of(record.module):
                    self._holders[id(tensor)] = record
        return self._holders[id(parameter)]

    def settle_names(self) -> tuple[nn.Module | None, list[tuple[str, nn.Module]]]:
        """Names every module. Returns the model, and each module under each of its names."""
        roots = self._outermost_roots()
        model = self._model if self._model is not None else self._main_model(roots)
        named = [] if model is None else _walk(model, "")
        self._assign(named)
        if others := [root for root in roots if root.module is not model]:
            self._name_others(others, named)
        return model, named

    def _name_others(self, roots: list[ModuleRecord], named: list[tuple[str, nn.Module]]) -> None:
        """Names the roots beside the model after their classes, and adds their modules to `named`."""
        taken = Counter(name for name, _ in named)
        for root in roots:
            assert root.module is not None and root.caller is not None
            name = child_of(root.caller.name, type_name(root.module))
            taken[name] += 1
            root.name = name if taken[name] == 1 else f"{name}#{taken[name]}"
            named += _walk(root.module, root.name)
            self._assign(named)

    def without_copies(self, named: list[tuple[str, nn.Module]]) -> list[tuple[str, nn.Module]]:
        """Leaves out the modules that a model copied from its own during the count. Their weights are no new ones."""
        inner = [root for root in self._roots if root.caller is not self.outside and root.module is not None]
        if not inner or not self.copied_from:
            return named
        held = {storage_of(tensor) for _, module in named for _, tensor in parameters_of(module)}
        copies: set[int] = set()
        for root in inner:
            assert root.module is not None
            storages = (one for one in map(storage_of, root.module.parameters()) if one is not None)
            if any((source := self.copied_from.get(one)) is not None and source() in held for one in storages):
                copies |= set(map(id, root.module.modules()))
        return [(name, module) for name, module in named if id(module) not in copies]

    def note_copy(self, source: torch.Tensor, copy: torch.Tensor) -> None:
        """Notes a copy or a cast of a tensor, as `deepcopy` and `to` make of each parameter."""
        original, storage = storage_of(source), storage_of(copy)
        if original is not None and storage is not None:
            self.copied_from[storage] = self.copied_from.get(original) or weakref.ref(original)

    def _main_model(self, roots: list[ModuleRecord]) -> nn.Module | None:
        """The one root with weights, whose parts then get their plain names."""
        modules = [root.module for root in roots if root.module is not None and root.caller is self.outside]
        candidates = [module for module in modules if any(True for _ in module.parameters())] or modules
        return candidates[0] if len(candidates) == 1 else None

    def _outermost_roots(self) -> list[ModuleRecord]:
        """The roots that are no part of another.

        A part that was called before the whole, as `generate` calls an encoder, is no root.
        """
        if len(self._roots) == 1:
            return self._roots
        modules = [root.module for root in self._roots if root.module is not None]
        inner = {id(module) for root in modules for _, module in _walk(root, "") if module is not root}
        model = self._model
        return [root for root in self._roots if id(root.module) not in inner or root.module is model]

    def _assign(self, named: list[tuple[str, nn.Module]]) -> None:
        for name, module in reversed(named):  # a shared module keeps its first name
            if id(module) in self.by_id:
                self.by_id[id(module)].name = name

    def table(self, named: list[tuple[str, nn.Module]]) -> tuple[Module, ...]:
        bare = {id(record.module): record for record in self._bare_by_type.values()}
        modules: dict[str, Module] = {}
        for name, module in named:  # what a wrapper wraps comes later, and takes its place
            record = self.by_id.get(id(module)) or bare.get(id(module))
            outputs = record.outputs if record and record.outputs else modules[name].outputs if name in modules else ()
            modules[name] = Module(name, (record and record.class_name) or class_name_of(module), outputs)
        return tuple(modules.values())


def _walk(root: nn.Module, root_name: str) -> list[tuple[str, nn.Module]]:
    """Every module of a tree, under each of its names."""
    named = [(root_name, root)]
    above = {id(root)}  # a child may refer back to its parent

    def visit(children: list[tuple[str, nn.Module]], parent: str) -> None:
        for own_name, child in children:
            if id(child) not in above:
                named.append((name := child_of(parent, own_name), child))
                if inner := children_of(child):
                    above.add(id(child))
                    visit(inner, name)
                    above.remove(id(child))

    visit(children_of(root), root_name)
    return named


def type_name(module: nn.Module) -> str:
    """The class of a module, seen through wrappers and TorchScript."""
    wrapped = next((child for name, child in children_of(module) if not name), None)
    return class_name_of(module) if wrapped is None else type_name(wrapped)


def parameter_table(named: list[tuple[str, nn.Module]]) -> tuple[Parameter, ...]:
    """Each parameter once, with every module that holds it. A lazy one that never ran has no elements."""
    parameters: dict[object, Parameter] = {}
    for module_name, module in named:
        for name, tensor, (shape, precision, size) in weights_of(module):
            key = (id(module), name) if tensor is None else id(tensor)
            known = parameters.get(key)
            if known is not None:
                parameters[key] = known._replace(modules=(*known.modules, module_name))
                continue
            elements = 0 if shape == LAZY_SHAPE else math.prod(shape)
            is_trainable = tensor is not None and tensor.requires_grad
            parameters[key] = Parameter(
                child_of(module_name, name), (module_name,), shape, precision, elements, elements, size, is_trainable
            )
    return tuple(parameters.values())

"""Gives each op its module and its phase.

Forward ops belong to the module on top of the call stack. Autograd numbers its nodes in order, so a
timeline of which module was running at each number tells where a backward op came from.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from flopmeter._torch import autograd
from flopmeter.capture.attribution.modules import ModuleIndex, ModuleRecord
from flopmeter.capture.attribution.node_timeline import NodeTimeline
from flopmeter.capture.costing.op_cost import OpCost
from flopmeter.capture.scopes.scope import SCOPE_MARK, Scope
from flopmeter.capture.scopes.sparse_gradient import sparse_gradient_scope
from flopmeter.core.notes import missed
from flopmeter.core.rows import Phase

# Every op calls these.
_current_node, _next_number = autograd.current_node, autograd.next_sequence_number
_is_grad_enabled, _sequence_number = torch.is_grad_enabled, autograd.sequence_number
_saved_tensor_hooks = autograd.saved_tensor_hooks

_ORDINARY_NODES: set[type] = set()  # torch's own classes of node that have been seen to need nothing special

_COMPILED_BACKWARD = missed(
    "A backward pass ran compiled code, because its forward ran compiled outside the count. "
    "Its fused kernels cannot be seen: count the forward too."
)
_EARLIER_FORWARD = "Part of a backward pass belongs to a forward that ran before the count, so it has no module."


@dataclass(eq=False, slots=True)
class Site:
    """Where ops happen, and how many times each did."""

    module: ModuleRecord
    phase: Phase
    scope: Scope | None
    tally: dict[OpCost, int]
    in_backward: Site | None = None  # where its nodes' backward belongs, once that has been looked up


@dataclass(eq=False, slots=True)
class Frame:
    """An open module call, optimizer step or scope. `redirect` may name another site for the next op.

    `is_in_a_checkpoint` says that a checkpoint is running it again, and not a custom backward of the program's.
    `after_a_range` takes the place of `redirect` once one of the profiler's ranges has ended.
    """

    site: Site
    opener: object
    node: Any
    redirect: Callable[[], Site | None] | None = None
    is_in_a_checkpoint: bool = False
    after_a_range: Callable[[], Site | None] | None = None


class Attribution:
    """Knows the site of the op that is running, from a stack of open calls and a timeline of autograd's nodes."""

    def __init__(
        self, index: ModuleIndex, note: Callable[[str], None], on_leaf: Callable[[torch.Tensor], None]
    ) -> None:
        self.sites: dict[tuple[ModuleRecord, Phase, Scope | None], Site] = {}
        self._index = index
        self._note = note
        self._on_leaf = on_leaf
        self.frames = [
            Frame(
                self.site_of(index.outside, "forward"),
                None,
                autograd.current_node(),
                self._if_outside_forward,
            )
        ]
        self._claimed = autograd.next_sequence_number()
        # Each node's site, and the module that called the checkpoint that it is in.
        self._timeline: NodeTimeline[tuple[Site, ModuleRecord | None]] = NodeTimeline()
        self._region: tuple[int, ModuleRecord] | None = None
        # The site that made the latest nodes outside any checkpoint. Its next ones need no new entry: if it opens a
        # checkpoint itself, its own module is the caller.
        self._plain_maker: Site | None = None
        self._node_number = -1
        self._node_facts: tuple[Site, ModuleRecord, bool] = (self.frames[0].site, index.outside, False)

    def site_of(self, module: ModuleRecord, phase: Phase, scope: Scope | None = None) -> Site:
        site = self.sites.get(key := (module, phase, scope))
        if site is None:
            site = self.sites[key] = Site(module, phase, scope, {})
        return site

    def current(self) -> Site:
        """The site of whatever runs now. It also takes the autograd nodes made since the last call."""
        top = self.frames[-1]
        node = _current_node()
        if node is not top.node and node is not None:
            site = self._in_backward(node, top)
        elif top.redirect is not None:
            site = top.redirect() or self.frames[-1].site
        else:
            site = top.site
        if (number := _next_number()) != self._claimed and _is_grad_enabled():
            if site is self._plain_maker:
                self._claimed = number
            else:
                self._claim(number, site)
        return site

    def open(self, opener: object, caller: Site, site: Site) -> Frame:
        """Starts a frame, whose ops belong to `site` until it is closed.

        `caller` is the current site, with which the nodes made so far stay.
        """
        if (number := _next_number()) != self._claimed:
            self._claim(number, caller)
        if self._region is not None or _saved_tensor_hooks(False):
            self._checkpoint_caller(caller.module)
        frame, outer = Frame(site, opener, _current_node()), self.frames[-1]
        if caller.phase == "recompute":
            frame.is_in_a_checkpoint = outer.is_in_a_checkpoint or outer.site.phase != "recompute"
        self.frames.append(frame)
        return frame

    def close(self, opener: object) -> Frame | None:
        """Closes a frame, and any that an interrupt left open above it."""
        for depth in range(len(self.frames) - 1, 0, -1):
            frame = self.frames[depth]
            if frame.opener is opener:
                number = _next_number()
                if number != self._claimed:
                    self._claim(number, frame.site)
                del self.frames[depth:]
                return frame
        return None

    def range_ended(self) -> None:
        """One of the profiler's ranges has ended, as that around an optimizer's step does even if the step raises."""
        for frame in self.frames:
            frame.redirect = frame.after_a_range or frame.redirect

    def _checkpoint_caller(self, running: ModuleRecord) -> ModuleRecord | None:
        """Finds the module that called the open checkpoint. Recomputed ops belong to it."""
        region, self._plain_maker = autograd.checkpoint_region(), None
        if region is None:
            self._region = None
        elif self._region is None or self._region[0] != id(region):
            self._region = id(region), running
        return self._region and self._region[1]

    def _claim(self, number: int, site: Site) -> None:
        is_plain = self._region is None and not _saved_tensor_hooks(False)
        self._plain_maker = site if is_plain else None
        self._timeline.add(self._claimed, (site, None if is_plain else self._checkpoint_caller(site.module)))
        self._claimed = number

    def _in_backward(self, node: Any, top: Frame) -> Site:
        """The site of an op that runs for this autograd node: its backward, or a checkpoint's recompute."""
        number = _sequence_number(node)
        if number != self._node_number:
            if number >= autograd.FIRST_LEAF_NUMBER and (leaf := autograd.leaf_of(node)) is not None:
                self._on_leaf(leaf)
                return self.site_of(self._index.holder_of(leaf), "backward")
            self._node_number, self._node_facts = number, self._facts_of(node, number, top)
        site, checkpoint_caller, is_reentrant = self._node_facts
        if top.is_in_a_checkpoint:  # so this backward pass is part of a forward, which is being repeated
            return self.site_of(site.module, "recompute", site.scope)
        if (is_reentrant or _saved_tensor_hooks(False)) and autograd.is_recomputing(is_reentrant):
            return self.site_of(checkpoint_caller, "recompute")
        return site

    def _facts_of(self, node: Any, number: int, top: Frame) -> tuple[Site, ModuleRecord, bool]:
        """A node's backward site, the module that its recompute belongs to, and whether it is a reentrant one."""
        known = self._timeline.maker_of(number)
        if known is not None and number < self._claimed:
            maker, checkpoint_caller = known
            if type(node) in _ORDINARY_NODES:
                site = maker.in_backward = maker.in_backward or self.site_of(maker.module, "backward", maker.scope)
                return site, checkpoint_caller or maker.module, False
        else:
            maker, checkpoint_caller = top.site, None
            if number < self._claimed:
                self._note(_EARLIER_FORWARD)
        if autograd.is_compiled_backward(node):
            self._note(_COMPILED_BACKWARD)
        is_reentrant = autograd.is_reentrant_checkpoint(node)
        recomputer = maker.module if is_reentrant else checkpoint_caller or maker.module
        scope = maker.scope
        if scope is None and autograd.is_sparse_product(node):
            scope = sparse_gradient_scope(node)
        elif scope is None and isinstance(node, torch.autograd.function.BackwardCFunction):
            scope = node.metadata.get(SCOPE_MARK)
        elif scope is None and not (is_reentrant or autograd.is_compiled_backward(node)):
            _ORDINARY_NODES.add(type(node))
        return self.site_of(maker.module, "backward", scope), recomputer, is_reentrant

    def _if_outside_forward(self) -> Site | None:
        """Finds another site for an op outside all modules that is no forward work.

        What ends a backward pass is backward, and clipping gradients belongs to the update.
        """
        if autograd.is_in_backward() and self.frames[0].node is None:
            return self.site_of(self._index.outside, "backward")
        if not _is_grad_enabled() and autograd.is_clipping_gradients():
            return self.site_of(self._index.outside, "optimizer")
        return None

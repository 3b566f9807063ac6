"""The dispatch mode of a count: runs each op as it is, and adds its cost to the current site's tally."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import has_torch_function

from flopmeter._torch import autograd, dispatch, overrides
from flopmeter._torch.dispatch import in_forward_mode
from flopmeter._torch.tensors import is_fake
from flopmeter.capture.attribution.sites import Site
from flopmeter.capture.costing.op_cost import OpCost, free_op_cost, op_cost_for, uses_tf32
from flopmeter.capture.dispatch.count_state import CountState
from flopmeter.capture.dispatch.tasks import is_another_tasks
from flopmeter.capture.scopes.scope import UNNEEDED, Scope
from flopmeter.capture.tensors.op_info import OpInfo, key_of, plain_key_of
from flopmeter.capture.tensors.platforms import flash_kernel
from flopmeter.capture.tensors.trees import map_tensors, storage_of, tensors_in
from flopmeter.capture.weightless import answers
from flopmeter.capture.weightless.replay import replay_of
from flopmeter.capture.weightless.symbolic import run_symbolic
from flopmeter.core.target import Target
from flopmeter.rules.registry import REGISTRY

_MOST_REMEMBERED = 50_000
_PLAIN = (torch.Tensor,)
_ORDINARY = (torch.Tensor, torch.nn.Parameter)

REGISTRY.import_built_in()


class CostCache:
    """What has been worked out for each op, and for each signature of its calls."""

    def __init__(self) -> None:
        self.op_infos: dict[int, OpInfo] = {}
        self.simple_ops: dict[int, OpInfo] = {}  # those of them whose calls need only their arguments looked at
        self.op_costs: dict[object, OpCost] = {}


@functools.lru_cache(maxsize=2)
def _shared_cache(rules_revision: int, default_dtype: torch.dtype, target: Target, flash_kernel: str) -> CostCache:
    """The cache that counts share, for as long as what its costs rest on stays the same."""
    return CostCache()


class CountingMode(dispatch.Mode):
    """Sees each op of one count, in the thread that opened it."""

    def __init__(
        self, count: CountState, on_higher_order: Callable[..., Any], math_attention: Callable[..., Any]
    ) -> None:
        self.count = count
        self._on_higher_order, self._math_attention = on_higher_order, math_attention
        REGISTRY.load()
        # Symbolic sizes mean something only within their own trace.
        shared = _shared_cache(REGISTRY.revision, torch.get_default_dtype(), count.meta_values.target, flash_kernel())
        self._cache = CostCache() if count.symbolic else shared
        self._op_infos, self._op_costs = self._cache.op_infos, self._cache.op_costs
        self._simple_ops = {} if count.symbolic or count.log is not None else self._cache.simple_ops
        self._symbolic = count.symbolic
        self._guard = count.guard
        self._log = count.log
        self._unwritten = count.missed_work.unwritten
        self._drawn = count.random_branches.drawn
        self._attribution = count.attribution
        self._saw_subclass = False
        self._zero_tangents: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Runs for every op. A plain call of a known op on real tensors is settled here, in as few steps as can be."""
        info = self._simple_ops.get(id(func))
        if info is None or (types and types != _PLAIN) or self.count.shares_its_thread:
            return self._count_any_op(func, types, args, kwargs or {})
        op_cost = info.free_cost
        if op_cost is None:
            try:
                op_cost = self._op_costs.get(plain_key_of(info, args, kwargs))
            except (RuntimeError, TypeError):  # a layout with no strides, or an argument with no hash
                op_cost = None
            is_watched = self._unwritten or self._drawn or (self._guard and info.written)
            if op_cost is None or is_watched or not op_cost.is_ordinary or (op_cost.has_matmul and in_forward_mode()):
                return self._count_any_op(func, types, args, kwargs or {})
        tally = self._attribution.current().tally
        run = info.run if has_torch_function(args) else info.run_quickly
        result = run(*args, **kwargs) if kwargs else run(*args)
        tally[op_cost] = tally.get(op_cost, 0) + 1
        return result

    def _count_any_op(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.count.shares_its_thread and is_another_tasks(self.count):
            return func(*args, **kwargs)
        info = self._op_infos.get(id(func))
        if info is None:
            if overrides.is_higher_order(func):
                return self._on_higher_order(self, func, args, kwargs)
            info = self._learn(func)
        if self._saw_subclass or (types and types != _PLAIN):
            if any(map(dispatch.unwraps_itself, types)):
                self._saw_subclass, self._simple_ops = True, {}
                return NotImplemented  # its ops come back here, at their local sizes
            if self._is_only_tracing(args):
                return func(*args, **kwargs)
        if info.ends_a_range:  # first, because torch 2.8 has this op as a composite
            self.count.attribution.range_ended()
        if info.is_composite and (composite := self._composite(info, args)):
            with self:
                return composite(*args, **kwargs)
        site = self._attribution.current()
        if info.free_cost is not None:
            is_plain = not (self._symbolic or info.allocates)
            result = info.run(*args, **kwargs) if is_plain else self._run_free(info, args, kwargs)
            op_cost = info.free_cost
        else:
            try:
                key = key_of(info, args, kwargs, self._symbolic)
                known = self._op_costs.get(key)
            except (RuntimeError, TypeError):  # a layout with no strides, or an argument with no hash
                key = known = None
            is_watched = self._unwritten or self._drawn or (info.written and self._guard)
            if known is not None and known.is_ordinary and not is_watched:
                result, op_cost = info.run(*args, **kwargs), known
                if known.has_matmul and in_forward_mode():
                    site = self._site_in_forward_mode(site, op_cost, args, result)
            else:
                result, op_cost, site = self._run_and_cost(info, key, known, args, kwargs, site)
        tally = site.tally
        tally[op_cost] = tally.get(op_cost, 0) + 1
        if self._log is not None and (info.allocates or not info.is_free):
            return self._log.add(op_cost, site, ((), {}) if info.allocates else (args, kwargs), result)
        return result

    def _learn(self, func: Any) -> OpInfo:
        info = OpInfo(func)
        if info.is_free:
            info.free_cost = free_op_cost(info.label)
            is_simple = not (info.is_composite or info.allocates or info.ends_a_range)
        else:  # a composite's call is remembered only where it runs as one op
            is_simple = not info.asks_for_gradients
        if is_simple:
            self._cache.simple_ops[id(func)] = info
        self._op_infos[id(func)] = info
        return info

    def _composite(self, info: OpInfo, args: tuple[Any, ...]) -> Callable[..., Any] | None:
        """The function that runs a composite op step by step, or None if it is to count as one op.

        Without autograd, `linear` and its kind arrive whole. Their steps are what the other modes show.
        """
        if info.schema.name in REGISTRY.added:
            return None
        if info.schema.name == overrides.MATH_ATTENTION:
            return self._math_attention
        return dispatch.composite_for(info.op, list(tensors_in(args)))

    def _is_only_tracing(self, args: tuple[Any, ...]) -> bool:
        """Whether an op is only being traced, and does no work.

        DTensor finds its results' shapes by running each new op once more, on stand-ins of global size.
        """
        if dispatch.is_tracing():
            return True
        if not dispatch.is_faking() and not all(tensor.is_meta or is_fake(tensor) for tensor in tensors_in(args)):
            return False
        return autograd.is_finding_sharded_shapes()

    def _run(self, info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._symbolic:
            return run_symbolic(info, args, kwargs, self.count.meta_values)
        return info.run(*args, **kwargs)

    def _run_free(self, info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = self._run(info, args, kwargs)
        if info.allocates:
            self.count.missed_work.allocated(result)
            self.count.meta_values.allocated(result)
        return result

    def _run_and_cost(
        self,
        info: OpInfo,
        key: object,
        op_cost: OpCost | None,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        site: Site,
    ) -> tuple[Any, OpCost, Site]:
        """Runs an op that needs more than a look-up: a new one, one on meta tensors, or one that is watched."""
        count = self.count
        if info.written and count.guard is not None:
            count.guard.before_write(info, args, kwargs)
        if op_cost is not None and op_cost.replay is not None and not dispatch.modes_below():
            result = op_cost.replay(args)
        elif site.phase == "optimizer" and _only_updates_meta_tensors(info, args):
            result = None
        else:
            try:
                result = self._run(info, args, kwargs)
            except RuntimeError as error:
                if answers.mixes_devices(info, args, kwargs):
                    moved = map_tensors(lambda t: t if t.is_meta else count.meta_values.moved(t), (args, kwargs))
                    return self._run_and_cost(info, None, None, moved[0], moved[1], site)
                if not answers.needs_values(info, args, kwargs, error):
                    raise
                if info.is_data_dependent and answers.rests_on_a_guess(args, count.meta_values):
                    count.endless_loops.value_was_read()
                result = answers.answer(info, args, kwargs, count.meta_values)
                key = op_cost = None
        if op_cost is None:
            op_cost = self._new_op_cost(info, key, args, kwargs, result)
        if op_cost.on_meta:
            count.observe_weightless(op_cost, site)
            count.meta_values.observe(info, args, kwargs, result)
        elif self._unwritten:
            self._check_inputs(info, op_cost, args, kwargs, site)
        if count.guard is not None and not op_cost.on_meta and (info.is_seeded or self._drawn):
            count.random_branches.observe(info, args, result)
        if info.is_copy:
            count.index.note_copy(args[0], result)
        if info.is_choice:
            count.observe_choice(site, args[0], result)
        if (op_cost.has_matmul or info.may_make_zeros) and in_forward_mode():
            site = self._site_in_forward_mode(site, op_cost, args, result)
        if op_cost.in_tf32 is not None and uses_tf32(op_cost.op):
            op_cost = op_cost.in_tf32
        return result, op_cost, site

    def _new_op_cost(
        self, info: OpInfo, key: object, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any
    ) -> OpCost:
        """Prices a call, and remembers that if later calls with its key must cost the same."""
        op_costs = self._cache.op_costs
        if info.has_dynamic_results and key is not None:
            try:
                key = key, key_of(info, tuple(tensors_in(result)), {}, self._symbolic)
            except RuntimeError:
                key = None
            if key in op_costs:
                return op_costs[key]
        op_cost, is_repeatable = op_cost_for(info, args, kwargs, result, self.count.meta_values)
        if key is None or not is_repeatable:
            return self.count.interned(op_cost)
        if op_cost.on_meta and not info.has_dynamic_results:
            op_cost.replay = replay_of(info, args, kwargs, result)
        needs_watching = info.is_choice or info.may_make_zeros or info.is_seeded
        op_cost.is_ordinary = not (op_cost.on_meta or op_cost.in_tf32 or needs_watching)
        if len(op_costs) >= _MOST_REMEMBERED:
            op_costs.clear()
        op_costs[key] = op_cost
        return op_cost

    def _check_inputs(
        self, info: OpInfo, op_cost: OpCost, args: tuple[Any, ...], kwargs: dict[str, Any], site: Site
    ) -> None:
        """Looks for inputs that no op has written, which a kernel outside the dispatcher must have filled."""
        missed_work = self.count.missed_work
        if not info.label.startswith("aten.") or site.scope is not None:
            missed_work.accept_outputs([args, kwargs])  # collectives and libraries' ops write without declaring it
            return
        if info.written:
            missed_work.accept_outputs(info.written_arguments(args, kwargs))
        if op_cost.charges[0].cost.bytes_read:
            missed_work.check_outputs(args, site.module)

    def _site_in_forward_mode(self, site: Site, op_cost: OpCost, args: tuple[Any, ...], result: Any) -> Site:
        """The site of an op under a forward-mode derivative, where a product with zeros is not needed.

        Forward mode stands a broadcast scalar zero in for a missing tangent, and multiplies by it.
        """
        is_zero = any(
            (storage := storage_of(tensor)) is not None and storage in self._zero_tangents
            for tensor in tensors_in(args[:2] if op_cost.op != "aten.addmm" else args[1:3])
        )
        if not result.ndim if op_cost.op == "aten.zeros" else is_zero and not op_cost.has_matmul:
            self._zero_tangents.add(result.untyped_storage())
        if is_zero and op_cost.has_matmul:
            return self.count.attribution.site_of(site.module, site.phase, UNNEEDED)
        return site


def _only_updates_meta_tensors(info: OpInfo, args: tuple[Any, ...]) -> bool:
    """Whether an op writes to a list in place. Its meta kernel would only check each tensor, slowly, in Python."""
    is_in_place = info.schema.name.startswith("aten::_foreach_") and info.schema.name.endswith("_")
    return is_in_place and all(type(one) in _ORDINARY and one.is_meta for one in args[0]) and not dispatch.modes_below()


def open_counts() -> list[CountState]:
    """The counts that would see an op run now, in this thread."""
    return [count for count in counts_in_this_thread() if not is_another_tasks(count)]


def counts_in_this_thread() -> list[CountState]:
    """Those of other asyncio tasks too."""
    return [mode.count for mode in dispatch.active_modes() if isinstance(mode, CountingMode)]


@contextlib.contextmanager
def scoped(counts: list[CountState], scope: Scope) -> Iterator[None]:
    """Puts the ops inside, and their backward, in a scope. One that is already open stays in force."""
    opener = object()
    for count in counts:
        site = count.attribution.current()
        count.attribution.open(opener, site, count.attribution.site_of(site.module, site.phase, site.scope or scope))
    try:
        yield
    finally:
        for count in counts:
            count.attribution.close(opener)

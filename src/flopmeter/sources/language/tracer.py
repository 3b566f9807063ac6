"""Runs a causal language model on the meta device, for one task at one size."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from flopmeter.analysis.ordered.record import OrderedRun
from flopmeter.capture.attribution.experts import Bank
from flopmeter.capture.attribution.modules import modules_in, tensors_held_in
from flopmeter.capture.dispatch.count_state import LoopError
from flopmeter.capture.recorder import Recorder
from flopmeter.capture.repeats.blocks import Caches, RepeatedBlocks
from flopmeter.capture.repeats.states import NotRepeatableError
from flopmeter.capture.special.autocast import Autocast
from flopmeter.capture.weightless.patterns import Pattern
from flopmeter.core.collector import collector_paused
from flopmeter.core.errors import FlopmeterError, InputError, summarise
from flopmeter.core.faults import is_our_fault, log_caught
from flopmeter.core.tables import Provenance, Tables
from flopmeter.core.target import Target
from flopmeter.running.in_order import finished, hold_what_is_there, stepping
from flopmeter.running.inputs import Inputs
from flopmeter.running.once import run_once
from flopmeter.running.optimizers import OptimizerOption
from flopmeter.sources import transformers_facts
from flopmeter.sources.configs import quietly
from flopmeter.sources.language import attention
from flopmeter.sources.language.corrections import with_idle_towers, with_scans_at_kernel_precision
from flopmeter.sources.language.routing import only_routed_work

Builder = Callable[[str | None], nn.Module]

_MOST_REPEATS = 1024
_CACHES = Caches(transformers_facts.layers_if_a_cache, transformers_facts.is_the_code_of_caches)


class TracedRun(NamedTuple):
    """What one weightless run of a language model showed."""

    tables: Tables
    attention: list[tuple[str, attention.AttentionCall]]
    banks: list[Bank]
    cache: Any
    model: nn.Module
    in_order: OrderedRun | None = None


@dataclass(frozen=True)
class _Setup:
    """One way to run a model. Most take the first, and a few old or unusual ones need another."""

    attention: str | None = attention.NAME
    uses_cache: bool = True
    passes_mask: bool = False


class _Order(NamedTuple):
    """Asks a run for its ordered record, with a step of any optimizer."""

    optimizer: OptimizerOption | None


_SETUPS = [
    _Setup(implementation, uses_cache, passes_mask)
    for implementation in (attention.NAME, None, "eager")
    for uses_cache, passes_mask in ((True, False), (True, True), (False, False), (False, True))
]


class Tracer:
    """Runs one model weightless. It finds a setup that works at the first run, and keeps to it."""

    def __init__(self, build: Builder, target: Target, autocast: Autocast | None = None) -> None:
        self._autocast = autocast
        self._build = build
        self._target = target
        self._models: dict[str | None, nn.Module] = {}
        self._blocks: dict[str | None, RepeatedBlocks] = {}
        self._patterns: dict[object, Pattern | None] = {}
        self._setup: _Setup | None = None
        self.model = self._first_model()

    def _first_model(self) -> nn.Module:
        try:
            return self._model(attention.NAME)
        except FlopmeterError:
            return self._model(None)

    def _model(self, implementation: str | None) -> nn.Module:
        if implementation not in self._models:
            with collector_paused():
                self._models[implementation] = model = self._build(implementation)
                _set_mode(model, is_training=True)
                transformers_facts.keep_every_layer(model)
                self._blocks[implementation] = RepeatedBlocks(model, _CACHES)
        return self._models[implementation]

    def train(self, batch: int, seq: int, gives_up_on_loops: bool = False) -> TracedRun:
        return self._with_setup(lambda setup: self._run(setup, batch, seq, None, None, gives_up_on_loops))

    def prefill(self, batch: int, seq: int, logit_rows: int = 1, gives_up_on_loops: bool = False) -> TracedRun:
        return self._with_setup(lambda setup: self._run(setup, batch, seq, logit_rows, None, gives_up_on_loops))

    def decode(self, cache: Any, cached: int) -> TracedRun:
        """One token on the cache that a prefill of `cached` tokens left."""
        return self._with_setup(lambda setup: self._run(setup, 1, 1, 1, (cache, cached), False))

    def in_order(
        self, batch: int, new: int, cached: int, trains: bool, optimizer: OptimizerOption | None
    ) -> OrderedRun:
        """The ordered record of a training step, of a prefill, or of `new` tokens on `cached` ones."""
        order, rows = _Order(optimizer), None if trains else 1
        past = (self.prefill(batch, cached).cache, cached) if cached else None
        run = self._with_setup(lambda setup: self._run(setup, batch, new, rows, past, False, order)).in_order
        assert run is not None
        return run

    def _with_setup(self, run: Callable[[_Setup], TracedRun]) -> TracedRun:
        """Tries each way to run the model, and raises an `InputError` with the first one's cause if none works."""
        errors: list[Exception] = []
        for setup in _SETUPS if self._setup is None else [self._setup, *_SETUPS[_SETUPS.index(self._setup) + 1 :]]:
            try:
                self._model(setup.attention)
            except FlopmeterError:
                continue
            try:
                result = self._with_repeats_if_sound(run, setup)
            except LoopError:
                raise
            except Exception as error:
                if is_our_fault(error):
                    raise
                log_caught(error, f"running the model with {setup}")
                errors.append(error)
            else:
                self._setup = self._setup or setup
                return result
        cause = errors[0] if isinstance(errors[0], FlopmeterError) else summarise(errors[0]).rstrip(".") + "."
        raise InputError(
            f"{type(self.model).__name__} does not run on token ids without weights: {cause} "
            "Check the config's values and the length, or count a real call with flopmeter.count."
        ) from errors[0]

    def _with_repeats_if_sound(self, run: Callable[[_Setup], TracedRun], setup: _Setup) -> TracedRun:
        try:
            with collector_paused():
                return run(setup)
        except NotRepeatableError:
            self._blocks[setup.attention].give_up()
            return run(setup)

    def _run(
        self,
        setup: _Setup,
        batch: int,
        seq: int,
        logit_rows: int | None,
        past: tuple[Any, int] | None,
        gives_up: bool,
        order: _Order | None = None,
    ) -> TracedRun:
        """One counted run. It trains if `logit_rows` is None. `past` is a cache with its length."""
        model: Any = self._model(setup.attention)
        is_training = logit_rows is None
        accepted = inspect.signature(transformers_facts.base_model(model).forward).parameters
        most_repeats = _MOST_REPEATS if gives_up else None
        recorder = Recorder(
            model, weightless=True, most_repeats=most_repeats, target=self._target, keeps_order=order is not None
        )

        cache, cached = past or (None, 0)

        def make_inputs() -> Inputs:
            ids = torch.full((batch, seq), transformers_facts.PLAIN_TOKEN, device="meta")
            inputs: dict[str, Any] = {"input_ids": ids, "use_cache": setup.uses_cache and not is_training}
            if setup.passes_mask:
                inputs["attention_mask"] = torch.ones(batch, seq + cached, dtype=torch.int64, device="meta")
            if setup.passes_mask and "position_ids" in accepted:
                inputs["position_ids"] = torch.arange(seq, device="meta")[None] + cached
            if is_training and "labels" in accepted and model.get_output_embeddings() is not None:
                inputs["labels"] = ids
            if not is_training and "logits_to_keep" in accepted:
                inputs["logits_to_keep"] = logit_rows
            if past is not None:
                if (keyword := transformers_facts.cache_keyword(accepted)) is None:
                    raise InputError("It takes no cache.")
                inputs[keyword] = cache
            return (), inputs

        observed = attention.Observed(self._patterns)
        token = attention.OBSERVED.set(observed)
        if model.training != is_training:
            _set_mode(model, is_training)
        try:
            with (
                quietly(),
                torch.random.fork_rng(devices=[]),
                torch.inference_mode(False),
                torch.set_grad_enabled(is_training),
                _keeping_logit_rows(model, logit_rows),
                stepping(model, order.optimizer if order else None, self._target) as optimizers,
                self._blocks[setup.attention].traced_once(recorder, observed.calls),
            ):
                if order is not None:
                    hold_what_is_there(recorder, [model], optimizers)
                output = run_once(model, make_inputs, recorder, is_training, _loss, self._autocast, optimizers)
        finally:
            attention.OBSERVED.reset(token)
            for weight in tensors_held_in(model) if is_training else ():
                weight.grad = None
        tables = only_routed_work(recorder.tables(Provenance()), recorder.banks, batch * seq)
        tables = with_idle_towers(tables, model, recorder.index)
        if self._target.capability != "cpu":
            tables = with_scans_at_kernel_precision(tables)
        calls = [(recorder.index.by_id[id(call.module)].name, call) for call in observed.calls]
        cache = transformers_facts.cache_in(output or {})
        in_order = None if order is None else finished(recorder, tables, optimizers)
        return TracedRun(tables, calls, recorder.banks, cache, model, in_order)


def _set_mode(model: nn.Module, is_training: bool) -> None:
    """`train()` would have a loaded model choose hub kernels for meta tensors."""
    for module in modules_in(model):
        vars(module)["training"] = is_training


def _loss(output: Any) -> Any:
    """Where backward starts. A model with no head has only its hidden states."""
    return next((output[name] for name in ("loss", "logits") if name in output), output)


@contextlib.contextmanager
def _keeping_logit_rows(model: Any, rows: int | None) -> Iterator[None]:
    """Gives the output head only the last rows during a block.

    Some models compute logits for every position, whatever they are asked for.
    """
    head = model.get_output_embeddings() if rows is not None else None
    if not isinstance(head, nn.Module):
        yield
        return

    def last_rows(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        is_longer = args and args[0].ndim == 3 and rows is not None and args[0].size(1) > rows
        return (args[0][:, -(rows or 1) :], *args[1:]) if is_longer else None

    with head.register_forward_pre_hook(last_rows):
        yield

"""What a meter assumes of torch's private APIs. A failure here names the assumption that a release broke."""

import contextlib
import importlib
import sys
import threading

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import register_flop_formula

from flopmeter._torch import autograd, collectives, compiled, dispatch, hooks, taps, thread_state
from flopmeter._torch.quiet_mode import QuietMode, before_compiled_code, without_quiet_modes

pytestmark = pytest.mark.filterwarnings("ignore")


def test_a_tap_sees_every_thread_below_autocast_and_can_be_switched_off():
    @torch.library.custom_op("tapped::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    def kernel(keys, x):
        seen.append(x.dtype)
        return tap.run(keys & taps.KEYS_BELOW_A_TAP, x)

    twice.register_autocast("cpu", torch.bfloat16)
    (op,), seen, x = taps.overloads_of("tapped::twice"), [], torch.ones(1)
    assert taps.can_be_tapped(op) and not taps.can_be_tapped(torch.ops.aten.empty.memory_format)
    tap = taps.Tap(op, kernel)
    tap.switch_on()
    taps.use_up_the_warning_on_overriding(tap)
    thread = threading.Thread(target=twice, args=(x,))
    thread.start(), thread.join()
    tap.switch_off()
    assert twice(x) == 2
    tap.switch_on()
    with torch.autocast("cpu"):
        assert twice(x) == 2
    assert seen == [torch.float32, torch.bfloat16]
    register_flop_formula(torch.ops.tapped.twice)(lambda *_, **__: 0)
    assert "tapped::twice" in set(taps.names_with_flop_formulas()) & taps.names_of_libraries_ops()
    assert not taps.overloads_of("tapped::missing") and not taps.has_kernel_for_the_accelerator(op)


def test_a_global_hook_can_wrap_one_call_and_be_sent_away():
    def around(module, forward, *args, **kwargs):
        seen.append((type(module), list(kwargs)))
        return hook.run_without(forward, args, kwargs) + 1

    hook = hooks.HiddenHook(lambda module: around)
    model, seen = nn.Sequential(nn.Identity()), []
    hook.switch_on()
    assert model(input=torch.zeros(1)) == 1 and not nn.modules.module._has_any_global_hook()
    hooks.send_hidden_hooks_away()
    assert model(torch.zeros(1)) == 0 and hooks.are_hidden_hooks_away()
    hooks.bring_hidden_hooks_back()
    model(torch.zeros(1))
    hook.switch_off()
    assert model(torch.zeros(1)) == 0
    assert seen == [(nn.Sequential, ["input"]), (nn.Sequential, [])]


def test_a_step_hook_can_tell_a_nested_step_and_an_op_that_updates_weights():
    class Outer(torch.optim.SGD):
        def step(self):
            updating.append(autograd.is_updating_weights(sys._getframe()))
            super().step()

    nested, updating, weights = [], [autograd.is_updating_weights(sys._getframe())], [torch.ones(1, requires_grad=True)]
    torch.optim.SGD(weights)  # a class's step gets its hooks when the first instance is made
    optimizer = Outer(weights)
    optimizer.register_step_post_hook(lambda *_: nested.append(hooks.is_nested_step()))
    optimizer.step()
    assert (nested, updating) == ([True, False], [False, True])


def test_backward_passes_can_be_wrapped(monkeypatch):
    monkeypatch.setattr(torch.autograd, "_engine_run_backward", torch.autograd.graph._engine_run_backward)
    x, seen, listeners = torch.ones(1, requires_grad=True), [], []
    hooks.around_backward_passes(lambda run, *kinds: seen.append(kinds) or run(), listeners)
    (2 * x).backward()
    assert (seen, x.grad) == ([], 2)
    listeners.append("a meter")
    (2 * x).backward()
    assert torch.autograd.grad(3 * x, x, create_graph=True)[0] == 3
    assert seen == [(False, True), (True, False)]


def test_writes_function_modes_and_tracing_show():
    x = torch.ones(1)
    x.add_(1), x.data.add_(1)
    with torch.inference_mode():
        assert (hooks.times_written(x), hooks.times_written(torch.ones(1))) == (1, 0)
    assert not hooks.has_function_mode() and not hooks.is_jit_tracing()
    with torch.device("cpu"):
        assert hooks.has_function_mode()
        with hooks.without_torch_functions():
            assert not hooks.has_function_mode()


@pytest.mark.parametrize("reentrant", [False, True])
def test_recompute_shows_in_the_frames_and_new_nodes_can_be_marked(reentrant):
    def probe(*_):
        node = autograd.current_node()
        seen.append(node is not None and autograd.runs_forward_again(node, sys._getframe()))

    x, seen = torch.ones(1, requires_grad=True), []
    x.register_hook(probe)
    checkpoint(lambda x: probe() or x.sin().exp(), x, use_reentrant=reentrant).backward()
    assert seen == [False, True, False]
    earlier, number = x.sin(), autograd.next_sequence_number()
    nodes = autograd.nodes_since(number, [earlier.cos().exp()])
    nodes[0].metadata["mark"] = 1
    assert [(node.name(), node.metadata) for node in nodes] == [("ExpBackward0", {"mark": 1}), ("CosBackward0", {})]


def test_a_quiet_mode_goes_beneath_others_and_steps_aside():
    class Quiet(QuietMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return func(*args, **(kwargs or {}))

    quiet = Quiet()
    with torch.utils.flop_counter.FlopCounterMode(display=False):
        assert quiet.put_in() and dispatch.active_modes()[0] is quiet
    with without_quiet_modes():
        assert not dispatch.active_modes()
    assert dispatch.active_modes() == [quiet]
    assert quiet.take_out() and not dispatch.active_modes()
    quiet.put_in()
    before_compiled_code()
    is_compiled = torch.compile(lambda x: x + torch.compiler.is_dynamo_compiling(), backend="eager")(torch.zeros(1))
    quiet.take_out()
    assert is_compiled


@pytest.fixture
def unwrapped_afterwards(monkeypatch):
    """The wrappers are made to stay, so what they replace is put back here."""
    import torch._inductor.output_code
    import torch.export._trace

    monkeypatch.setattr(
        torch._dynamo.convert_frame,
        "compile_frame",
        getattr(torch._dynamo.convert_frame, "compile_frame", None),
        raising=False,
    )
    for holder, name in (
        (torch._dynamo.callback.CompilationCallbackHandler, "install_callbacks"),
        (torch.export._trace, "_export_to_torch_ir"),
        (torch._dynamo.eval_frame, "_callback_from_stance"),
        (torch._inductor.output_code.CompiledFxGraph, "__call__"),
        *((torch.cuda.CUDAGraph, name) for name in ("capture_begin", "capture_end", "replay")),
    ):
        monkeypatch.setattr(holder, name, getattr(holder, name))
    monkeypatch.setattr(compiled, "_told_of_calls", [])
    torch.compiler.reset()


def test_compilations_and_compiled_calls_are_told_and_marked_code_is_skipped(unwrapped_afterwards):
    @contextlib.contextmanager
    def around():
        seen.append("compiles")
        yield

    @hooks.never_compile
    def marked():
        return torch.compiler.is_dynamo_compiling()

    @hooks.compile_only_its_callees
    def between(x):
        return torch.compiler.is_dynamo_compiling(), inner(x)

    def inner(x):
        return x + torch.compiler.is_dynamo_compiling()

    seen, model = [], nn.Linear(1, 1)
    compiled.around_compilations(around)
    compiled.around_compiled_calls(lambda call: seen.append(call.function) or (lambda: seen.append("ends")))
    torch.compile(model, backend="eager")(torch.ones(1))
    assert (getattr(seen[0], "__self__", seen[0]), seen[1], seen[-1]) == (model, "compiles", "ends")
    assert not torch.compile(marked, backend="eager")()
    assert torch.compile(between, backend="eager")(torch.zeros(1)) == (False, 1)


def test_a_compiled_backward_lists_its_graph():
    loss = torch.compile(lambda x: (x @ x).sum(), backend="aot_eager")(torch.ones(2, 2, requires_grad=True))
    assert autograd.is_compiled_backward(loss.grad_fn)
    assert isinstance(compiled.compiled_function_of(loss.grad_fn), type)
    assert "tangents_1" in compiled.backward_listing(loss.grad_fn)


@pytest.mark.slow
def test_an_inductor_graph_lists_its_ops_with_their_types(unwrapped_afterwards):
    seen = []
    compiled.around_inductor_graphs(lambda graph, inputs, run: seen.append((graph, len(inputs))) or run())
    torch.compile(lambda x: x @ x)(torch.ones(20, 20))
    ((graph, inputs),) = seen
    assert 'mm: "f32[20, 20][20, 1]cpu" = torch.ops.aten.mm.default(' in graph.listing
    assert "extern_kernels.mm" in graph.source_code and inputs == 1


def test_a_cuda_graphs_methods_are_told(unwrapped_afterwards, monkeypatch):
    seen = []
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: "replayed")
    compiled.after_cuda_graph_methods(lambda *told: seen.append(told))
    assert (torch.cuda.CUDAGraph.replay("graph"), seen) == ("replayed", [("replay", "graph")])


def test_a_rendezvous_is_heard_before_the_group_is_there(tmp_path, monkeypatch):
    module, heard = sys.modules["torch.distributed.rendezvous"], []
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(module, "_rendezvous_helper", module._rendezvous_helper)
    collectives.before_meeting_other_ranks(lambda *ranks: heard.append((*ranks, torch.distributed.is_initialized())))
    torch.distributed.init_process_group("gloo", (tmp_path / "store").as_uri(), rank=0, world_size=1)
    torch.distributed.destroy_process_group()
    assert heard == [(0, 1, False)]


def test_a_process_group_counts_the_collectives_that_it_has_started(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    assert collectives.collectives_started() == 0
    torch.distributed.init_process_group("gloo", (tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        torch.distributed.all_reduce(torch.ones(1))
        assert collectives.collectives_started() == 0  # a group of one waits for nobody
        monkeypatch.setattr(torch.distributed.ProcessGroup, "size", lambda _: 2)
        assert collectives.collectives_started() == 1
    finally:
        monkeypatch.undo()
        torch.distributed.destroy_process_group()


def test_a_callback_queued_at_the_root_runs_after_the_gradients_and_before_those_queued_later(monkeypatch):
    def around(run, *_):
        remove = collectives.when_gradients_are_computed(run, lambda: seen.append(weight.grad.item()))
        run()
        seen.append(remove)

    weight, seen = torch.ones(1, requires_grad=True), []
    engine = torch.autograd.Variable._execution_engine
    weight.register_hook(lambda _: engine.queue_callback(lambda: seen.append("as DDP's")))
    monkeypatch.setattr(torch.autograd, "_engine_run_backward", torch.autograd.graph._engine_run_backward)
    hooks.around_backward_passes(around, ["a meter"])
    (3 * weight).sum().backward()
    assert seen[:2] == [3, "as DDP's"] and callable(seen[2])
    assert importlib.import_module("torch._dynamo.compiled_autograd").compiled_autograd_enabled is False


def test_a_loader_with_workers_gets_each_batch_through_one_method(monkeypatch):
    iterator, seen = torch.utils.data.dataloader._MultiProcessingDataLoaderIter, []
    monkeypatch.setattr(iterator, "_next_data", iterator._next_data)
    hooks.around_waits_for_workers(lambda fetch: seen.append(fetch()) or seen[-1])
    assert list(torch.utils.data.DataLoader([3, 4], batch_size=None, num_workers=1)) == seen == [3, 4]


def test_a_closure_runs_inside_its_optimizers_step():
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
    assert optimizer.step(hooks.running_step) is not None and hooks.running_step() is None


def test_an_export_goes_through_one_function(monkeypatch):
    trace, seen = importlib.import_module("torch.export._trace"), []
    monkeypatch.setattr(trace, "_export", trace._export)
    compiled.around_exports(lambda: contextlib.nullcontext(seen.append("export")))
    torch.export.export(torch.nn.Identity(), (torch.ones(1),))
    assert seen == ["export"]


def test_autograds_threads_come_back_after_the_last_block():
    first, second = thread_state.backward_on_this_thread(), thread_state.backward_on_this_thread()
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    assert not torch.autograd.is_multithreading_enabled()
    second.__exit__(None, None, None)
    assert torch.autograd.is_multithreading_enabled()

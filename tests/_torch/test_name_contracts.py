"""The names of torch's classes, files and events that flopmeter knows, and the places of its ops' arguments."""

import pytest
import torch
import torch.distributed as dist
from _torch.test_contracts import Log
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint

from flopmeter._torch import autograd, callers, compiled, graphs, higher_order, overrides, tensors
from flopmeter._torch.moulds import Mould

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_kinds_of_backward_node():
    x = torch.ones(2, 2, requires_grad=True)
    nodes = {
        autograd.is_reentrant_checkpoint: checkpoint(torch.sin, x, use_reentrant=True).grad_fn,
        autograd.is_sparse_product: torch.sparse.mm(torch.eye(2).to_sparse(), x).grad_fn,
        autograd.is_control_flow: torch.cond(torch.tensor(True), lambda x: x.sin(), lambda x: x.cos(), (x,)).grad_fn,
    }
    for is_its_kind, node in nodes.items():
        assert [other for other in nodes.values() if is_its_kind(other)] == [node]
    assert autograd.leaf_of(x.sin().grad_fn.next_functions[0][0]) is x and autograd.leaf_of(x.sin().grad_fn) is None


def test_clipping_and_the_engines_thread_show_in_the_frames():
    x = torch.ones(2, requires_grad=True)
    with Log(autograd.is_on_autograds_thread) as backward:
        x.sin().sum().backward()
    with Log(autograd.is_clipping_gradients) as clipping:
        x.cos()
        nn.utils.clip_grad_norm_([x], 1.0)
    assert not backward.seen["aten.cos.default"]  # on a CPU, backward runs where it was called
    assert not clipping.seen.pop("aten.cos.default") and all(clipping.seen.values())
    assert next(autograd.python_frames()).f_locals["x"] is x


def test_dtensor_runs_an_op_once_more_to_find_its_shape(one_rank):
    from torch.distributed.tensor import DTensor, Shard, distribute_tensor, init_device_mesh

    class Local(Log):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if DTensor in types:
                return NotImplemented
            if func is torch.ops.aten.mm.default:
                answers.append(autograd.is_finding_sharded_shapes())
            return func(*args, **(kwargs or {}))

    x, answers = distribute_tensor(torch.ones(7, 7), init_device_mesh("cpu", (1,)), [Shard(0)]), []
    with Local():
        x @ x
    assert answers == [True, False]


def test_a_pipelines_stage_is_found_from_inside_its_model(one_rank):
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    model, seen = nn.Linear(2, 2), []
    model.register_forward_hook(lambda *_: seen.append(callers.calling_stage()))
    model(torch.ones(1, 2))
    ScheduleGPipe(PipelineStage(model, 0, 1, torch.device("cpu")), 1).step(torch.ones(1, 2))
    assert seen == [(None, False), (0, True), (0, False)]


def test_a_data_loaders_worker_is_a_helper():
    loader = torch.utils.data.DataLoader(
        [0], num_workers=1, multiprocessing_context="fork", collate_fn=lambda _: callers.is_a_helper_process()
    )
    assert list(loader) == [True] and not callers.is_a_helper_process()


def test_wrapped_and_scripted_modules():
    layer = nn.Conv2d(3, 4, 3).eval()
    assert tensors.is_compile_wrapper(torch.compile(layer)) and not tensors.is_compile_wrapper(layer)
    if not hasattr(torch.jit, "script"):
        return
    traced = torch.jit.trace(layer, torch.ones(1, 3, 8, 8))
    assert tensors.class_name_of(traced) == tensors.class_name_of(torch.jit.script(layer)) == "Conv2d"
    assert not tensors.undispatched_ops(traced) and tensors.undispatched_ops(torch.jit.optimize_for_inference(traced))


class HigherOrderCalls(Log):
    """Keeps the arguments of each higher-order op."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if overrides.is_higher_order(func):
            self.seen[func.name()] = func, args
        return func(*args, **(kwargs or {}))


def test_control_flow_equals_its_plain_python():
    x, ops = torch.arange(3.0), torch.ops.higher_order
    with overrides.higher_order_ops_reaching(HigherOrderCalls), HigherOrderCalls() as calls:
        results = {
            "cond": ops.cond(torch.tensor(False), lambda x: (x.sin(),), lambda x: (x.cos(),), (x,)),
            "while_loop": ops.while_loop(lambda x: x.sum() < 9, lambda x: (x + 1,), (x,), ()),
            "scan": ops.scan(lambda total, x: [total + x, total * x], [torch.ones(())], [x], ()),
            "map_impl": ops.map_impl(lambda x: [2 * x], [x], ()),
        }
    for name, result in results.items():
        op, args = calls.seen[name]
        torch.testing.assert_close(list(higher_order.as_plain_ops(op)(*args)), list(result))
    assert not higher_order.is_an_empty_scan("scan", calls.seen["scan"][1])
    assert higher_order.is_an_empty_scan("scan", (None, [], [x[:0]], ()))
    assert higher_order.as_plain_ops(ops.flex_attention) is None


def test_the_arguments_of_flex_attention(monkeypatch):
    key = torch._C.DispatchKey.CompositeExplicitAutograd
    for name in higher_order.FLEX_OPS:  # the wrapper is made to stay
        kernels = getattr(torch.ops.higher_order, name).py_kernels
        monkeypatch.setitem(kernels, key, kernels[key])
    seen = []
    compiled.around_eager_flex_attention(lambda name, kernel, *args: seen.append((name, args)) or kernel(*args))
    q, k, v = torch.rand(3, 1, 1, 256, 16)
    mask = create_block_mask(lambda b, h, q, k: q >= k, 1, 1, 256, 256, device="cpu")
    result = flex_attention(q, k, v, block_mask=mask)
    torch.ops.higher_order.flex_attention._dispatch_cache.clear()
    ((name, args),) = seen
    call = higher_order.flex_call(name, args)
    assert call.query is q and call.key is k and call.value is v
    # Two rows of blocks. Each has a partial one on the diagonal, and the second a full one below it.
    blocks = call.block_mask
    assert (blocks.partial_counts.tolist(), blocks.full_counts.tolist()) == ([[[1, 1]]], [[[0, 1]]])
    assert (blocks.query_side, blocks.key_side, call.score_buffers, call.mask_buffers) == (128, 128, (), ())
    torch.testing.assert_close(overrides.written_out_flex_attention(*args)[0], result)


def test_the_arguments_of_flex_attentions_backward():
    import inspect

    names = list(inspect.signature(torch.ops.higher_order.flex_attention_backward.__call__).parameters)
    args = [tuple(range(17)) if name == "block_mask" else name for name in names]
    call = higher_order.flex_call("flex_attention_backward", args)
    assert (call.query, call.value, call.score_mod) == ("query", "value", "fw_graph")
    assert (call.score_buffers, call.mask_buffers) == ("score_mod_other_buffers", "mask_mod_other_buffers")
    assert call.block_mask.partial_counts == 2


def test_a_functions_context_is_its_node_from_the_start():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.metadata["mark"] = 1
            context.register_prehook(lambda _: seen.append(autograd.current_node().metadata))
            return 2 * x

        @staticmethod
        def backward(context, gradient):
            return 2 * gradient

    seen = []
    Double.apply(torch.ones((), requires_grad=True)).backward()
    assert seen == [{"mark": 1}] and "__init_subclass__" not in vars(torch.autograd.Function)


def test_a_graph_module_says_where_each_line_came_from():
    x = torch.ones(1, 2)
    exported = torch.export.export(nn.Sequential(nn.Linear(2, 2)), (x,)).module()
    with Log(lambda: graphs.running_line(exported)) as log:
        exported(x)
    assert graphs.origins_by_line(exported)[log.seen["aten.addmm.default"]] == [("0", "Linear")]


def test_torchscript_gives_up_its_hidden_convolutions():
    x = torch.ones(1, 3, 8, 8)
    optimised = torch.jit.optimize_for_inference(torch.jit.trace(nn.Conv2d(3, 4, 3).eval(), x))
    (call,) = graphs.hidden_convolutions(optimised, (x,))
    assert (call["weight"].shape, call["result"].shape) == ((4, 3, 3, 3), (1, 4, 6, 6))


def test_wrapped_and_packed_weights(one_rank):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    sharded = distribute_tensor(torch.ones(3), init_device_mesh("cpu", (1,)), [Shard(0)])
    assert tensors.wrapped_tensors(sharded)[0] is tensors.local_shard(sharded)
    assert not tensors.wrapped_tensors(torch.ones(3))
    for layer, shape in (
        (torch.ao.nn.quantized.Linear(4, 3), (3, 4)),
        (torch.ao.nn.quantized.Conv2d(2, 3, 1), (3, 2, 1, 1)),
    ):
        assert sum(map(tensors.is_torchs_quantised_layer, layer.modules())) == 1
        assert tensors.unpacked_weights(layer)["weight"].shape == shape


def test_views_are_told_from_their_bases():
    base = torch.ones(4)
    assert tensors.is_a_view(base[1:]) and not tensors.is_a_view(base)


def test_a_models_parts_and_tensors_are_those_that_torch_lists():
    shared = nn.BatchNorm1d(3)
    model = nn.Sequential(nn.Sequential(nn.Linear(2, 3, bias=False), shared), nn.ReLU(), shared)
    model[1].register_module("absent", None)
    assert tensors.modules_in(model) == list(model.modules())
    assert set(tensors.tensors_held_in(model)) == {*model.parameters(), *model.buffers()}


def test_a_modules_own_attributes_hooks_and_structure():
    with torch.device("meta"):
        original = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))
    assert tensors.attributes_of(original[0]) == [("in_features", 2), ("out_features", 3)]
    mould, copy = Mould(original), object.__new__(nn.Sequential)
    original[0].changed_later = True
    mould.fill(copy)
    assert not hasattr(copy[0], "changed_later")
    assert repr(copy) == repr(original) and copy.state_dict().keys() == original.state_dict().keys()
    assert all(type(weight) is nn.Parameter and weight.requires_grad for weight in copy.parameters())
    assert not set(map(id, copy.parameters())) & set(map(id, original.parameters()))
    for register in (copy.register_forward_hook, copy.register_forward_pre_hook, copy.register_full_backward_hook):
        with register(print):
            assert tensors.has_hooks(copy) and not tensors.has_hooks(original)

"""What flopmeter assumes of torch's private APIs. A failure here names the assumption that a release broke."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from flopmeter._torch import autograd, copying, dispatch, hooks, overrides, products, symbolic, tensors
from flopmeter.symbolic.sizes import SizeTrace

aten = torch.ops.aten


class Log(dispatch.Mode):
    def __init__(self, probe=lambda: None):
        super().__init__()
        self.probe, self.seen = probe, {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen[str(func)] = self.probe()
        return func(*args, **(kwargs or {}))


def test_modes_stack_and_can_be_set_aside():
    with Log() as outer, Log(dispatch.modes_below) as inner:
        assert dispatch.active_modes() == [outer, inner]
        torch.ones(1)
        with dispatch.unobserved():
            torch.zeros(1)
        with dispatch.without_modes():
            torch.rand(1)
    assert (inner.seen, dispatch.active_modes()) == ({"aten.ones.default": 1}, [])


def test_schemas():
    schema = dispatch.schema_of(aten.add.out)
    assert (schema.name, schema.overload, schema.outs, schema.mutated) == ("aten::add", "out", ("out",), ())
    assert schema.bind((1, 2), {"out": 3}) == {"self": 1, "other": 2, "alpha": 1, "out": 3}
    assert dispatch.schema_of(aten.add_.Tensor).mutated == ("self",)
    assert dispatch.schema_of(aten.t.default).is_view and dispatch.schema_of(aten.linear.default).is_composite
    assert "dynamic_output_shape" in dispatch.schema_of(aten.nonzero.default).tags


def test_a_composite_runs_as_its_parts_unless_the_backend_has_a_kernel():
    x = torch.rand(2, 2)
    with torch.inference_mode(), Log() as log:
        dispatch.composite_for(aten.linear.default, [x])(x, x, None)
    assert "aten.t.default" in log.seen and "aten.linear.default" not in log.seen
    assert dispatch.composite_for(aten.silu_backward.default, [x]) is None


def test_decompositions_and_flop_formulas_are_found():
    assert dispatch.decomposition_of(aten.silu.default)(torch.zeros(1)) == 0
    assert (
        dispatch.registered_flop_formula(aten.mm.default)(torch.rand(2, 3), torch.rand(3, 4), out_val=torch.rand(2, 4))
        == 48
    )


def test_tracing_faking_and_transforms_are_detected():
    from torch._subclasses import FakeTensorMode
    from torch.distributed.tensor import DTensor
    from torch.fx.experimental.proxy_tensor import make_fx

    answers = []

    def probe(x):
        answers.append((dispatch.is_tracing(), dispatch.is_transforming(), dispatch.in_forward_mode()))
        return x

    x = torch.rand(2)
    probe(x), make_fx(probe)(x), torch.vmap(probe)(x), torch.func.jvp(probe, (x,), (x,))
    assert answers == [(False, False, False), (True, False, False), (False, True, False), (False, True, True)]
    with FakeTensorMode():
        assert dispatch.is_faking() and tensors.is_fake(torch.rand(1))
    assert dispatch.unwraps_itself(DTensor) and not dispatch.unwraps_itself(torch.Tensor)


def test_nodes_are_numbered_in_order_and_current_during_backward():
    x = torch.rand(2, requires_grad=True)
    number = autograd.next_sequence_number()
    y = x.sin().sum()
    with Log(
        lambda: (
            autograd.is_in_backward(),
            (node := autograd.current_node()) and autograd.sequence_number(node),
        )
    ) as log:
        y.backward()
    assert log.seen["aten.cos.default"] == (True, number)
    assert log.seen["aten.detach.default"][1] >= 1 << 63  # the leaf's node, which also must dispatch something


@pytest.mark.parametrize("reentrant", [False, True])
def test_recompute_is_told_from_backward(reentrant):
    def probe():
        node = autograd.current_node()
        return node is not None and autograd.is_recomputing("Checkpoint" in type(node).__name__)

    regions = []
    y = checkpoint(
        lambda x: regions.append(autograd.checkpoint_region()) or x.sin().exp(),
        torch.rand(2, requires_grad=True),
        use_reentrant=reentrant,
    )
    with Log(probe) as log:
        y.sum().backward()
    assert (log.seen["aten.sin.default"], log.seen["aten.cos.default"]) == (True, False)
    assert (regions[0] is None) == reentrant


def test_the_engine_says_which_gradients_it_wants():
    a, b = (torch.rand(2, requires_grad=True) for _ in range(2))
    y = (a * b).sum()
    with Log(lambda: [autograd.gradient_is_required(tensor) for tensor in (a, b)]) as log:
        torch.autograd.grad(y, a)
    assert log.seen["aten.mul.Tensor"] == [True, False]


def test_math_attention_can_be_overridden_and_put_back():
    q, calls = torch.rand(1, 2, 4), []
    with sdpa_kernel(SDPBackend.MATH):
        with overrides.math_attention_through(
            lambda *args, **kwargs: calls.append(args) or overrides.math_attention(*args, **kwargs)
        ):
            watched = F.scaled_dot_product_attention(q, q, q, is_causal=True)
        assert torch.equal(watched, F.scaled_dot_product_attention(q, q, q, is_causal=True))
    assert [args[5] for args in calls] == [True]


def test_higher_order_autograd_can_be_overridden_and_put_back():
    cond, arguments = (
        torch.ops.higher_order.cond,
        (torch.tensor(True), torch.sin, torch.cos, (torch.zeros(1),)),
    )
    with overrides.higher_order_autograd_through({"cond": lambda original, *args: "ours"}):
        assert cond(*arguments) == "ours"
    assert cond(*arguments) == overrides.dense_kernel(cond)(*arguments) == 0
    assert overrides.is_higher_order(cond) and not overrides.is_higher_order(aten.mm.default)


def test_flex_and_scan_helpers():
    indices = (torch.arange(1), torch.arange(1), torch.arange(3), torch.arange(3))
    assert overrides.flex_mask(lambda b, h, q, k: q >= k, indices, ()).sum() == 6
    bias = torch.rand(3, requires_grad=True)
    assert overrides.flex_score_probe(lambda score, b, h, q, k: score + bias[k], torch.rand(1), ()).requires_grad
    assert overrides.associative_scan(lambda a, b: [a + b], [torch.ones(4)], ())[0].tolist() == [1, 2, 3, 4]


@pytest.mark.filterwarnings("ignore")
def test_layouts_and_packed_weights():
    assert tensors.nested_shapes(torch.nested.nested_tensor([torch.rand(2, 3), torch.rand(1, 3)])) == [
        [2, 3],
        [1, 3],
    ]
    for sparse in (torch.eye(3).to_sparse(), torch.eye(3).to_sparse_csr(), torch.eye(3).to_sparse_csc()):
        assert tensors.sparse_parts(sparse)[0].numel() == 3
    weight, bias = tensors.packed_weight_and_bias(torch.ao.nn.quantized.Linear(4, 3)._packed_params._packed_params)
    assert (weight.shape, bias.shape) == ((3, 4), (3,))


def test_module_internals():
    norm, lazy = nn.BatchNorm1d(2), nn.LazyLinear(2)
    assert tensors.children_of(torch.compile(norm)) == [("", norm)]
    assert [name for name, _ in tensors.parameters_of(norm)] == ["weight", "bias"]
    assert tensors.buffers_of(norm)["running_mean"] is norm.running_mean
    assert tensors.is_initialising(lazy)
    calls = []
    with hooks.around_every_module(*[lambda *arguments: calls.append(len(arguments))] * 2):
        lazy(torch.rand(1))
    assert calls == [2, 4] and not tensors.is_initialising(lazy) and not nn.modules.module._has_any_global_hook()


def test_meta_tensors_carry_symbolic_sizes():
    size = SizeTrace({"n": 10}).size("n")
    with symbolic.symbolic_kernels():
        x = torch.empty(symbolic.symbolic_int(size), 3, device="meta")
        rows = torch.cat([x, x[1:]]).size(0)
    assert tensors.value_behind(rows).polynomial == (2 * size - 1).polynomial
    assert tensors.hint_behind(rows) == 2 * 10 - 1


def test_backward_passes_and_autocast_are_told_apart():
    x, passes = torch.ones(1, requires_grad=True), []
    x.register_hook(lambda _: passes.append(autograd.current_backward_pass()))
    (2 * x).backward(), (2 * x).backward()
    assert autograd.current_backward_pass() == -1 < passes[0] < passes[1]
    assert not hooks.any_autocast()
    with torch.autocast("cpu"):
        assert hooks.any_autocast()


def test_a_copy_leaves_compiled_code_behind():
    layer = nn.Linear(2, 2)
    layer.register_forward_hook(print)
    layer.compile()
    state = copying.copyable_state(layer)
    assert list(state["_forward_hooks"].values()) == [print] and not any("compiled" in name for name in state)
    assert copying.plain_class(layer) is nn.Linear and not copying.is_sharded_by_fsdp(layer)
    assert not copying.is_split_across_ranks(layer)


def test_a_products_node_keeps_its_left_operand():
    left = torch.ones(2, 3)
    assert (
        autograd.saved_left_operand(torch.addmm(torch.ones(4), left, torch.ones(3, 4, requires_grad=True)).grad_fn)
        is left
    )


def test_a_step_that_has_returned_is_told_from_one_that_runs():
    ended = []

    class Checking(torch.optim.SGD):
        def step(self):
            check(), (lambda: check())()

    check = autograd.when_the_step_has_returned(lambda: ended.append(True))
    Checking([torch.ones(1, requires_grad=True)]).step()
    assert not ended
    with autograd.profiler_range("a range"):
        check()
    assert ended


def test_narrow_products_run():
    ones = torch.ones(32, 32, dtype=torch.int8)
    assert products.int8_product(ones, ones)().eq(32).all()
    assert products.quantised_product(ones, ones)().int_repr().eq(32).all()
    narrow = ones.to("meta", torch.float8_e4m3fn)
    assert products.fp8_product(narrow, narrow.t())().dtype == torch.bfloat16
    assert dispatch.runner_of(aten.neg.default)(ones).eq(-1).all()


def test_the_first_weight_is_the_first_parameter():
    inner = nn.Sequential(nn.ReLU(), nn.Sequential(nn.LayerNorm(2, elementwise_affine=False), nn.Linear(2, 2)))
    model = nn.Sequential(inner, nn.Linear(2, 2))
    assert tensors.first_weight_in(model) is next(model.parameters())
    assert tensors.first_weight_in(nn.ReLU()) is None


def test_a_mode_sees_the_range_around_an_optimizers_step_end_even_if_the_step_raises():
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters())
    with Log() as log, pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)
    assert list(log.seen)[-1].startswith("profiler._record_function_exit")

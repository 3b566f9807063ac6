import contextlib
import operator

import pytest
import torch
import torch.nn.functional as F
from programs.cases import CASES
from programs.models import mlp
from torch import nn

import flopmeter as fm

SPELLINGS = {
    "operator": lambda name, x, y: getattr(operator, name.replace("div", "truediv"))(x, y),
    "function": lambda name, x, y: getattr(torch, name)(x, y),
    "method": lambda name, x, y: getattr(x, name)(y),
    "reflected": lambda name, x, y: getattr(operator, name.replace("div", "truediv"))(2, x),
    "in place": lambda name, x, y: getattr(operator, "i" + name.replace("div", "truediv"))(x, y),
    "out": lambda name, x, y: getattr(torch, name)(x, y, out=torch.empty(20)),
    "foreach": lambda name, x, y: getattr(torch, f"_foreach_{name}")([x[:5], x[5:]], [y[:5], y[5:]]),
    "foreach in place": lambda name, x, y: getattr(torch, f"_foreach_{name}_")([x[:5], x[5:]], 3.0),
}


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("name", ["add", "sub", "mul", "div"])
def test_every_spelling_is_one_flop_per_element(name, spelling, mode):
    with mode():
        report = fm.count(SPELLINGS[spelling], name, torch.rand(20), torch.rand(20))
    ops = 2 if (name, spelling) == ("div", "reflected") else 1  # a reciprocal and a product
    assert report.flops == 20 * ops
    assert sum(row.cost.calls for row in report.rows if row.cost.flops) == ops


def test_residual_linear():
    fc = nn.Linear(10, 10, bias=False)
    assert fm.count(lambda x: x + fc(x), torch.rand(1, 10)).flops == 2 * 10 * 10 + 10


def test_linear_forward_and_backward():
    report = fm.count(nn.Linear(50, 4), torch.rand(16, 50, requires_grad=True), backward=True)
    assert report.where(phase="forward").matmul_flops == 2 * 16 * 50 * 4 == 6400
    assert report.where(phase="backward").matmul_flops == 12800
    assert report.where(phase="forward").flops == 6400 + 16 * 4
    assert report.where(phase="forward").bytes == 4 * (16 * 50 + 50 * 4 + 4 + 16 * 4)
    assert report.where(phase="backward").flops == 12800 + (16 - 1) * 4
    assert report.macs == (6400 + 12800) // 2


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", CASES)
def test_programs_that_trip_other_counters(name):
    build, matmul_flops = CASES[name]
    torch.manual_seed(0)
    plain = build()()
    torch.manual_seed(0)
    program, results = build(), []
    report = fm.count(lambda: results.append(program()))
    assert (report.matmul_flops, report.unknown) == (matmul_flops, [])
    if plain is not None:
        values = [result.values() if result.is_nested else result for result in (plain, results[0])]
        torch.testing.assert_close(*values)


def test_a_loss_function_is_counted():
    target = torch.rand(4, 3)
    plain = fm.count(mlp(), torch.rand(4, 6), backward=True)
    with_loss = fm.count(mlp(), torch.rand(4, 6), backward=True, loss=lambda y: F.mse_loss(y, target))
    assert with_loss.flops - plain.flops == (2 + 1 + 3) * 12  # subtract and square, the mean, the gradient


def test_backward_starts_from_the_outputs_own_loss():
    used, unused = nn.Linear(6, 5), nn.Linear(6, 7)
    x = torch.rand(4, 6)
    own = fm.count(lambda: {"loss": used(x).sum(), "other": unused(x)}, backward=True)
    every = fm.count(lambda: {"first": used(x).sum(), "other": unused(x)}, backward=True)
    assert own.where(phase="backward").matmul_flops == 2 * 4 * 6 * 5
    assert every.where(phase="backward").matmul_flops == 2 * 4 * 6 * (5 + 7)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_backward_is_counted_whatever_the_callers_grad_mode(mode):
    model, x = nn.Linear(6, 5), torch.rand(4, 6)
    with mode():
        assert fm.count(model, x, backward=True).matmul_flops == 2 * (2 * 4 * 6 * 5)


def test_counts_past_64_bits():
    a = torch.empty(2**22, 2**22, device="meta")
    assert fm.count(torch.mm, a, a).flops == 2 * 2**66


def test_tied_shared_and_frozen_parameters():
    shared = nn.Linear(8, 8)
    model = nn.Sequential(nn.Embedding(21, 8), shared, shared, nn.Linear(8, 21, bias=False).half().float())
    model[3].weight = model[0].weight
    shared.bias.requires_grad_(False)
    report = fm.count(model, torch.zeros(2, dtype=torch.long))
    assert (report.params, report.trainable_params) == (21 * 8 + 8 * 8 + 8, 21 * 8 + 8 * 8)
    assert report.param_bytes == 4 * report.params
    assert report["0"].params == report["3"].params == 21 * 8
    assert sum(part.params for part in report.by("module").values()) == report.params
    assert report["1"].matmul_flops == 2 * (2 * 2 * 8 * 8)


def test_lazy_modules_count_their_work_and_not_their_initialisation():
    model = nn.Sequential(nn.LazyLinear(5), nn.LazyBatchNorm1d())
    first, second = (fm.count(model, torch.rand(4, 6)) for _ in range(2))
    assert first.params == 6 * 5 + 5 + 2 * 5
    assert first.totals == second.totals
    assert model[1].running_mean.count_nonzero() == 0


def test_a_lazy_module_that_never_ran_is_noted():
    model = nn.Linear(2, 2)
    model.spare = nn.LazyLinear(3)
    assert any("lazy" in note for note in fm.count(model, torch.rand(2)).notes)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fm.count(torch.rand(3)), fm.InputError, r"count\(model, x\)"),
        (lambda: fm.count(mlp(), input_ids=1), TypeError, "kwargs="),
        (lambda: fm.count(mlp(), backwards=True), TypeError, "Did you mean backward"),
        (lambda: fm.count(mlp(), loss=torch.sum), fm.InputError, "backward=True"),
        (lambda: fm.count(torch.relu, torch.rand(2), backward=True), fm.InputError, "requires a gradient"),
        (lambda: fm.record(3), fm.InputError, "flopmeter.count"),
        (lambda: fm.record().report, fm.InputError, "Nothing has been recorded"),
    ],
)
def test_misuse_names_the_remedy(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_wrong_shape_names_the_module_and_both_shapes(device):
    model = nn.Sequential(nn.Linear(6, 9), nn.Sequential(nn.Linear(10, 3))).to(device)
    with pytest.raises(fm.ShapeError, match=r"'1\.0'.*\(4, 9\).*\(3, 10\)"):
        fm.count(model, torch.rand(4, 6))

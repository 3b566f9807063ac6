import pytest
import torch
from programs.models import mlp
from torch import nn
from torch.utils.checkpoint import checkpoint

import flopmeter as fm

UNIT = 2 * 4 * 6 * 6  # one product of a 4x6 input and a 6x6 weight


def own_products(report, phase, column="flops"):
    parts = report.where(phase=phase, kind="matmul").by("module")
    return {name: getattr(part, column) / UNIT for name, part in parts.items() if getattr(part, column)}


def inputs():
    return torch.rand(4, 6, requires_grad=True)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(6, 6) for _ in range(3))

    def forward(self, x):
        return self.a(x) + self.b(x) + self.c(x) + self.a(x)


def test_branches_on_one_input_get_their_own_backward():
    assert own_products(fm.count(Branches(), inputs(), backward=True), "backward") == {"a": 4, "b": 2, "c": 2}


def test_a_custom_functions_backward_goes_to_its_module():
    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x

        @staticmethod
        def backward(ctx, gradient):
            return gradient @ torch.eye(6)

    class Reversal(nn.Module):
        def forward(self, x):
            return Reverse.apply(x)

    report = fm.count(nn.Sequential(Reversal(), nn.Linear(6, 6)), inputs(), backward=True)
    assert own_products(report, "backward") == {"0": 1, "1": 2}


class Checkpointing(nn.Module):
    def __init__(self, inner, reentrant):
        super().__init__()
        self.weight, self.inner, self.reentrant = nn.Parameter(torch.rand(6, 6)), inner, reentrant

    def forward(self, x):
        return checkpoint(lambda x: self.inner(x @ self.weight).tanh(), x, use_reentrant=self.reentrant)


@pytest.mark.parametrize("reentrant", [False, True])
def test_recompute_goes_to_the_module_that_ran_it(reentrant):
    model = nn.Sequential(Checkpointing(nn.Sequential(nn.Linear(6, 6), nn.Tanh()), reentrant))
    report = fm.count(model, inputs(), backward=True)
    assert own_products(report, "forward") == {"0": 1, "0.inner.0": 1}
    assert own_products(report, "backward") == {"0": 2, "0.inner.0": 2}
    assert own_products(report, "recompute", "hardware_flops") == {"0": 1, "0.inner.0": 1}
    assert report.where(phase="recompute").flops == 0 < report.where(phase="recompute").bytes


def test_recompute_goes_to_the_caller_of_a_module_that_has_just_run_outside_the_checkpoint():
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.Linear(6, 6)

        def again(self, x):
            torch.ones(4, 6) @ torch.ones(6, 6)  # needs no gradient, so it makes no node
            return self.inner(x)

        def forward(self, x):
            return checkpoint(self.again, self.inner(x), use_reentrant=False)

    report = fm.count(Twice(), inputs(), backward=True)
    assert own_products(report, "recompute", "hardware_flops") == {"": 1}  # it stops once the inputs are saved


@pytest.mark.parametrize("outer", [False, True])
@pytest.mark.parametrize("inner", [False, True])
@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_nested_checkpoints_need_no_more_flops(outer, inner):
    report = fm.count(Checkpointing(Checkpointing(nn.Linear(6, 6), inner), outer), inputs(), backward=True)
    assert report.matmul_flops == 3 * 3 * UNIT


def test_double_backward_stays_with_its_module():
    model = nn.Sequential(nn.Linear(6, 6, bias=False), nn.Tanh())

    def penalty(x):
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        slope.square().sum().backward(inputs=[model[0].weight])

    assert own_products(fm.count(penalty, inputs()), "backward") == {"0": 1 + 3}


def test_accumulating_a_gradient_belongs_to_the_parameters_module():
    model = mlp()
    with fm.record(model) as recording:
        for _ in range(2):
            model(torch.rand(4, 6)).sum().backward()
    assert recording.report["2"].where(op=["add", "add_"]).flops == 10 * 3 + 3


def test_a_closure_is_forward_and_clipping_is_optimizer():
    model = nn.Linear(6, 6, bias=False)
    optimizer = torch.optim.SGD(model.parameters())

    def closure():
        (model(inputs()) @ torch.eye(6)).sum().backward()

    with fm.record(model) as recording:
        optimizer.step(closure)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    phases = recording.report.by("phase")
    assert (phases["forward"].matmul_flops, phases["backward"].matmul_flops) == (2 * UNIT, 3 * UNIT)
    assert phases["optimizer"].flops == pytest.approx((2 + 2 + 1) * 36, abs=8)  # the step, the norm, the scale


def test_work_after_a_failed_step_is_not_the_optimizers():
    class Failing(torch.optim.SGD):
        def step(self):
            raise ValueError

    optimizer = Failing(mlp().parameters())
    with fm.record() as recording:
        with pytest.raises(ValueError):
            optimizer.step()
        torch.rand(20) + 1
    assert recording.report.where(phase="forward").flops == 20


def test_wrappers_add_nothing_to_names():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model = torch.compile(nn.Sequential(checkpoint_wrapper(nn.Sequential(torch.compile(nn.Linear(6, 6))))))
    report = fm.count(model, inputs(), backward=True)
    assert [(module.name, module.type) for module in report.modules][-1] == ("0.0", "Linear")
    assert own_products(report, "backward") == {"0.0": 2}


def test_modules_are_named_without_a_model():
    model, criterion = mlp(), nn.MSELoss()
    with fm.record() as one:
        model[0](torch.rand(4, 6))
        criterion(model(torch.rand(4, 6)), torch.rand(4, 3))
    assert one.report["0"].matmul_flops == 2 * (2 * 4 * 6 * 10)
    assert one.report["MSELoss"].flops == 3 * 12
    first, second = nn.Linear(6, 6), nn.Linear(6, 6)
    two = fm.count(lambda: second(first(inputs())))
    assert own_products(two, "forward") == {"Linear": 1, "Linear#2": 1}
    assert two.params == 2 * 42


def test_rows_follow_call_sites_and_not_steps():
    def rows(steps):
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters())
        with fm.record(model) as recording:
            for _ in range(steps):
                nn.ReLU()(model(torch.rand(4, 6))).sum().backward()
                optimizer.step()
        return len(recording.report.rows)

    assert rows(3) == rows(30)

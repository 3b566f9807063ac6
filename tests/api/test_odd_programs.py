"""Programs that hide their modules, copy them, draw at random, or read what a weightless run has to make up."""

import copy
import random
import threading

import pytest
import torch
from torch import nn

import flopmeter as fm

pytestmark = pytest.mark.filterwarnings("ignore")


def test_gradients_inside_a_custom_backward_are_backward_work():
    field = nn.Linear(10, 10, bias=False)

    class Adjoint(nn.Module):
        def forward(self, x, gradient):
            with torch.enable_grad():
                x = x.detach().requires_grad_()
                return torch.autograd.grad(field(x), (x, field.weight), gradient)[0]

    class Step(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.x = x
            return field(x)

        @staticmethod
        def backward(context, gradient):
            return adjoint(context.x, gradient)

    adjoint = Adjoint()
    report = fm.count(Step.apply, torch.rand(5, 10, requires_grad=True), backward=True)
    assert (report.macs, report.where(phase="recompute").hardware_flops) == (3 * 500, 2 * 500)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="torch_geometric needs TorchScript")
def test_a_size_that_follows_from_an_inputs_values_stays_in_the_formula():
    from torch_geometric.nn import GCNConv

    def inputs(n, e):  # no edge is a loop
        return torch.rand(n, 4), torch.stack([torch.randint(0, 5, (e,)), torch.randint(5, 10, (e,))])

    layer = GCNConv(4, 8)
    assert fm.derive(layer, inputs, n=10, e=20)(n=50, e=900).flops == fm.count(layer, *inputs(50, 900)).flops


class Holding(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.layer, self.run = nn.Linear(8, 8), run

    def forward(self, x):
        return self.run(self.layer, x)


def test_a_copy_of_its_own_layer_adds_no_parameters_and_a_hidden_layer_does():
    x, hidden = torch.rand(2, 8), copy.deepcopy(nn.Linear(8, 8))
    assert fm.count(Holding(lambda layer, x: copy.deepcopy(layer).double()(x.double())), x).params == 72
    assert fm.count(Holding(lambda layer, x: hidden(x)), x).params == 2 * 72


def test_a_parameter_that_stayed_off_the_meta_device():
    with torch.device("meta"):
        model = Holding(lambda layer, x: layer(x) + model.position.sin())
        model.position = nn.Parameter(torch.Tensor(8))
    assert fm.count(model, torch.rand(4, 8), backward=True).macs == 2 * 4 * 64
    assert model.position.grad is None and model.position.is_cpu


def test_an_exported_program_has_its_modules():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Sequential(nn.ReLU(), nn.Linear(8, 4))), torch.rand(1, 8)
    report = fm.count(torch.export.export(model, (x,)).module(), x, backward=True)
    assert (report["0"].macs, report["1.1"].macs, report["1"].where(op="relu").flops) == (2 * 64, 3 * 32, 8)
    assert {module.name: module.type for module in report.modules}["1.1"] == "Linear"


def test_torchscript_that_is_optimised_for_inference():
    model, x = (
        nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 4, 3, stride=2)).eval(),
        torch.rand(1, 3, 9, 9),
    )
    optimised = torch.jit.optimize_for_inference(torch.jit.trace(model, x))
    assert fm.count(lambda: (optimised(x), optimised(x))).macs == 2 * (16 * 7 * 7 * 27 + 4 * 3 * 3 * 144)


def test_torchscript_traces_after_a_meter_has_run():
    layer, x = nn.Conv2d(3, 4, 3), torch.rand(1, 3, 8, 8)
    with fm.Meter(layer, peak=1e18) as meter, meter.step():
        layer(x)
    assert torch.equal(torch.jit.trace(layer, x)(x), layer(x))


def test_another_threads_draws_are_not_repeated():
    def program(x):
        thread = threading.Thread(target=lambda: draws.append(torch.rand(1).item()))
        thread.start(), thread.join()
        return x + 1

    draws = []
    fm.count(program, torch.ones(2))
    assert draws[0] != torch.rand(1).item()


@pytest.mark.parametrize(
    ("skips", "is_noted"),
    [
        (lambda: torch.rand([]) < 0.5, True),
        (lambda: torch.rand(1).item() < 0.5, True),
        (lambda: torch.empty(3).uniform_()[1] > 0.5, True),
        (lambda: random.random() < 0.5, True),
        (lambda: torch.rand([]) < 0.0, False),
        (lambda: nn.functional.dropout(torch.ones(4, requires_grad=True)).isnan().numel() == 0, False),
    ],
)
def test_a_random_branch_is_noted(skips, is_noted):
    report = fm.count(Holding(lambda layer, x: x + 1 if skips() else layer(x)), torch.ones(8))
    assert any("random" in note for note in report.notes) == is_noted


def weightless(run):
    return fm.count(Holding(run).to("meta"), torch.ones(1, 8, 4, 8))


@pytest.mark.parametrize(
    ("run", "is_noted"),
    [
        (lambda layer, x: f"{2 * layer(x).mean().item():.3f} {layer(x).sum():.1f}", False),
        (lambda layer, x: x * layer(x).std().item(), False),
        (lambda layer, x: layer(x)[0, 0].tolist(), False),
        (lambda layer, x: x if layer(x).mean().item() + 1 > 0 else None, True),
        (lambda layer, x: x if layer(x).mean() > 0 else None, True),
        (lambda layer, x: x[: int(layer(x).mean().item())], True),
        (lambda layer, x: nn.functional.interpolate(x, scale_factor=2 * layer(x).mean().item()), True),
    ],
)
def test_a_made_up_value_is_noted_where_it_decides_something(run, is_noted):
    place = f"test_odd_programs.py, line {run.__code__.co_firstlineno}"
    assert [place in note for note in weightless(run).notes if "made up" in note] == ([True] if is_noted else [])


@pytest.fixture
def slow_turns(monkeypatch):
    """Makes each reading of the clock a second later than the last."""
    from flopmeter.capture.weightless import made_up

    seconds = iter(range(10**6))
    monkeypatch.setattr(made_up, "time", type("Clock", (), {"monotonic": lambda: next(seconds)}))


def until_converged(layer, x):
    error = 1.0
    while error > 0:
        error = layer(x).abs().max().item()


def until_the_last_token(layer, x):
    while True:
        if layer(x).flatten().argmax() == 0:
            break


def for_some_turns(layer, x):
    for _ in range(30):
        if layer(x).max() < 0:
            break
    turn = 0
    while turn < 30 and layer(x).max() > 0:
        turn += 1


@pytest.mark.parametrize("loop", [until_converged, until_the_last_token])
def test_a_loop_that_needs_values_to_end_is_stopped(slow_turns, loop):
    with pytest.raises(fm.InputError, match=r"test_odd_programs\.py, line \d+.*real weights"):
        weightless(loop)


def test_a_loop_with_a_last_turn_runs_to_it(slow_turns):
    assert weightless(for_some_turns).macs == 60 * 32 * 64

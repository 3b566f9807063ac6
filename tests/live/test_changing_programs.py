"""Programs that a count on the side could miscount, or disturb."""

import random
import threading

import numpy as np
import pytest
import torch
from programs.training import Graphs
from torch import nn

import flopmeter as fm

X, STEPS = torch.ones(8, 6), 12
PRODUCT = 2 * 8 * 6 * 6
SEEN = []


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()


def layers(number):
    return nn.Sequential(*(nn.Linear(6, 6) for _ in range(number)))


def metered(model, loss_at, steps=STEPS):
    meter, optimizer = fm.Meter(model, peak=1e15), torch.optim.SGD(model.parameters(), 1e-3)
    for step in range(steps):
        with meter.step():
            loss_at(step).backward()
            optimizer.step()
    return meter.read()


def test_a_compiled_loss_with_an_optimizer_is_estimated_at_every_step():
    model, graphs = layers(2), Graphs()
    loss = torch.compile(lambda: model(X).sum(), backend=graphs)
    reading = metered(model, lambda _: loss())
    assert (reading.matmul_flops, reading.estimated_steps) == (STEPS * 5 * PRODUCT, STEPS)
    assert (graphs.compiled, graphs.runs) == (1, STEPS - 1)


@pytest.mark.parametrize("is_given", [True, False])
def test_a_sequential_compiled_in_place_compiles_once(is_given):
    model, graphs = layers(2), Graphs()
    model.compile(backend=graphs)
    meter = fm.Meter(model if is_given else None, peak=1e15)
    for _ in range(STEPS):
        with meter.step():
            model(X).sum().backward()
    assert (meter.read().matmul_flops, graphs.compiled, graphs.runs) == (STEPS * 5 * PRODUCT, 1, STEPS)


def test_globals_closures_and_generators_are_left_as_the_program_left_them():
    calls, generators = 0, (np.random.default_rng(0), random.Random(0), torch.Generator().manual_seed(0))

    def draw(numpys, pythons, torchs):
        return numpys.random(), pythons.random(), torch.rand((), generator=torchs).item()

    class Chatty(nn.Linear):
        def forward(self, x):
            nonlocal calls
            calls += 1
            SEEN.append((x.device.type, *draw(*generators)))
            return super().forward(x)

    model, fresh = Chatty(6, 6), (np.random.default_rng(0), random.Random(0), torch.Generator().manual_seed(0))
    metered(model, lambda step: model(X[: 1 + step % 8]).sum())
    assert calls == STEPS
    assert SEEN == [("cpu", *draw(*fresh)) for _ in range(STEPS)]  # noqa: SIM300


def test_a_replaced_layer_is_counted_anew():
    model = layers(2)

    def loss_at(step):
        if step == 4:
            model[1] = nn.Linear(6, 60)
        return model(X).sum()

    assert metered(model, loss_at).matmul_flops == (4 * 5 + (STEPS - 4) * (2 + 30)) * PRODUCT


def test_a_penalty_that_comes_now_and_then_is_counted_as_it_runs():
    def program():
        model = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 1))

        def loss_at(step):
            output = model(x := X.clone().requires_grad_()).sum()
            return output if step % 4 else torch.autograd.grad(output, x, create_graph=True)[0].square().sum()

        return model, loss_at

    _, loss_at = program()
    with fm.record() as recording:
        for step in range(STEPS):
            loss_at(step).backward()
    assert metered(*program()).matmul_flops == recording.report.matmul_flops


def test_products_that_start_late_are_found_and_the_steps_before_that_are_marked():
    model = layers(1)
    reading = metered(model, lambda step: (model(X) @ X.T).sum() if step >= 4 else model(X).sum(), steps=40)
    assert reading.estimated_steps == 2
    assert reading.matmul_flops == 40 * 2 * PRODUCT + (36 - 2) * 2 * (2 * 8 * 6 * 8)


def test_a_model_that_joins_and_is_used_through_a_hook_is_checked():
    model, judge, features = layers(1), layers(2).requires_grad_(False), []
    judge[0].register_forward_hook(lambda module, args, output: features.append(output))

    def loss_at(step):
        return model(X).sum() if step < 4 else (judge(model(X)), features.pop())[1].sum()

    assert metered(model, loss_at).matmul_flops == (STEPS * 2 + (STEPS - 4) * 3) * PRODUCT


def test_layers_dropped_at_random_give_an_estimate_that_says_so():
    class Dropping(nn.ModuleList):
        def forward(self, x):
            for layer in self[: 1 + next(depths)]:
                x = layer(x)
            return x

    depths, model = iter([0, 1, 2, 3] * 1000), Dropping(layers(4))
    reading = metered(model, lambda _: model(X).sum(), steps=60)
    assert reading.estimated_steps > 50
    assert reading.matmul_flops == pytest.approx(60 * (3 * 2.5 - 1) * PRODUCT, rel=0.2)
    assert any("estimates" in note for note in reading.notes)


@pytest.mark.filterwarnings("ignore")
def test_a_torchscript_model_is_counted_as_it_runs():
    model = nn.Sequential(torch.jit.script(layers(2)))
    assert metered(model, lambda _: model(X).sum()).matmul_flops == STEPS * 5 * PRODUCT


@pytest.mark.parametrize("is_torchs", [False, True])
def test_an_optimizer_that_cannot_be_counted_on_the_side_is_named(is_torchs):
    class Whitening(torch.optim.SGD):
        def step(self):
            return model[0].weight.detach() @ model[0].weight.detach()

    model = layers(1)
    optimizer = (torch.optim.SGD if is_torchs else Whitening)(model.parameters(), 1e-3)
    meter = fm.Meter(model, peak=1e15)
    for step in range(STEPS):
        with meter.step():
            model(X).sum().backward()
            if step % 2:
                optimizer.step()
    bounds = [note for note in meter.read().notes if "lower bound" in note]
    assert ["Whitening" in note for note in bounds] == ([] if is_torchs else [True])


def test_a_meter_warns_of_work_that_its_report_missed(caplog):
    model = layers(1)
    with fm.record(model) as recording:
        model(X)
        thread = threading.Thread(target=model, args=(X,))
        thread.start()
        thread.join()
    meter = fm.Meter(recording.report, peak=1e15)
    with meter.step():
        pass
    meter.read()
    assert any(line.levelname == "WARNING" and "other threads" in line.getMessage() for line in caplog.records)

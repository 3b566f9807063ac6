"""Counting leaves the program, and torch, as it found them."""

import copy
import gc
import random
import threading
import warnings
import weakref

import numpy as np
import pytest
import torch
from programs.models import mlp
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.optim.optimizer import register_optimizer_step_post_hook

import flopmeter as fm


class Stateful(nn.Module):
    def __init__(self, error=None):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Dropout())
        self.register_buffer("rebound", torch.zeros(()))
        self.register_buffer("large", torch.zeros(1 << 17))
        self.error = error

    def forward(self, x):
        self.rebound = self.rebound + 1
        self.large[:3] += random.random() + np.random.rand()
        y = self.body(x)
        self.body.eval()
        if self.error:
            y.sum().backward()
            raise self.error
        return y


def process_state():
    module, optimizer = torch.nn.modules.module, torch.optim.Optimizer.__module__
    hooks = [dict(value) for name, value in vars(module).items() if name.startswith("_global_forward")]
    hooks += [
        dict(value) for name, value in vars(__import__("sys").modules[optimizer]).items() if name.startswith("_global_")
    ]
    return (
        hooks,
        torch._C._len_torch_dispatch_stack(),
        torch._C._len_torch_function_stack(),
        torch._dynamo.eval_frame._stance.stance,
        torch._C._dispatch_has_kernel_for_dispatch_key("aten::_scaled_dot_product_attention_math", "AutogradCPU"),
        torch.ops.higher_order.cond.py_kernels.copy(),
        torch.autograd.is_multithreading_enabled(),
        threading.getprofile(),
        random.getstate(),
        np.random.get_state()[1].tolist(),
        torch.get_rng_state().tolist(),
    )


@pytest.mark.parametrize("in_closure", [False, True])
@pytest.mark.parametrize("error", [None, RuntimeError("boom"), KeyboardInterrupt()])
def test_state_is_put_back(error, in_closure):
    model, x = Stateful(error), torch.rand(4, 6, requires_grad=True)
    model.body[0].weight.grad = gradient = torch.ones(6, 6)
    before, process = copy.deepcopy(model.state_dict()), process_state()

    def count():
        return fm.count(lambda: model(x).sum().backward()) if in_closure else fm.count(model, x, backward=True)

    if error:
        with pytest.raises(type(error)) as raised:
            count()
        assert raised.value is error
    else:
        assert count().totals == count().totals
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.body[0].weight.grad is gradient and gradient.eq(1).all()
    assert model.body[0].bias.grad is None and x.grad is None
    assert all(module.training and not module._forward_hooks for module in model.modules())
    assert process_state() == process


def test_a_leaf_that_no_module_holds_gets_no_gradient():
    hidden = {"weight": torch.rand(3, requires_grad=True)}.get
    fm.count(lambda: hidden("weight").square().sum().backward())
    assert hidden("weight").grad is None


def test_the_callers_graph_survives():
    model, x = nn.Sequential(nn.BatchNorm1d(6), nn.ReLU(inplace=True)), torch.rand(4, 6, requires_grad=True)
    hidden = model(x.exp())
    fm.count(model[::-1], hidden, backward=True)
    hidden.sum().backward()
    assert x.grad is not None


def test_a_rebuilt_table_goes_back_with_its_settings():
    class Growing(nn.Module):
        def __init__(self):
            super().__init__()
            self.length = 2
            self.register_buffer("table", torch.ones(2))

        def forward(self, x):
            if len(x) > self.length:
                self.length, self.table = len(x), torch.ones(len(x))
            return x * self.table[: len(x)]

    model = Growing()
    fm.count(model, torch.rand(5))
    assert (model.length, model(torch.ones(5)).sum()) == (2, 5)


def test_recording_changes_no_result():
    def train(context):
        torch.manual_seed(0)
        model = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        optimizer = torch.optim.AdamW(model.parameters())
        with context:
            for _ in range(2):
                optimizer.zero_grad()
                model(torch.rand(2, 5, 8)).square().sum().backward()
                optimizer.step()
        return model.state_dict(), torch.get_rng_state()

    torch.testing.assert_close(train(fm.record()), train(torch.enable_grad()), rtol=0, atol=0)


@pytest.mark.parametrize("warm", [False, True])
def test_compiled_code_is_kept_and_not_compiled_again(warm):
    torch.compiler.reset()
    compiles, x = CompileCounter(), torch.rand(4, 6)
    model = torch.compile(mlp(), backend=compiles, fullgraph=True)
    if warm:
        model(x)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        report = fm.count(model, x, backward=True)
        assert compiles.frame_count == warm
        model(x)
    assert compiles.frame_count == 1
    assert report["2"].matmul_flops == 3 * 2 * 4 * 10 * 3


def test_a_recording_keeps_no_tensor_alive():
    model = mlp()
    with fm.record(model):
        output = model(torch.rand(4, 6))
        output.sum().backward()
        alive = weakref.ref(output.untyped_storage())
        del output
        gc.collect()
        assert alive() is None


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_nested_counts_each_see_all_of_their_work(device):
    model, x = mlp().to(device), torch.rand(4, 6, device=device)
    with fm.record(model) as outer:
        inner = [fm.count(model, x) for _ in range(2)]
    assert inner[1].matmul_flops == 2 * 4 * (6 * 10 + 10 * 3)
    assert (outer.report.flops, outer.report.bytes) == (2 * inner[1].flops, 2 * inner[1].bytes)


def test_two_threads_count_at_once():
    before, barrier, counts = process_state()[:-3], threading.Barrier(2), {}

    def work(rows):
        model = mlp()
        with fm.record(model) as recording:
            barrier.wait()
            for _ in range(20):
                model(torch.rand(rows, 6)).sum().backward()
            barrier.wait()
        counts[rows] = recording.report["2"].matmul_flops

    threads = [threading.Thread(target=work, args=(rows,)) for rows in (3, 5)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert counts == {rows: 20 * 3 * 2 * rows * 10 * 3 for rows in (3, 5)}
    assert process_state()[:-3] == before


def test_a_count_that_starts_while_another_threads_optimizer_runs_its_hooks_breaks_nothing():
    model, reports = mlp(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def count_in_another_thread(*_):
        thread = threading.Thread(target=lambda: reports.append(fm.count(mlp(), torch.ones(4, 6))))
        thread.start()
        thread.join()

    with register_optimizer_step_post_hook(count_in_another_thread), fm.record(model) as recording:
        model(torch.ones(4, 6)).sum().backward()
        optimizer.step()
    assert reports[0].macs == 4 * (60 + 30)
    assert recording.report.where(phase="optimizer").flops == 2 * 103  # each parameter, less its scaled gradient


def test_a_warning_that_was_shown_is_not_shown_again():
    with warnings.catch_warnings(record=True) as shown:
        fm.count(torch.sin, torch.ones(1))  # whose imports may add filters
        warnings.simplefilter("default")
        for _ in range(3):
            with fm.record():
                warnings.warn("once for each place", stacklevel=1)
    assert [str(warning.message) for warning in shown].count("once for each place") == 1


def test_only_the_programs_own_global_hooks_set_off_torchs_warning():
    compiled = torch.compile(nn.Linear(2, 2), backend="eager")
    with warnings.catch_warnings(record=True) as shown, fm.record():
        warnings.simplefilter("always")
        compiled(torch.ones(2))
        assert not shown
        with nn.modules.module.register_module_forward_pre_hook(lambda *_: None):
            compiled(torch.ones(2))
    assert ["global hooks" in str(warning.message) for warning in shown] == [True]


def test_an_autograd_function_defined_during_a_count_meets_its_mixins_hook():
    registered = []

    class Registers:
        def __init_subclass__(cls):
            registered.append(cls)

    with fm.record():

        class Doubles(torch.autograd.Function, Registers):
            pass

    assert registered == [Doubles]


def test_a_tensor_subclass_is_not_shown_functions_that_the_program_never_called():
    class Doubling(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            result = super().__torch_function__(func, types, args, kwargs)
            return 2 * result if func in (torch.mm, torch.t) else result

    def gradient():
        weight = torch.ones(3, 3, requires_grad=True)
        (torch.ones(2, 3).as_subclass(Doubling) @ weight).as_subclass(torch.Tensor).sum().backward()
        return weight.grad.tolist()

    with fm.record():
        recorded = [gradient() for _ in range(2)]  # an op that is known takes a quicker way
    assert recorded == 2 * [[[2.0] * 3] * 3]  # each weight meets two rows of ones

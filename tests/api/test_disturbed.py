"""Counts that are interrupted, that overlap in one thread, or that have an export inside."""

import asyncio
import gc
import itertools
import signal
import sys

import pytest
import torch
from torch import nn
from torch.nn.modules import module as modules

import flopmeter as fm
from flopmeter.capture import process


def torchs_state():
    return {
        "gradients": torch.is_grad_enabled(),
        "inference": torch.is_inference_mode_enabled(),
        "threads": torch.autograd.is_multithreading_enabled(),
        "modes": (torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()),
        "keys": (str(torch._C._dispatch_tls_local_include_set()), str(torch._C._dispatch_tls_local_exclude_set())),
        "hooks": (len(modules._global_forward_pre_hooks), len(modules._global_forward_hooks)),
        "autocast": [(torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda")],
        "autocast blocks": (torch.autocast_increment_nesting(), torch.autocast_decrement_nesting()),
        "counts": process._users,
        "handler": signal.getsignal(signal.SIGINT),
        "random": torch.get_rng_state().tolist(),
    }


def interrupted(call, moment, only_in=""):
    """Presses Ctrl-C at one of the moments at which Python takes a signal. Returns False if the call ended first."""
    moments = itertools.count()

    def look(frame, event, argument):
        if event in ("call", "c_return") and only_in in frame.f_code.co_filename and next(moments) == moment:
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    try:
        sys.setprofile(look)
        call()
        sys.setprofile(None)
    except KeyboardInterrupt:
        return True
    return next(moments) > moment  # Python drops one that comes while an object is freed


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("stride", [97, pytest.param(5, marks=pytest.mark.slow)])
@pytest.mark.parametrize("device", ["cpu", "meta"])
@torch.enable_grad()  # so that a failure here fails no other test
def test_ctrl_c_at_any_moment_leaves_torch_and_the_model_as_they_were(device, stride, request):
    own_handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with none
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, own_handler))
    model, x = nn.Sequential(nn.BatchNorm1d(2), nn.Dropout()).to(device), torch.ones(3, 2, device=device)
    fm.count(model, x, backward=True)
    before = torchs_state()
    for moment in itertools.count(step=stride):
        if not interrupted(lambda: fm.count(model, x, backward=True), moment):
            break
        gc.collect(0)
        assert torchs_state() == before, moment
        assert model[0].weight.grad is None and (device == "meta" or model[0].num_batches_tracked == 0), moment
    assert moment > 500


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("asked", [None, "bf16"])
def test_ctrl_c_in_any_of_autocasts_own_code_leaves_it_as_it_was(asked, request):
    def program(x):
        with torch.autocast("cpu", torch.float16):
            return x @ x

    def count():
        return fm.count(program, torch.ones(2, 2), autocast=asked)

    own_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, own_handler))
    count()
    before = torchs_state()
    for moment in itertools.count():
        if not interrupted(count, moment, only_in="autocast"):
            break
        gc.collect(0)
        assert torchs_state() == before, moment
    assert moment > 20


def test_tasks_that_each_record_get_their_own_work():
    async def job(rows, turns):
        model = nn.Linear(8, 4)
        with fm.record() as recording:
            for _ in range(turns):
                model(torch.ones(rows, 8)).sum().backward()
                await asyncio.sleep(0)
        return recording.report

    async def both():
        with fm.record() as outer:
            reports = await asyncio.gather(job(2, turns=2), job(100, turns=3))
        return *reports, outer.report

    before = torchs_state() | {"random": None}
    first, second, outer = asyncio.run(both())
    row = 2 * (2 * 8 * 4)  # the forward product, and the weight's gradient
    assert (first.matmul_flops, second.matmul_flops, outer.matmul_flops) == (4 * row, 300 * row, 304 * row)
    assert (first.params, list(first.notes)) == (8 * 4 + 4, [])
    assert torchs_state() | {"random": None} == before


def test_the_work_of_a_task_that_records_nothing_is_in_each_recording_with_a_note():
    async def job():
        with fm.record() as recording:
            await asyncio.sleep(0)
        return recording.report

    async def stranger():
        torch.ones(2, 8) @ torch.ones(8, 4)

    async def all_three():
        return await asyncio.gather(job(), job(), stranger())

    for report in asyncio.run(all_three())[:2]:
        assert report.macs == 2 * 8 * 4 and "Those count in each" in report.notes[0]


class Branching(nn.Linear):
    def forward(self, x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (super().forward(x),))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("kind", [nn.Linear, pytest.param(Branching, marks=pytest.mark.slow)])
def test_an_export_inside_a_recording_is_unchanged_and_no_work(kind, strict):
    model, after, x = nn.Sequential(kind(8, 4)), nn.Sequential(nn.Linear(8, 1)), torch.ones(2, 8)
    with fm.record(after) as recording:
        exported = torch.export.export(model, (x,), strict=strict)
        after(x)
    assert str(exported.graph) == str(torch.export.export(model, (x,), strict=strict).graph)
    assert recording.report.macs == recording.report["0"].macs == 2 * 8 * 1


def test_a_tensor_too_large_for_torch_is_refused_in_plain_words():
    x = torch.empty(10**10, 1, device="meta")
    with pytest.raises(fm.InputError, match="Use smaller sizes"):
        fm.count(lambda x: x @ x.T, x)

"""An optimizer may call its closure many times in a step. Each call is work, and only the first brings samples."""

import pytest
import torch
from torch import nn

import flopmeter as fm
from flopmeter.live.training import schedule


@pytest.mark.parametrize("free_seconds", [0.0, 100.0], ids=["estimated", "watched"])
@pytest.mark.parametrize("search", [None, "strong_wolfe"])
def test_l_bfgs_counts_each_sample_once(monkeypatch, free_seconds, search):
    monkeypatch.setattr(schedule, "FREE_SECONDS", free_seconds)
    torch.manual_seed(0)
    model, x, calls = nn.Sequential(nn.Linear(6, 6), nn.Tanh()), torch.randn(8, 6), []
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.01, max_iter=3, line_search_fn=search)

    def closure():
        optimizer.zero_grad()
        calls.append(1)
        loss = (model(x[:5]) - x[:5]).square().sum() + (model(x[5:]) - x[5:]).square().sum()
        loss.backward()
        return loss

    with fm.Meter(model, peak=1e12) as meter:
        for _ in range(12):
            with meter.step():
                optimizer.step(closure)
    assert len(calls) > 2 * 12
    assert meter.read().samples == 12 * (5 + 3)


def test_l_bfgs_is_noticed_when_it_takes_over_between_watched_steps(monkeypatch):
    monkeypatch.setattr(schedule, "FREE_SECONDS", 0.0)
    model, x = nn.Linear(6, 6), torch.randn(8, 6)

    def closure():
        model.zero_grad()
        (loss := model(x).square().sum()).backward()
        return loss

    first = torch.optim.SGD(model.parameters(), 1e-6)
    second = torch.optim.LBFGS(model.parameters(), 1e-4, max_iter=10, tolerance_grad=0, tolerance_change=0)
    with fm.Meter(model, peak=1e12, overhead=0, window=1000) as meter:
        for optimizer in [first] * 210 + [second] * 10:
            with meter.step():
                optimizer.step(closure)
    # It is the second call of the closure that shows the change, so that one still counts.
    assert meter.read().samples == (220 + 1) * 8


def test_a_step_of_several_updates_counts_the_samples_of_each():
    model = nn.Linear(6, 6)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with fm.Meter(model, peak=1e12) as meter, meter.step():
        for _ in range(3):
            optimizer.step(lambda: model(torch.ones(4, 6)).sum().backward())
    assert meter.read().samples == 3 * 4

"""Past its budget a meter watches a sample of the steps, and says how far off its total may be."""

import contextlib
import itertools
import logging
import random
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from programs.models import tiny_lm, tokens
from torch import nn

import flopmeter as fm
from flopmeter.live.fleet.rollup import roll_up
from flopmeter.live.training import schedule
from flopmeter.live.training.schedule import Level, Schedule


def watched_steps(cost, step_seconds, steps, overhead=0.005, window_steps=None, window_seconds=10.0):
    """The steps that a schedule watches on a clock of its own, and the share of the time that it spends."""
    now, spent, watched = 0.0, 0.0, []
    plan = Schedule(overhead, window_steps, window_seconds, lambda: now)
    for step in range(steps):
        if level := plan.next_step():
            watched.append(step)
            seconds = cost * (10 if level is Level.ALL_OPS else 1)
            plan.spend(seconds, level is Level.ALL_OPS)
            spent += seconds
        now += step_seconds
    return watched, spent / now


def test_short_runs_and_long_steps_are_watched_whole():
    assert len(watched_steps(0.001, 0.01, 1_900)[0]) == 1_900  # within two seconds
    assert len(watched_steps(0.02, 5.0, 5_000)[0]) == 5_000  # within 0.5%
    assert len(watched_steps(0.01, 0.01, 5_000, overhead=1)[0]) == 5_000


@pytest.mark.parametrize("overhead", [0.001, 0.005, 0.05])
@pytest.mark.parametrize("cost", [0.0003, 0.001, 0.0027])
def test_a_long_run_keeps_to_its_budget_and_uses_much_of_it(cost, overhead):
    steps, seconds = 200_000, 0.01
    _, share = watched_steps(cost, seconds, steps, overhead, window_seconds=60)
    allowed = min(overhead + 2 / (steps * seconds), cost / seconds)
    assert 0.125 * allowed < share <= 1.01 * allowed  # a quarter at least, and a block may be twice the size needed


def test_every_window_has_a_watched_step_even_with_no_budget():
    by_steps, _ = watched_steps(0.5, 0.01, 10_000, overhead=0, window_steps=50)
    assert {step // 50 for step in by_steps} == set(range(200))
    assert len(by_steps) < 210
    by_time, _ = watched_steps(0.5, 0.01, 100_000, overhead=0)
    assert max(later - earlier for earlier, later in itertools.pairwise(by_time)) * 0.01 < 10


def test_ranks_watch_the_same_steps_and_a_slower_one_some_of_those():
    fast, alike, slow = ({s for s in watched_steps(cost, 0.01, 50_000)[0] if s > 5_000} for cost in (1e-3, 11e-4, 5e-3))
    assert fast == alike
    assert slow < fast


def test_the_sample_does_not_keep_time_with_the_program():
    watched = [step for step in watched_steps(0.001, 0.01, 400_000)[0] if step > 5_000]
    for period in (2, 10, 32):
        shares = [sum(step % period == phase for step in watched) * period / len(watched) for phase in range(period)]
        deviation = ((period - 1) / len(watched)) ** 0.5  # of such a share, if each step were drawn by itself
        assert max(abs(share - 1) for share in shares) < 3.5 * deviation < 0.4


@pytest.fixture
def sampling(monkeypatch):
    """Makes meters that watch their first steps and then one step in each window, whatever the clock says."""

    def make(first=100, window=20, **options):
        monkeypatch.setattr(schedule.Schedule, "spare_seconds", property(lambda plan: first - plan._step - 0.5))
        return fm.Meter(peak=1e12, overhead=0, window=window, **options)

    return make


def test_a_rank_watches_the_same_steps_as_others_though_some_fail_or_run_in_another_thread(monkeypatch):
    monkeypatch.setattr(schedule, "FREE_SECONDS", 0.0)
    model, x, watched = nn.Linear(4, 4), torch.ones(2, 4), []

    def take_step(number):
        with contextlib.suppress(ZeroDivisionError), meter.step():
            model(x)
            if meter.source.is_watching:
                watched.append(number)
            assert 1 / (number % 11)

    with fm.Meter(model, peak=1e12, overhead=0, window=50) as meter, ThreadPoolExecutor(1) as other_thread:
        for number in range(1, 1001):
            if number % 7:
                take_step(number)
            else:
                other_thread.submit(take_step, number).result()
    by_the_schedule = [step + 1 for step in watched_steps(0.5, 0.01, 1000, overhead=0, window_steps=50)[0]]
    assert [step for step in watched if step > 450] == [step for step in by_the_schedule if step > 450]
    steps = 1000 - 1000 // 11
    assert (meter.read().steps, meter.read().samples) == (steps, 2 * steps)


def rows_of_each_step(seed, steps):
    """Work that varies in one of several ways, and shifts late."""
    draws = random.Random(seed)
    shift, factor = draws.randrange(steps // 2, steps), draws.choice([0.25, 0.5, 2, 4])
    usual = draws.choice(
        [
            lambda step: 8,
            lambda step: draws.randint(4, 16),
            lambda step: 64 if step % 10 == 9 else 4,
            lambda step: 64 if draws.random() < 0.03 else 8,
            lambda step: min(4 + int(draws.expovariate(0.2)), 64),
            lambda step: 4 + 12 * step // steps,
        ]
    )
    return [int(usual(step) * (factor if step >= shift else 1)) for step in range(steps)]


class Picking(nn.Linear):
    def forward(self, x, rows):
        return super().forward(x[:rows])


@pytest.mark.slow
def test_the_truth_lies_within_the_error_in_nine_runs_of_ten(sampling):
    model, x, hits, errors = Picking(4, 4), torch.ones(256, 4), 0, []
    for seed in range(40):
        rows = rows_of_each_step(seed, 2_000)
        with sampling() as meter, torch.no_grad():
            for count in rows:
                with meter.step():
                    model(x, count)
        reading = meter.read()
        assert reading.steps == 2_000 and reading.estimated_steps > 1_700
        hits += abs(reading.matmul_flops - 2 * 16 * sum(rows)) <= reading.error * reading.matmul_flops
        errors.append(reading.error)
    assert hits >= 36
    assert sorted(errors)[20] < 0.2  # and the bound says something


@pytest.mark.slow
def test_sizes_that_predict_the_work_make_the_estimate_close(sampling, caplog):
    model, draws, total, amounts = tiny_lm(), random.Random(0), 0, 0
    per_length = {seq: fm.count(model, kwargs=tokens(2, seq), backward=True).matmul_flops for seq in range(4, 130, 6)}
    with sampling(first=20) as meter:
        for _ in range(300):
            seq = draws.choice(list(per_length))
            total, amounts = total + per_length[seq], amounts + 2 * seq
            with meter.step():
                model(**tokens(2, seq)).loss.backward()
    reading = meter.read()
    assert reading.matmul_flops == pytest.approx(total, rel=1e-3)
    assert (reading.tokens, reading.estimated_steps) == (amounts, 300 - 20 - 14)


def test_sizes_that_do_not_predict_the_work_are_not_followed(sampling):
    model, draws = Picking(4, 4), random.Random(0)
    with sampling() as meter, torch.no_grad():
        for _ in range(1_000):
            with meter.step():
                model(torch.ones(draws.randint(8, 800), 4), 8)
    assert meter.read().matmul_flops == pytest.approx(1_000 * 2 * 16 * 8, rel=1e-3)


def test_stated_sizes_predict_the_work_of_a_step_with_no_model(sampling):
    lengths = [random.Random(step).randint(2, 60) for step in range(1_000)]
    with sampling() as meter:
        for seq in lengths:
            with meter.step(batch=1, seq=seq):
                torch.ones(seq, 4) @ torch.ones(4, seq)
    assert meter.read().matmul_flops == pytest.approx(sum(8 * seq**2 for seq in lengths), rel=1e-3)


@pytest.mark.parametrize("varies", [False, True])
def test_an_estimate_is_never_called_exact_and_warns_only_when_it_matters(sampling, caplog, tmp_path, varies):
    model, x, lines = Picking(4, 4), torch.ones(64, 4), []
    with caplog.at_level(logging.WARNING), sampling(out=tmp_path, log=lines.append) as meter, torch.no_grad():
        for step in range(600):
            with meter.step():
                model(x, 64 if varies and step % 7 == 0 else 4)
    reading, fleet = meter.read(), roll_up([tmp_path])
    assert reading.estimated_steps == 600 - 100 - 25
    assert reading.error > 0 and (reading.error > 0.05) == varies
    assert caplog.text.count("may be off") == varies
    assert "475 steps estimated, ±" in lines[-1] and "475 steps estimated, ±" in str(reading)
    assert fleet.total.figures()["error"] == pytest.approx(reading.error)
    if not varies:
        assert (reading.matmul_flops, reading.samples) == (600 * 2 * 16 * 4, 600 * 64)


def test_a_kind_of_step_that_was_never_watched_widens_the_error(sampling):
    def error_with(evaluations):
        model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), torch.ones(8, 4, requires_grad=True)
        with sampling(window=1000) as meter:
            for step in range(110):
                with meter.step():
                    model(x).sum().backward()
                    with torch.no_grad():
                        for _ in range(evaluations * (step == 107)):
                            model(x)
        assert meter.read().matmul_flops == (110 * 3 + evaluations) * 2 * 2 * 8 * 16
        return meter.read().error

    assert error_with(300) > 20 * error_with(0)


def test_readings_only_grow_however_often_they_are_taken(sampling):
    model, x, before = Picking(4, 4), torch.ones(256, 4), fm.Reading()
    with sampling() as meter, torch.no_grad():
        for rows in rows_of_each_step(1, 400):
            with meter.step():
                model(x, rows)
            gap = (reading := meter.read()).since(before)
            assert gap.steps == 1 and gap.matmul_flops > 0 and gap.matmul_variance >= 0
            before = reading


def test_errors_add_as_chance_does_over_runs_and_in_full_over_ranks():
    from flopmeter.analysis.reading import side_by_side

    one = fm.Reading(steps=2, estimated_steps=1, matmul_flops=1000, matmul_variance=100.0)
    assert one.error == pytest.approx(1.96 * 10 / 1000)
    assert (one + one + one + one).error == pytest.approx(one.error / 2)
    assert side_by_side([one] * 4).error == pytest.approx(one.error)
    assert fm.Reading(steps=2, estimated_steps=1, matmul_flops=1000).error is None  # as in an earlier release's file


@pytest.mark.slow
def test_what_a_meter_holds_does_not_grow_with_its_steps(sampling):
    model, held = nn.Linear(4, 4), []
    with sampling(window=100) as meter, torch.no_grad():
        tracemalloc.start()
        for step in range(8_000):
            with meter.step():
                model(torch.ones(1 + step % 5, 4))
            if step in (1_999, 7_999):
                held.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
    assert held[1] - held[0] < 6_000 * 8  # less than a pointer a step


@pytest.mark.parametrize("overhead", [-0.1, 5, "0.5%", float("nan"), None, True])
def test_a_bad_overhead_is_refused(overhead):
    with pytest.raises(fm.InputError, match=r"0\.005 is 0\.5%"):
        fm.Meter(overhead=overhead)


@pytest.mark.parametrize(
    ("turn", "steps", "calls"),
    [("nested", 1, 2), ("overlapped", 2, 2), ("paused", 1, 1), ("flushed", 1, 1), ("failed", 0, 0)],
)
def test_a_step_that_began_as_a_usual_one_may_turn_out_otherwise(sampling, turn, steps, calls):
    model, x, turned = nn.Linear(4, 4), torch.ones(2, 4), 0

    def call_in(block):
        with block():
            model(x)

    with sampling(window=200) as meter, ThreadPoolExecutor(1) as other_thread:
        turns = {
            "nested": lambda: call_in(meter.step),
            "overlapped": lambda: other_thread.submit(call_in, meter.step).result(),
            "paused": lambda: call_in(meter.pause),
            "flushed": meter.flush,
            "failed": lambda: 1 / 0,
        }
        for number in range(600):
            with contextlib.suppress(ZeroDivisionError), meter.step():
                model(x)
                if meter._steps.usual and number % 10 == 0:
                    turned += 1
                    turns[turn]()
            assert not nn.modules.module._global_forward_pre_hooks
    assert turned > 20  # or this would test nothing
    assert meter.read().steps == 600 - turned + turned * steps
    assert meter.read().samples == 2 * (600 - turned + turned * calls)


def test_reading_from_another_thread_changes_no_count_and_no_watched_step(monkeypatch):
    monkeypatch.setattr(schedule, "FREE_SECONDS", 0.0)
    model, x, watched, is_over = nn.Linear(4, 4), torch.ones(2, 4), [], threading.Event()
    meter, pass_over = fm.Meter(model, peak=1e12, overhead=0, window=50), Schedule.pass_over_a_step

    def pass_over_late(plan):
        if threading.current_thread() is not threading.main_thread():
            time.sleep(0.002)  # the reader is held up in the middle of the books
        pass_over(plan)

    def keep_reading():
        while not is_over.wait(0.001):
            meter.read()

    monkeypatch.setattr(Schedule, "pass_over_a_step", pass_over_late)
    with ThreadPoolExecutor(1) as other_thread:
        reader = other_thread.submit(keep_reading)
        try:
            for number in range(1000):
                with meter.step():
                    model(x)
                    if meter.source.level is Level.PRODUCTS:
                        watched.append(number)
        finally:
            is_over.set()
    reader.result()
    by_the_schedule = watched_steps(0.5, 0.01, 1000, overhead=0, window_steps=50)[0]
    assert [step for step in watched if step > 450] == [step for step in by_the_schedule if step > 450]
    assert (meter.read().steps, meter.read().samples) == (1000, 2000)

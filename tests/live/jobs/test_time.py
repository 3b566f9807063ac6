"""Where a meter says that its time went, on a clock that only the test moves."""

import asyncio
import json
import threading

import pytest
import torch
from programs.models import mlp
from programs.timed import Clock, Timed, clock, train  # noqa: F401

import flopmeter as fm
from flopmeter.capture.events import phase_marks
from flopmeter.capture.events.loader_waits import loader_waits
from flopmeter.live.training import schedule

FORWARD = 2 * (6 * 10 + 10 * 3)  # a row through `mlp`
TRAINING = 2 * (2 * 4 * 6 * 6)  # a step of `Timed`, whose input needs no gradient

pytestmark = pytest.mark.usefixtures("clock")


def seconds_of(reading):
    names = ("startup", "data", "forward", "backward", "optimizer", "stall")
    return [round(getattr(reading, f"{name}_seconds"), 6) for name in names]


@pytest.mark.parametrize("window", [None, 1, 4])
def test_each_phase_has_its_time_and_the_first_step_is_start_up(window):
    meter = fm.Meter(peak=1000.0, window=window)
    Clock.now += 20
    train(meter, 11, data=1, forward=2, backward=3, optimizer=4)
    reading = meter.read()
    assert seconds_of(reading) == [20 + 10, 10 * 1, 10 * 2, 10 * 3, 10 * 4, 0]
    assert reading.time_shares == pytest.approx(
        {"startup": 3 / 13, "data": 1 / 13, "forward": 2 / 13, "backward": 3 / 13, "optimizer": 4 / 13, "stalls": 0}
    )
    assert (reading.held_seconds, reading.slowest_step_seconds) == (130, 10)
    assert reading.peak_memory > 10**7  # torch alone takes more


def test_a_formulas_meter_has_phases_too():
    meter = fm.Meter(fm.count(mlp(), torch.ones(4, 6)), peak=1000.0)
    train(meter, 6, data=1, forward=2, backward=3, optimizer=4)
    assert seconds_of(meter.read()) == [10, 5, 10, 15, 20, 0]


def test_loading_inside_a_step_is_data_and_a_pause_is_in_no_phase():
    meter, model = fm.Meter(peak=1000.0), Timed(forward=2, backward=3)
    for _ in range(6):
        with meter.step():
            for _ in range(2):
                Clock.now += 1
                model(torch.ones(4, 6)).sum().backward()
            Clock.now += 2
            with meter.pause():
                Clock.now += 100
                model(torch.ones(4, 6)).sum().backward()
            Clock.now += 2
    reading = meter.read()
    assert seconds_of(reading)[1:] == [5 * 2, 5 * 4, 5 * 6, 5 * 4, 0]
    assert (reading.paused_seconds, reading.held_seconds) == (5 * 105, 6 * (16 + 105))


def test_the_first_of_two_optimizers_is_not_taken_for_data():
    meter, models = fm.Meter(peak=1000.0), [Timed(forward=1, backward=1) for _ in range(2)]
    optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in models]
    for _ in range(6):
        with meter.step():
            for model, optimizer in zip(models, optimizers, strict=True):
                model(torch.ones(4, 6)).sum().backward()
                optimizer.step()
                Clock.now += 5
    assert seconds_of(meter.read())[1:] == [0, 5 * 2, 5 * 2, 5 * 10, 0]


def test_a_checkpoint_is_a_stall_and_steady_mfu_leaves_it_out():
    meter, model = fm.Meter(peak=1000.0), Timed(forward=1, backward=1)
    train(meter, 11, model=model)
    Clock.now += 40
    train(meter, 10, model=model)
    reading = meter.read()
    assert seconds_of(reading) == [2, 0, 20, 20, 0, 40]
    assert reading.mfu == pytest.approx(20 * TRAINING / 1000 / (20 * 2 + 40))
    assert reading.steady_mfu == pytest.approx(TRAINING / 1000 / 2)
    assert reading.slowest_step_seconds == 42


def test_compilation_is_start_up_wherever_it_falls():
    def slow_backend(graph, inputs):
        Clock.now += 500
        return graph

    torch.compiler.reset()
    meter, model = fm.Meter(peak=1000.0), Timed(forward=1, backward=1)
    late = torch.compile(lambda x: x + 1, backend=slow_backend)
    train(meter, 11, model=model)
    with meter.step():
        late(model(torch.ones(4, 6))).sum().backward()
    reading = meter.read()
    assert (reading.startup_seconds, reading.stall_seconds, reading.slowest_step_seconds) == (2 + 500, 0, 2)
    assert reading.steady_mfu == pytest.approx(TRAINING / 1000 / 2)
    assert "steady MFU" in str(reading)


def test_short_steps_that_are_not_divided_get_the_shares_of_those_that_are():
    """Every second step waits 20 ms for data, which no regular choice of steps would see as it is."""
    meter, model = fm.Meter(peak=1000.0), Timed(forward=0.01, backward=0.02)
    for step in range(2001):
        train(meter, 1, data=0.02 * (step % 2), model=model)
    reading = meter.read()
    assert sum(seconds_of(reading)) == pytest.approx(2001 * 0.03 + 1000 * 0.02, rel=1e-3)
    assert seconds_of(reading)[1:4] == pytest.approx([1000 * 0.02, 2000 * 0.01, 2000 * 0.02], rel=0.15)


def test_a_loader_whose_workers_deliver_in_bursts_is_data_and_no_stall(monkeypatch):
    def fetch(step):
        Clock.now += 0 if step % 5 else 30

    monkeypatch.setattr("flopmeter.capture.events.loader_waits.time.perf_counter", lambda: Clock.now)
    meter, model = fm.Meter(peak=1000.0, window=100), Timed(forward=1, backward=1)
    for step in range(1, 22):
        loader_waits().timing(lambda step=step: fetch(step))
        Clock.now += 50 if step == 15 else 0  # a checkpoint
        train(meter, 1, model=model)
    assert seconds_of(meter.read()) == [2, 4 * 30, 20, 20, 0, 50]


def test_an_accelerators_time_is_that_of_its_events_which_are_read_once_a_window(monkeypatch):
    """A device that takes its work from a queue. The host only ever spends time on data, and on waiting."""

    class Device:
        free_at, waits, reads = 0.0, 0, 0

        @staticmethod
        def run(seconds):
            Device.free_at = max(Device.free_at, Clock.now) + seconds

        @staticmethod
        def wait(_):
            Clock.now, Device.waits = max(Device.free_at, Clock.now), Device.waits + 1

    class Event:
        def __init__(self, device, *, enable_timing):
            assert enable_timing

        def record(self, stream):
            self.at = max(Device.free_at, Clock.now)

        def query(self):
            return self.at <= Clock.now

        def elapsed_time(self, later):
            assert self.query() and later.query(), "CUDA raises for an event that has not passed"
            Device.reads += 1
            return 1000 * (later.at - self.at)

    monkeypatch.setattr(torch, "Event", Event)
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda _: None)
    monkeypatch.setattr("flopmeter.live.peaks.synchronise", Device.wait)
    monkeypatch.setattr(phase_marks.PhaseMarks, "follow", follow_as_xpu(phase_marks.PhaseMarks.follow))
    meter, model = fm.Meter(fm.count(mlp(), torch.ones(4, 6)), peak=1000.0, window=21), Timed(2, 3, spend=Device.run)
    for _ in range(20):
        Clock.now += 1  # which the device, being behind, never waits for
        with meter.step():
            model(torch.ones(4, 6)).sum().backward()
            Device.run(4)
    assert (Device.waits, Device.reads) == (1, 0)
    assert seconds_of(meter.read())[1:] == [0, 19 * 2, 19 * 3, 19 * 4, 0]


def follow_as_xpu(follow):
    return lambda marks, device: follow(marks, torch.device("xpu"))


@pytest.mark.gpu
def test_on_a_gpu_the_phases_add_up_to_the_steps_time(monkeypatch):
    monkeypatch.undo()
    model, x = torch.nn.Linear(4096, 4096).cuda(), torch.ones(4096, 4096, device="cuda")
    meter = fm.Meter(model, peak="h100")
    for _ in range(50):
        with meter.step():
            model(x).sum().backward()
    reading = meter.read()
    assert reading.forward_seconds + reading.backward_seconds == pytest.approx(reading.seconds, rel=0.2)


@pytest.mark.parametrize("free_seconds", [2.0, 0.0], ids=["watched", "sampled"])
def test_overlapping_tasks_are_each_a_step(monkeypatch, free_seconds):
    monkeypatch.setattr(schedule, "FREE_SECONDS", free_seconds)
    model = mlp()
    meter = fm.Meter(model, peak=1e12)

    async def request():
        with meter.step(tokens=5):
            await asyncio.sleep(0)
            with meter.step(tokens=1000), torch.no_grad():  # which is part of the outer one
                model(torch.ones(4, 6))
            Clock.now += 1

    async def serve():
        for _ in range(20):
            await asyncio.gather(*(request() for _ in range(10)))

    asyncio.run(serve())
    reading = meter.read()
    assert (reading.steps, reading.tokens, reading.samples, reading.matmul_flops) == (200, 1000, 800, 800 * FORWARD)
    assert (reading.seconds, reading.stall_seconds) == (reading.timed_steps, 0)


@pytest.mark.parametrize("source", ["model", "formula"])
def test_overlapping_threads_are_each_a_step(source):
    model, together = mlp(), threading.Barrier(10, timeout=60)
    by_formula = source == "formula"
    meter = fm.Meter((lambda batch: fm.count(mlp(), torch.ones(batch, 6))) if by_formula else model, peak=1e12)

    def request(rows):
        with meter.step(**{"batch": rows} if by_formula else {}), torch.no_grad():
            together.wait()
            model(torch.ones(rows, 6))
            together.wait()

    threads = [threading.Thread(target=request, args=[rows]) for rows in range(1, 11)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    meter.close()  # it goes on watching between steps, since other threads have worked
    reading = meter.read()
    assert (reading.steps, reading.samples, reading.matmul_flops) == (10, 55, 55 * FORWARD)
    assert not torch.nn.modules.module._global_forward_pre_hooks


def test_tasks_that_a_step_starts_are_part_of_it():
    meter = fm.Meter(fm.count(mlp(), torch.ones(1, 6)), peak=1e12)

    async def part():
        with meter.step():
            await asyncio.sleep(0)

    async def whole():
        with meter.step():
            await asyncio.gather(part(), part())

    asyncio.run(whole())
    assert meter.read().steps == 1


def run_steps(calls_by_step, evaluations=()):
    """Each call of the model takes a second forward and two backward."""
    meter, model = fm.Meter(peak=1000.0, overhead=1), Timed(forward=1, backward=2)
    for step, calls in enumerate(calls_by_step):
        with meter.step():
            for _ in range(calls):
                model(torch.ones(4, 6)).sum().backward()
            with torch.no_grad():
                for _ in range(100 if step in evaluations else 0):
                    model(torch.ones(4, 6))
    return meter.read()


def test_a_step_that_trains_on_more_is_no_stall():
    reading = run_steps([1] * 8 + [50, 1, 20, 1])
    assert reading.stall_seconds == 0 and reading.steady_mfu == pytest.approx(TRAINING / 3 / 1000)


def test_an_evaluation_takes_its_products_out_of_the_steady_mfu_with_its_time():
    reading = run_steps([1] * 12, evaluations=[9])
    # A call with no gradients is taken for a third of a trained one. It is a half here, where the input needs none.
    assert reading.stall_seconds == 100 and reading.steady_mfu == pytest.approx(TRAINING / 3 / 1000, rel=0.4)


@pytest.mark.parametrize(("pace", "steps_a_window"), [({"window": 250}, 250), ({"window_seconds": 0.5}, 256)])
def test_steps_that_are_entered_late_end_windows_and_stall_as_others_do(pace, steps_a_window):
    step, windows = 1 / 512, []  # so 256 steps take half a second
    meter = fm.Meter(fm.count(mlp(), torch.ones(4, 6)), peak=1000.0, loggers=[windows.append], **pace)
    train(meter, 3 * steps_a_window + 77, forward=step)
    assert meter._windows.backlog.steps  # or this would test nothing
    assert [window.steps for window in windows] == [steps_a_window] * 3
    with meter.pause():
        Clock.now += 100
    train(meter, 20, forward=step)
    train(meter, 1, data=3, forward=step)
    reading, steps = meter.read(), 3 * steps_a_window + 77 + 21
    assert (reading.steps, reading.matmul_flops) == (steps, steps * 4 * FORWARD)
    assert (reading.seconds, reading.stall_seconds) == pytest.approx((steps * step + 3, 3))


def test_steps_that_are_entered_late_are_in_the_file_that_outlasts_a_kill(tmp_path):
    step = 1 / 512
    with fm.Meter(fm.count(mlp(), torch.ones(4, 6)), peak=1000.0, window=1000, out=tmp_path) as meter:
        train(meter, 600, forward=step)
        assert meter._windows.backlog.steps  # or this would test nothing
        steps, timed_steps, seconds = json.loads(next(tmp_path.glob("*.open")).read_text().splitlines()[0])
    assert 0.99 * 600 - 1 <= steps == timed_steps <= 600  # the counts may lag by a hundredth of the run
    assert seconds == pytest.approx(steps * step, abs=1e-6)

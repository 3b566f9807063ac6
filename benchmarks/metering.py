"""What metering costs, as ratios within one run: `python benchmarks/metering.py`."""

import gc
import json
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import torch
import transformers
from torch.optim.optimizer import _global_optimizer_post_hooks

import flopmeter as fm
from flopmeter.analysis.jobs.status import FINISHED, Status
from flopmeter.capture.events import phase_marks
from flopmeter.capture.events.updates import follow_updates
from flopmeter.live.outlets import Outlets, Pace
from flopmeter.live.sinks import open_window
from flopmeter.live.training import schedule
from flopmeter.live.training.step_finder import StepFinder
from flopmeter.live.windows import Windows

TURNS, SETTLING = 4096, 512  # metered steps between two plain ones, and those before, in which sampling settles


def tiny_llama():
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=512, **sizes))


def training_step(rows=4):
    model, ids = tiny_llama(), torch.ones(rows, 64, dtype=torch.long)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0)  # so that the weights, and a step's time, stay put

    def step():
        model(input_ids=ids, labels=ids, attention_mask=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return model, step


def seconds(call, repeats=1):
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def seconds_without_hooks(step):
    """Times a step as it runs without flopmeter, whose hooks on backward passes and optimizers stay between steps."""
    wrapper, after_updates = torch.autograd._engine_run_backward, dict(_global_optimizer_post_hooks)
    torch.autograd._engine_run_backward = torch.autograd.graph._engine_run_backward
    _global_optimizer_post_hooks.clear()
    took = seconds(step)
    torch.autograd._engine_run_backward = wrapper
    _global_optimizer_post_hooks.update(after_updates)
    return took


def kind_of(is_watched, is_divided, windows):
    """A watched step has its products counted, and a divided one its phases timed. One that enters pays for others."""
    return "watched" if is_watched else "divided" if is_divided else "usual" if windows.backlog.steps else "entering"


class WithMeter:
    """Times steps in a `Meter`'s block, and outside it."""

    def __init__(self, source, step, out=None, **sizes):
        self.meter, self._step, self._sizes = fm.Meter(source, peak="h100", out=out), step, sizes
        self.source, self.windows = self.meter.source, self.meter._windows

    def plain(self):
        return seconds_without_hooks(self._step)

    def metered(self):
        is_divided, start = self.windows.marks.is_divided, time.perf_counter()
        with self.meter.step(**self._sizes):
            self._step()
        return time.perf_counter() - start, kind_of(self.source.is_watching, is_divided, self.windows)


class AsUnderRun:
    """Times steps as `flopmeter run` meters them, and with its hooks away."""

    def __init__(self, step, out):
        self._step, windows = step, Windows("h100", None, Pace(), Outlets(out=out))
        self.source = StepFinder(windows, schedule.DEFAULT_OVERHEAD, lambda: True)
        self.windows = windows
        windows.open(self.source)
        self.source.start()
        self.source.pause_watching()

    def plain(self):
        return seconds_without_hooks(self._step)

    def metered(self):
        start, is_watched, is_divided = time.perf_counter(), self.source.is_watching, self.source._marks.is_divided
        self.source.resume_watching()
        if not is_watched:  # in a real run the hooks stay, and only watching is switched on and off
            start = time.perf_counter()
        self._step()
        took = time.perf_counter() - start
        self.source.pause_watching()
        return took, kind_of(is_watched, is_divided, self.windows)


def steady_overhead(name, timer):
    """Plain and metered steps take turns. Medians keep the machine's noise out, so each kind of step has its own."""
    plain, added = [], {"usual": [], "entering": [], "divided": [], "watched": [], "a window's last": []}
    pace = timer.windows.pace
    plan = getattr(timer.source, "schedule", None)
    if plan is not None:  # the budget is a share of the metered steps' time, and not of the plain ones' too
        plan._now = lambda: time.perf_counter() - left_out
    left_out = 0.0
    for _ in range(SETTLING):
        timer.metered()
    # A meter's clock runs on through the plain steps.
    pace.seconds_left = pace._seconds = pace._longest = 3 * pace._longest
    for _ in range(TURNS):
        plain.append(before := timer.plain())
        seconds_left = pace.seconds_left
        metered, kind = timer.metered()
        if pace.seconds_left > seconds_left and kind != "watched":
            kind = "a window's last"
        after = timer.plain()  # which pays for switching the taps off, after a watched step
        left_out += before + after
        # One step against one. Noise only ever adds time, so against the mean of two the median would be too low.
        added[kind].append(metered - before + (after - before if kind == "watched" else 0))
    whole = statistics.median(plain)
    kinds = {kind: (len(each) / TURNS, statistics.median(each) / whole) for kind, each in added.items() if each}
    in_all = sum(share * cost for share, cost in kinds.values())
    parts = ", ".join(f"{cost:.2%} to the {share:.1%} that are {kind}" for kind, (share, cost) in kinds.items())
    print(f"  {name:22} adds {in_all:.2%} to a step of {whole * 1e3:.1f} ms: {parts}")


def overheads():
    model, step = training_step()
    usual = statistics.median(seconds(step) for _ in range(50))
    gc.collect()
    first = WithMeter(model, step)
    slowest = max(first.metered()[0] for _ in range(150))
    print(f"The slowest of a new meter's first 150 steps takes {slowest / usual:.1f}× a plain one.")
    print("In steady state, with the first two seconds of watching used up:")
    schedule.FREE_SECONDS = 0.0
    # A meter's clock runs on through the two plain steps of each turn.
    phase_marks._SECONDS_BETWEEN_DIVIDED *= 3
    open_window._LONGEST_LAG *= 3
    steady_overhead("Meter, with a formula", WithMeter(fm.LanguageModel(model), step, batch=4, seq=64))
    steady_overhead("Meter, with the model", WithMeter(model, step))
    with tempfile.TemporaryDirectory() as folder:
        with (timer := WithMeter(model, step, folder)).meter:
            steady_overhead("Meter, with out=", timer)
        for name, rows in (("flopmeter run --out", 4), ("The same, 3× the batch", 12)):
            steady_overhead(name, timer := AsUnderRun(training_step(rows)[1], folder))
            timer.source.finish(Status(FINISHED))
    follow_updates(None)


def memory():
    model, inputs = torch.nn.Linear(8, 8), [torch.ones(2 + size, 8) for size in range(100)]
    with tempfile.TemporaryDirectory() as folder, fm.Meter(model, peak=1e18, window=1000, out=folder) as meter:
        tracemalloc.start()
        held = []
        for step in range(1, 1_000_001):
            with meter.step(), torch.no_grad():
                model(inputs[step % 100])
            if step in (100_000, 1_000_000):
                gc.collect()
                held.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
    print(
        f"Memory held after 1,000,000 steps over that after 100,000: {held[1] / held[0]:.2f} ({held[1] / 1e3:.0f} kB)"
    )


def reading():
    """Jobs of eight ranks, each with 30 copies of a window that a meter wrote."""
    sample = next(Path(__file__).parents[1].glob("tests/data/saved/killed-job/*.jsonl"))
    heading, window = map(json.loads, sample.read_text().splitlines())
    for once in ("notes", "note_effects", "outcome", "raised", "lost_a_peer"):
        del window[once]
    times = []
    for files in (1_000, 10_000):
        with tempfile.TemporaryDirectory() as folder:
            for number in range(files):
                names = {"job": f"job {number // 8}", "rank": number % 8, "world_size": 8}
                lines = [heading | names, *[window] * 29, window | {"outcome": "finished"}]
                text = "".join(json.dumps(line | {"run": f"{number:08x}"}) + "\n" for line in lines)
                Path(folder, f"{number}.jsonl").write_text(text)
            command = [sys.executable, "-m", "flopmeter", "runs", folder, "--by", "job"]
            times.append(seconds(lambda command=command: subprocess.run(command, check=True, capture_output=True)))
    print(
        f"runs --by job, 30 windows a file: 10,000 files take {times[1]:.1f} s, {times[1] / times[0]:.1f}× 1,000 files"
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    overheads()
    memory()
    reading()

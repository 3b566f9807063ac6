"""What metering costs, as ratios within one run: `python benchmarks/metering.py`."""

import contextlib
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

import flopmeter as fm
from flopmeter.live.outlets import Outlets, Pace
from flopmeter.live.steps_found import FoundSteps
from flopmeter.live.windows import Windows

BATCH = {"input_ids": (ids := torch.ones(4, 64, dtype=torch.long)), "labels": ids, "attention_mask": ids}


def tiny_llama():
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=512, **sizes))


class Idle(torch.nn.Linear):
    """Takes the same inputs and does almost nothing, so that the meter's cost stands out from the noise."""

    def forward(self, **batch):
        return self.weight.sum()


def stepper(model, optimizer):
    def step():
        output = model(**BATCH)
        getattr(output, "loss", output).backward()
        optimizer.step()

    return step


def seconds(call, repeats):
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def added(plain, metered, repeats, around=contextlib.nullcontext):
    """The median difference over rounds that take turns."""
    gaps = []
    for _ in range(21):
        before = seconds(plain, repeats)
        with around():
            metered()
            gaps.append(seconds(metered, repeats) - before)
    return statistics.median(gaps)


def inside(meter, call, **sizes):
    def step():
        with meter.step(**sizes):
            call()

    return step


def overheads():
    llama, idle = tiny_llama(), Idle(1, 1)
    real = stepper(llama, torch.optim.AdamW(llama.parameters()))
    whole = statistics.median(seconds(real, 10) for _ in range(9))
    step = stepper(idle, torch.optim.SGD(idle.parameters(), 0.0))
    windows = Windows("h100", None, Pace(), Outlets())
    windows.open(found := FoundSteps(windows))

    @contextlib.contextmanager
    def as_under_run():
        found.calls.start()
        step(), step(), step()
        yield
        found.calls.stop()

    by_formula = inside(fm.Meter(fm.LanguageModel(llama), peak=1e18), int, batch=4, seq=64)
    costs = {
        "Meter, with a formula": added(int, by_formula, 20_000),
        "Meter, with the model": added(step, inside(fm.Meter(idle, peak="h100"), step), 500),
        "flopmeter run": added(step, step, 500, as_under_run),
    }
    print(f"A tiny Llama's step takes {whole * 1e3:.1f} ms.")
    for name, cost in costs.items():
        print(f"  {name:24} adds {cost * 1e6:5.1f} µs, {cost / whole:.3%}")


def memory():
    formula = fm.derive(torch.nn.Linear(8, 8), lambda batch: (torch.empty(batch, 8),), batch=4)
    with tempfile.TemporaryDirectory() as folder, fm.Meter(formula, peak=1e18, window=1000, out=folder) as meter:
        tracemalloc.start()
        held = []
        for step in range(1, 1_000_001):
            with meter.step(batch=2 + step % 100):
                pass
            if step in (100_000, 1_000_000):
                gc.collect()
                held.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
    print(
        f"Memory held after 1,000,000 steps over that after 100,000: {held[1] / held[0]:.2f} ({held[1] / 1e3:.0f} kB)"
    )


def reading():
    sample = (Path(__file__).parents[1] / "tests/data/saved/run-v1.jsonl").read_text().splitlines(keepends=True)
    times = []
    for files in (1_000, 10_000):
        with tempfile.TemporaryDirectory() as folder:
            for number in range(files):
                heading = json.dumps(json.loads(sample[0]) | {"model": f"model {number % 20}"})
                Path(folder, f"{number}.jsonl").write_text(f"{heading}\n{sample[2] * 30}")
            command = [sys.executable, "-m", "flopmeter", "runs", folder]
            times.append(seconds(lambda command=command: subprocess.run(command, check=True, capture_output=True), 1))
    print(f"runs, 30 windows a file: 10,000 files take {times[1]:.1f} s, {times[1] / times[0]:.1f}× 1,000 files")


if __name__ == "__main__":
    torch.set_num_threads(1)
    overheads()
    memory()
    reading()

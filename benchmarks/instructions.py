"""Checks the CPU model against the floating-point instructions that really execute, under valgrind's callgrind.

Needs valgrind, gcc and objdump, on x86-64. It takes a few minutes.

    python benchmarks/instructions.py
"""

import ctypes
import itertools
import re
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import torch
import torch.nn.functional as F

SWITCHES = """
#include <valgrind/callgrind.h>
void start(void) { CALLGRIND_START_INSTRUMENTATION; CALLGRIND_ZERO_STATS; }
void stop(const char *name) { CALLGRIND_DUMP_STATS_AT(name); CALLGRIND_STOP_INSTRUMENTATION; }
"""
ARITHMETIC = re.compile(r"v?(?:(fn?m(?:add|sub)\d{3})|add|sub|mul|div|sqrt|max|min)([sp])([sd])")


def cases():
    matrix, image, filters = torch.rand(256, 256), torch.rand(1, 32, 28, 28), torch.rand(64, 32, 3, 3)
    long, short = torch.rand(1, 1, 1024, 64), torch.rand(1, 1, 256, 64)
    attend = F.scaled_dot_product_attention
    return {
        "Product, 256³": lambda: matrix @ matrix,
        "Convolution, 32 to 64 channels, 3×3 on 28×28": lambda: F.conv2d(image, filters, padding=1),
        "Full attention, 1,024 tokens": lambda: attend(long, long, long),
        "Causal attention, 1,024 tokens": lambda: attend(long, long, long, is_causal=True),
        "Causal attention, 256 tokens": lambda: attend(short, short, short, is_causal=True),
    }


def run_cases(library):
    """Runs under valgrind."""
    switches = ctypes.CDLL(library)
    for number, case in enumerate(cases().values()):
        case()  # the first call loads libraries
        switches.start()
        case()
        switches.stop(f"case-{number}".encode())


def executions(dump):
    """How often each address ran, by library."""
    counts, library, is_call = defaultdict(Counter), "", False
    for line in dump.splitlines():
        if line.startswith("ob="):
            library = line[3:]
        elif line.startswith("0x") and not is_call:  # the line after a call holds the callee's cost
            address, times = line.split()
            counts[library][int(address, 16)] += int(times)
        is_call = line.startswith("calls=")
    return counts


def stretches(addresses):
    """Runs of nearby addresses, since disassembling all of libtorch would take minutes."""
    ordered = sorted(addresses)
    gaps = [index for index in range(1, len(ordered)) if ordered[index] - ordered[index - 1] > 4096]
    return [(ordered[first], ordered[last - 1]) for first, last in itertools.pairwise([0, *gaps, len(ordered)])]


def flops_by_address(library, addresses):
    flops = {}
    for first, last in stretches(addresses):
        bounds = f"--start-address={first}", f"--stop-address={last + 16}"
        listing = subprocess.check_output(["objdump", "-d", "--no-show-raw-insn", *bounds, library], text=True)
        for address, name, operands in re.findall(r"^\s*([0-9a-f]+):\s+(\w+)(.*)", listing, re.MULTILINE):
            if match := ARITHMETIC.fullmatch(name):
                bits = 512 if "zmm" in operands else 256 if "ymm" in operands else 128
                lanes = 1 if match[2] == "s" else bits // (32 if match[3] == "s" else 64)
                flops[int(address, 16)] = lanes * (2 if match[1] else 1)
    return flops


def counted_flops(folder):
    (folder / "switches.c").write_text(SWITCHES)
    subprocess.check_call(["gcc", "-shared", "-fPIC", "-o", folder / "switches.so", folder / "switches.c"])
    options = ["--instr-atstart=no", "--dump-instr=yes", "--dump-line=no", "--compress-pos=no", "--compress-strings=no"]
    program = [sys.executable, __file__, folder / "switches.so"]
    subprocess.check_call(
        ["valgrind", "-q", "--tool=callgrind", *options, f"--callgrind-out-file={folder}/out", *program]
    )
    dumps = (path.read_text() for path in folder.glob("out.*"))
    by_case = {int(re.search(r"case-(\d+)", dump)[1]): executions(dump) for dump in dumps}
    totals = Counter()
    for library in {library for counts in by_case.values() for library in counts}:
        addresses = {address for counts in by_case.values() for address in counts.get(library, ())}
        if not Path(library).is_file():
            ran = max(sum(counts.get(library, {}).values()) for counts in by_case.values())
            assert ran < 100_000, f"{ran} instructions ran in generated code, which cannot be read"
            continue
        # Only code that loops can add up to anything, and each stretch costs a run of objdump.
        hot = {address for address in addresses if any(c[library][address] >= 64 for c in by_case.values())}
        flops = flops_by_address(library, hot) if hot else {}
        for number, counts in by_case.items():
            totals[number] += sum(times * flops.get(address, 0) for address, times in counts[library].items())
    return totals


def main():
    import flopmeter as fm

    with tempfile.TemporaryDirectory() as folder:
        counted = counted_flops(Path(folder))
    print("| Case | Needed | Modelled | Counted | Counted ÷ modelled |\n|---|---:|---:|---:|---:|")
    for number, (name, case) in enumerate(cases().items()):
        report = fm.count(case)
        figures = " | ".join(f"{flops:,}" for flops in (report.flops, report.hardware_flops, counted[number]))
        print(f"| {name} | {figures} | {counted[number] / report.hardware_flops:.3f} |")


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.backends.mkldnn.enabled = False  # oneDNN generates its kernels at run time, where objdump cannot read them
    run_cases(sys.argv[1]) if sys.argv[1:] else main()

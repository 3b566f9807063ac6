"""Compiles the few CPU kernels of vLLM that a small dense model needs: no oneDNN, no NUMA, head size 64.

Usage: python cpu_kernels.py UNPACKED_SDIST INSTALLED_VLLM_PACKAGE
"""

from __future__ import annotations

import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT, PACKAGE = (Path(argument).resolve() for argument in sys.argv[1:3])
SOURCES, OBJECTS = ROOT / "csrc/cpu", ROOT / "obj"
TORCH = Path(importlib.util.find_spec("torch").origin).parent
INCLUDES = (ROOT / "csrc", SOURCES, TORCH / "include", TORCH / "include/torch/csrc/api/include")
DEFINES = "VLLM_CPU_EXTENSION VLLM_NUMA_DISABLED VLLM_STANDALONE_CPU_MRV2 TORCH_EXTENSION_NAME=_C Py_LIMITED_API=3"
COMPILER = [
    *"g++ -std=c++20 -O1 -fPIC -fopenmp -w -mf16c -mavx2".split(),  # noqa: SIM905
    *(f"-D{name}" for name in DEFINES.split()),
    *(f"-I{folder}" for folder in (*INCLUDES, sysconfig.get_path("include"))),
]
KERNELS = (
    "cpu_attn utils cpu_isa block_table input_batch sampling_kernels spec_decode_utils "
    "activation layernorm pos_encoding"
)
REGISTRATION = re.compile(r'ops\.(?:def|impl)\((?:"(?:[^"\\]|\\.)*"|[^;"])*\);')


def generate_attention() -> None:
    generator = (SOURCES / "generate_cpu_attn_dispatch.py").read_text()
    generator = re.sub(r"HEAD_DIMS_32 = .*", "HEAD_DIMS_32 = [64]", generator)
    (SOURCES / "generate_small.py").write_text(re.sub(r"HEAD_DIMS_16 = .*", "HEAD_DIMS_16 = []", generator))
    subprocess.run([sys.executable, "generate_small.py"], cwd=SOURCES, check=True)


def compiled(name: str) -> Path:
    target = OBJECTS / f"{name}.o"
    subprocess.run([*COMPILER, "-include", OBJECTS / "pch.h", "-c", SOURCES / f"{name}.cpp", "-o", target], check=True)
    return target


def bindings_for(objects: list[Path]) -> str:
    """vLLM's own, less the ops whose kernels were left out."""
    defined = set(re.findall(r" T (\w+)\(", subprocess.check_output(["nm", "-C", *objects], text=True)))
    bindings = (SOURCES / "torch_bindings.cpp").read_text()

    def op_of(statement: str) -> str:
        return re.search(r'"(\w+)', statement)[1]

    kernels = ((statement, re.search(r"&(\w+)\);$", statement)) for statement in REGISTRATION.findall(bindings))
    missing = {op_of(statement) for statement, kernel in kernels if kernel and kernel[1] not in defined}
    return REGISTRATION.sub(lambda found: "" if op_of(found[0]) in missing else found[0], bindings)


def main() -> None:
    OBJECTS.mkdir(exist_ok=True)
    generate_attention()
    (OBJECTS / "pch.h").write_text("#include <torch/all.h>\n#include <torch/library.h>\n")
    subprocess.run([*COMPILER, "-x", "c++-header", OBJECTS / "pch.h"], check=True)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compiled, [name for name in KERNELS.split() if (SOURCES / f"{name}.cpp").exists()]))
    (SOURCES / "bindings_small.cpp").write_text(bindings_for(objects))
    libraries = [f"-L{TORCH}/lib", f"-Wl,-rpath,{TORCH}/lib", "-ltorch_cpu", "-lc10"]
    link = ["g++", "-shared", "-fopenmp", *objects, compiled("bindings_small"), *libraries]
    subprocess.run([*link, "-o", PACKAGE / "_C_AVX2.abi3.so"], check=True)
    for name in ("_C", "_C_AVX512"):  # vLLM loads one of the three, by the processor
        shutil.copy(PACKAGE / "_C_AVX2.abi3.so", PACKAGE / f"{name}.abi3.so")


if __name__ == "__main__":
    main()

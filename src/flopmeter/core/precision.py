"""Short names for number formats."""

from __future__ import annotations

import functools

_SHORT_NAMES = {
    "float64": "fp64",
    "double": "fp64",
    "float32": "fp32",
    "float": "fp32",
    "float16": "fp16",
    "half": "fp16",
    "bfloat16": "bf16",
    "long": "int64",
    "int": "int32",
    "qint8": "int8",
    "quint8": "int8",
    "qint32": "int32",
    "quint4x2": "int4",
    "quint2x4": "int2",
}
_FLOATS = ("fp64", "fp32", "tf32", "fp16", "bf16", "fp8", "fp4", "complex128", "complex64", "complex32")
_INTEGERS = ("int64", "int32", "int16", "int8", "int4", "int2", "uint64", "uint32", "uint16", "uint8", "bool")

NO_PRECISION = "none"
PRECISIONS = (*_FLOATS, *_INTEGERS, NO_PRECISION)


@functools.lru_cache(maxsize=256)
def precision_name(dtype: object) -> str:
    """The short name of a torch dtype, or of any usual spelling of one: "bfloat16" is "bf16"."""
    name = str(dtype).lower().removeprefix("torch.")
    if name.startswith(("float8", "float4")):
        return f"fp{name[5]}"
    return _SHORT_NAMES.get(name, name)


def is_floating(precision: str) -> bool:
    return precision in _FLOATS


def is_complex(precision: str) -> bool:
    return precision.startswith("complex")


def element_bytes(precision: str) -> int:
    return max(int("".join(filter(str.isdigit, precision)) or 8) // 8, 1)

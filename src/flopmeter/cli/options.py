"""The options that choose a model's sizes, which several commands share."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from flopmeter.core.units import parse_size

if TYPE_CHECKING:
    from flopmeter.sources.workload import Request

_MODEL_OPTIONS = (
    click.argument("model"),
    click.option(
        "--input",
        "inputs",
        multiple=True,
        metavar="SHAPE",
        help="An input, like 1x3x224x224 or 1x128:int64. Repeat it for more.",
    ),
    click.option("--dtype", metavar="NAME", help="fp32, bf16, fp16 or fp64. By default the model's own."),
    click.option("--backward", is_flag=True, help="Count the backward pass too, with a named model in train mode."),
    click.option(
        "--task",
        type=click.Choice(["train", "prefill", "decode"], case_sensitive=False),
        help="For a language model. By default prefill.",
    ),
    click.option("--batch", metavar="SIZE", help="The batch size. By default 1."),
    click.option(
        "--seq",
        metavar="SIZE",
        help="The length, like 8192 or 8k. By default 1024, or the model's maximum if less.",
    ),
    click.option("--trust-remote-code", is_flag=True, help="Run the code that a config points to."),
)


def model_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_MODEL_OPTIONS):
        command = option(command)
    return command


def request_from(
    inputs: tuple[str, ...],
    dtype: str | None,
    batch: str | None,
    seq: str | None,
    tokens: str | None = None,
    **rest: Any,
) -> Request:
    sizes: dict[str, Any] = {
        "batch": None if batch is None else parse_size(batch, "--batch"),
        "seq": None if seq is None else parse_size(seq, "--seq"),
        "tokens": None if tokens is None else parse_size(tokens, "--tokens", k=1000),
    }
    # torch is imported only now, so that help and mistakes are quick.
    from flopmeter.sources.dtypes import InputSpec, float_dtype
    from flopmeter.sources.workload import Request

    return Request(tuple(map(InputSpec.parse, inputs)), None if dtype is None else float_dtype(dtype), **sizes, **rest)

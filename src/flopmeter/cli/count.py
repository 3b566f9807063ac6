"""`flopmeter count`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import click

from flopmeter.cli.options import json_option, listed, model_options, request_from
from flopmeter.cli.running import keeping_output_clean, reporting_errors, show
from flopmeter.core.errors import InputError
from flopmeter.render.kernels import comparison
from flopmeter.results.report import GROUPINGS
from flopmeter.results.report_file import encode_report
from flopmeter.rules.kernels import TITLES


@click.command(short_help="Count a model's FLOPs, MACs, bytes and parameters.")
@model_options
@click.option("--tokens", metavar="AMOUNT", help="Also give the cost of training on this many tokens, like 15T.")
@click.option(
    "--depth", type=click.IntRange(min=0), help="How deep the module tree goes. By default, to fill a screen."
)
@click.option("--by", type=click.Choice(GROUPINGS), default="module", show_default=True, help="What to group by.")
@click.option("--on", metavar="DEVICES", help="Add each device's roofline bound, like h100,a100,l4.")
@click.option("--target", metavar="DEVICE", help="Assume this device's kernels, for hardware FLOPs.")
@click.option(
    "--attention",
    metavar="KERNELS",
    help=f"Assume this attention kernel, or compare several: {', '.join(TITLES)}, or all.",
)
@json_option
@click.option("--strict", is_flag=True, help="Exit 1 if an op has no rule.")
@reporting_errors
def count(
    model: str,
    depth: int | None,
    by: str,
    on: str | None,
    attention: str | None,
    as_json: bool,
    strict: bool,
    **sizes: Any,
) -> None:
    """Count MODEL's FLOPs, MACs, bytes and parameters. No weights are downloaded.

    \b
    MODEL is one of:
      torchvision:NAME   torchvision:resnet50
      timm:NAME          timm:convnext_tiny
      hf:ID              hf:openai-community/gpt2
      a config.json, or its folder
      file.py:function   which returns a model, or (model, inputs)
    """
    kernels = list(TITLES) if attention == "all" else listed(attention)
    if len(kernels) > 1 and (as_json or on):
        raise InputError("Several kernels make a table of their own. With --json or --on, give --attention one kernel.")
    with keeping_output_clean():
        from flopmeter.api.devices import device

        devices = [device(name) for name in listed(on)]
        request = request_from(**sizes)
        from flopmeter.api.targets import kernel_named
        from flopmeter.sources.naming import count_named

        kernels = [kernel_named(name) for name in kernels]
        reports = [count_named(model, replace(request, attention=kernel)) for kernel in kernels or [None]]
    report, bounds = reports[0], reports[0].on(*devices)
    if len(reports) > 1:
        show(comparison({kernel: report.tables for kernel, report in zip(kernels, reports, strict=True)}))
    elif as_json:
        show(encode_report(report.tables, **({"bounds": bounds.records()} if devices else {})))
    else:
        show(f"{report.table(depth, by)}\n\n{bounds}")
    if strict:
        report.require_complete()

"""`flopmeter count`."""

from __future__ import annotations

from typing import Any

import click

from flopmeter.cli.options import model_options, request_from
from flopmeter.cli.running import keeping_output_clean, reporting_errors, show
from flopmeter.results.report import GROUPINGS


@click.command(short_help="Count a model's FLOPs, MACs, bytes and parameters.")
@model_options
@click.option("--tokens", metavar="AMOUNT", help="Also give the cost of training on this many tokens, like 15T.")
@click.option(
    "--depth", type=click.IntRange(min=0), help="How deep the module tree goes. By default, to fill a screen."
)
@click.option("--by", type=click.Choice(GROUPINGS), default="module", show_default=True, help="What to group by.")
@click.option("--json", "as_json", is_flag=True, help="Print the saved format, which flopmeter.load reads.")
@click.option("--strict", is_flag=True, help="Exit 1 if an op has no rule.")
@reporting_errors
def count(model: str, depth: int | None, by: str, as_json: bool, strict: bool, **sizes: Any) -> None:
    """Count MODEL's FLOPs, MACs, bytes and parameters. No weights are downloaded.

    \b
    MODEL is one of:
      torchvision:NAME   torchvision:resnet50
      timm:NAME          timm:convnext_tiny
      hf:ID              hf:openai-community/gpt2
      a config.json, or its folder
      file.py:function   which returns a model, or (model, inputs)
    """
    with keeping_output_clean():
        request = request_from(**sizes)
        from flopmeter.sources.naming import count_named

        report = count_named(model, request)
    show(report.to_json() if as_json else report.table(depth, by))
    if strict:
        report.require_complete()

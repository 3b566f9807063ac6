"""The `flopmeter` command."""

from __future__ import annotations

import click

from flopmeter.cli.count import count
from flopmeter.core.version import VERSION


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(VERSION, prog_name="flopmeter")
def main() -> None:
    """How much work a PyTorch model is: FLOPs, MACs, bytes and parameters."""


main.add_command(count)

"""The `flopmeter` command."""

from __future__ import annotations

import click

from flopmeter.cli.count import count
from flopmeter.cli.counters import counters
from flopmeter.cli.devices import devices
from flopmeter.cli.measure import measure, profile
from flopmeter.core.version import VERSION


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(VERSION, prog_name="flopmeter")
def main() -> None:
    """How much work a PyTorch program is, and how well the hardware does it."""


for command in (count, measure, profile, counters, devices):
    main.add_command(command)

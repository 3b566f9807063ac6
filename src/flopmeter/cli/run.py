"""`flopmeter run`."""

from __future__ import annotations

import sys
from typing import Any, NoReturn

import click

from flopmeter.cli.options import label_option, labels_from, out_option, peak_option
from flopmeter.cli.running import reporting_errors
from flopmeter.live import launch
from flopmeter.live.outlets import Outlets, Pace


@click.command(
    short_help="Run a script unchanged, and log its MFU.",
    context_settings={"allow_interspersed_args": False},
)
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is a module, as with python -m.")
@out_option
@click.option("--name", help="The model's name in run files and counters. By default its own.")
@label_option
@peak_option
@click.option("--window", type=click.IntRange(min=1), metavar="STEPS", help="Report this often. By default every 10 s.")
@click.option(
    "--prometheus", type=click.IntRange(1, 65535), metavar="PORT", help="Serve counters, plus the local rank."
)
@click.option("--prometheus-host", default="127.0.0.1", show_default=True, help="The address to serve them on.")
@click.option("--quiet", is_flag=True, help="Log only warnings.")
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
@reporting_errors
def run(
    script: str,
    arguments: tuple[str, ...],
    is_module: bool,
    labels: tuple[str, ...],
    peak: str | None,
    window: int | None,
    prometheus: int | None,
    quiet: bool,
    **sinks: Any,
) -> None:
    """Run SCRIPT with its own ARGUMENTS, and log TFLOP/s and MFU. Its exit code is passed on.

    \b
    Steps are found from the optimizer. With none, each call of a model is a step.
    For several ranks: torchrun --nproc-per-node 8 -m flopmeter run --out runs train.py
    """
    from flopmeter.api.devices import check_peak

    launch.check_runnable(script, is_module)
    check_peak(peak)
    outlets = Outlets(labels=labels_from(labels), log=not quiet, prometheus=prometheus or False, **sinks)

    def make_windows() -> object:
        from flopmeter.live.windows import Windows

        return Windows(peak, None, Pace(window), outlets)

    launch.meter_this_process(make_windows, outlets)
    launch.run_as_main(script, is_module, arguments)


def end_as_python_would(error: BaseException) -> NoReturn:
    """With the script's own traceback, and death by SIGINT after an interrupt."""
    shown, trace = sys.excepthook, error.__traceback__
    sys.excepthook = lambda kind, value, _: shown(kind, value.with_traceback(trace), trace)
    raise error

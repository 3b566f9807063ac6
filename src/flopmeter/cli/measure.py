"""`flopmeter measure` and `flopmeter profile`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from flopmeter.cli.options import (
    json_option,
    label_option,
    labels_from,
    model_options,
    out_option,
    peak_option,
    run_options,
    stacked,
    top_option,
)
from flopmeter.cli.presenting import check_files, file_options, write_files
from flopmeter.cli.terminal import keeping_output_clean, reporting_errors, show, showing_progress
from flopmeter.core.errors import InputError
from flopmeter.core.faults import log_caught
from flopmeter.live.sinks.write_run import write_run
from flopmeter.results.profile import GROUPINGS
from flopmeter.sources.options import request_from

if TYPE_CHECKING:
    from flopmeter.results.measurement import Measurement
    from flopmeter.sources.workload import Workload

_timing_options = stacked(
    model_options,
    run_options,
    peak_option,
    click.option("--repeats", type=click.IntRange(min=1), help="How many calls to time. By default, a second's worth."),
    json_option,
    file_options,
)


class TimedModel(NamedTuple):
    """What to time, and how. `sizes` are the model's own options."""

    model: str
    device: str | None
    threads: int | None
    compiles: bool
    peak: str | None
    repeats: int | None
    sizes: dict[str, Any]

    @staticmethod
    def of(options: dict[str, Any]) -> TimedModel:
        own = {name: value for name, value in options.items() if name in TimedModel._fields}
        return TimedModel(**own, sizes={name: value for name, value in options.items() if name not in own})


@click.command(short_help="Measure a model's TFLOP/s and MFU on this machine.")
@_timing_options
@out_option
@label_option
@reporting_errors
def measure(as_json: bool, out: str | None, labels: tuple[str, ...], **options: Any) -> None:
    """Time MODEL with random weights, and give its TFLOP/s and MFU. MODEL is as for `flopmeter count`."""
    named, files = labels_from(labels), _files(options)
    if named and out is None:
        raise InputError("--label names the run file. Give --out DIR too.")
    asked = TimedModel.of(options)
    result, workload = _timed("measure", asked)
    result = replace(_named(result, workload, asked.compiles), predicted=_predicted(asked))
    show(result.to_json() if as_json else result.table())
    write_files(result, *files)
    if out is not None:
        write_run(result, out, labels=named)


@click.command(short_help="Show where a model's time goes, by module and by op.")
@_timing_options
@click.option("--by", type=click.Choice(GROUPINGS), help="Show this one table. By default, by module and by op.")
@top_option
@click.option("--depth", type=click.IntRange(min=0), help="Add the modules below this depth to their ancestors.")
@reporting_errors
def profile(as_json: bool, by: str | None, top: int, depth: int | None, **options: Any) -> None:
    """Time each of MODEL's ops, and list where the most time is lost against the roofline."""
    files = _files(options)
    asked = TimedModel.of(options)
    result, workload = _timed("profile", asked)
    result = replace(result, measurement=_named(result.measurement, workload, asked.compiles))
    show(result.to_json() if as_json else result.table(by, top, depth))
    write_files(result, *files)


def _files(options: dict[str, Any]) -> tuple[str | None, str | None]:
    files = options.pop("html"), options.pop("roofline")
    check_files(*files)
    return files


def _timed(verb: str, asked: TimedModel) -> tuple[Any, Workload]:
    """Builds the named model, and runs `measure` or `profile` on it."""
    with keeping_output_clean(), showing_progress():
        request = request_from(**asked.sizes)
        import flopmeter
        from flopmeter.machine.named_devices import device_from
        from flopmeter.sources.runnable import runnable, running

        given = None if asked.peak is None else device_from(asked.peak)
        workload = runnable(asked.model, request, asked.device, asked.compiles)
        time: Callable[..., Any] = getattr(flopmeter, verb)
        with running(workload, asked.threads):
            options = {"kwargs": workload.kwargs, "backward": workload.backward, "peak": given}
            return time(workload.model, *workload.args, repeats=asked.repeats, **options), workload


def _predicted(asked: TimedModel) -> tuple[float, float, float] | None:
    """The low, the middle and the high of this machine's prediction. A measurement never fails for want of one."""
    import flopmeter
    from flopmeter.machine.hardware import usable_real_device
    from flopmeter.sources.naming import is_script
    from flopmeter.sources.runnable import with_threads

    if is_script(asked.model):  # the user's own code is run no more than was asked for
        return None
    try:
        with keeping_output_clean(), showing_progress(), with_threads(asked.threads):
            device = str(usable_real_device(asked.device))
            one = flopmeter.predict(asked.model, on=device, compiled=asked.compiles, **asked.sizes)
    except Exception as error:
        log_caught(error, "predicting what was measured")
        return None
    assert isinstance(one, flopmeter.Prediction)
    return (one.low, one.seconds, one.high) if one.low and one.seconds and one.high else None


def _named(result: Measurement, workload: Workload, compiles: bool) -> Measurement:
    from flopmeter.sources.counting import renamed

    report = renamed(result.report, f"{workload.name}, compiled" if compiles else workload.name, workload.notes)
    return replace(result, report=report)

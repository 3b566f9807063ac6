"""What changed between two runs: their speed, and where a step's time goes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from flopmeter.analysis.fleet import Group
from flopmeter.analysis.jobs.losses import USEFUL
from flopmeter.analysis.reading import devices_in
from flopmeter.core.units import format_amount, format_rate, format_seconds, format_share
from flopmeter.render.grid import Grid
from flopmeter.render.sheet import Sheet
from flopmeter.results.files.report_file import as_json
from flopmeter.results.laid_out import LaidOut

FORMAT, VERSION = "flopmeter-run-diff", 1
_IN_A_STEP = {
    USEFUL: "forward and backward",
    "data": "data",
    "optimizer": "optimizer",
    "communication": "communication",
    "stragglers": "waiting for stragglers",
    "stalls": "stalls",
}
_WORTH_SAYING = 0.02  # of a step


class RunFigure(NamedTuple):
    """One line of the comparison. `key` is its name for programs, and `write` shows its value."""

    key: str
    name: str
    value: float | None
    write: Callable[[Any], str]


@dataclass(frozen=True, repr=False)
class RunDifference(LaidOut):
    """Two runs side by side, each with its name. A run is all of one file or one folder."""

    before: Group
    after: Group
    names: tuple[str, str]

    def records(self, by: str | None = None) -> list[dict[str, Any]]:
        pairs = zip(_figures(self.before), _figures(self.after), strict=True)
        return [{"name": first.key, "before": first.value, "after": second.value} for first, second in pairs]

    def to_json(self) -> str:
        totals = {record.pop("name"): record for record in self.records()}
        return as_json({"format": FORMAT, "version": VERSION, "totals": totals, "findings": self._findings()})

    def _findings(self) -> list[str]:
        before, after = step_seconds(self.before), step_seconds(self.after)
        if not (before and after):
            return [f"The run {'after' if before else 'before'} has no timed step, so steps cannot be compared."]
        if abs(after - before) < _WORTH_SAYING * before:
            return [f"A step takes as long as it did, within {_WORTH_SAYING:.0%}."]
        sentence = f"A step takes {format_seconds(abs(after - before))} {'more' if after > before else 'less'}."
        parts = _parts_of_a_step(self.before), _parts_of_a_step(self.after)
        if all(parts):
            changes = {name: (parts[1][name] - parts[0][name]) * (1 if after > before else -1) for name in parts[0]}
            most = max(changes, key=changes.__getitem__)
            sentence += f" The largest part of that, {format_seconds(changes[most])}, is in {_IN_A_STEP[most]}."
        return [sentence]

    def _sheet(self, by: str | None, top: int | None, is_page: bool) -> Sheet:
        rows = []
        for first, second in zip(_figures(self.before), _figures(self.after), strict=True):
            if first.value or second.value:
                shown = ["-" if side.value is None else side.write(side.value) for side in (first, second)]
                ratio = f"{second.value / first.value:.2f}×" if first.value and second.value else "-"
                rows.append([first.name, *shown, ratio])
        return Sheet(
            "Two runs",
            [f"before: {self.names[0]}", f"after: {self.names[1]}", "measured"],
            advice=("What changed", self._findings()),
            tables=[("Totals", Grid(["Figure", "Before", "After", "Ratio"], rows))],
            notes=list(dict.fromkeys([*self.before.reading.notes, *self.after.reading.notes])),
        )


def step_seconds(run: Group) -> float | None:
    """The mean time of a step after start-up. Where the files do not tell start-up apart, of every timed step."""
    reading = run.reading
    if parts := _parts_of_a_step(run):
        return sum(parts.values())
    return reading.seconds / reading.timed_steps if reading.timed_steps else None


def _parts_of_a_step(run: Group) -> dict[str, float]:
    reading = run.reading
    later_steps = reading.steps - run.runs  # each run's first is start-up
    if not (reading.forward_seconds and reading.device_seconds and reading.seconds and later_steps > 0):
        return {}
    devices = devices_in(reading) or 1
    return {name: run.uses[name] / devices / later_steps for name in _IN_A_STEP}


def _figures(run: Group) -> list[RunFigure]:
    reading, parts = run.reading, _parts_of_a_step(run)
    devices = devices_in(reading)
    startup = reading.startup_seconds / devices if devices and reading.startup_seconds else None
    work = reading.matmul_flops / reading.steps if reading.steps else None
    return [
        RunFigure("steps", "Steps", reading.steps, "{:,}".format),
        RunFigure("devices", "Devices", devices, "{:,}".format),
        RunFigure("mfu", "MFU", reading.mfu, format_share),
        RunFigure("steady_mfu", "Steady MFU", reading.steady_mfu, format_share),
        RunFigure("useful_share", "Useful share of held time", run.useful_share, format_share),
        RunFigure("tokens_per_second", "Tokens a second", reading.tokens_per_second, format_rate),
        RunFigure("samples_per_second", "Samples a second", reading.samples_per_second, format_rate),
        RunFigure("step_matmul_flops", "Products' FLOPs in a step", work, format_amount),
        RunFigure("step_seconds", "A step", step_seconds(run), format_seconds),
        *(
            RunFigure(f"step_{key}_seconds", f"  {name}", parts.get(key), format_seconds)
            for key, name in _IN_A_STEP.items()
        ),
        RunFigure("slowest_step_seconds", "Slowest step", reading.slowest_step_seconds or None, format_seconds),
        RunFigure("startup_seconds", "Start-up", startup, format_seconds),
        RunFigure("peak_memory", "Peak memory", reading.peak_memory or None, lambda most: format_amount(most, "B")),
        RunFigure("flops_per_joule", "FLOPs a joule", reading.flops_per_joule, format_amount),
    ]

"""Opens whatever flopmeter saved. Files come from other people, so nothing in one is ever run."""

from __future__ import annotations

from typing import Any

import msgspec

from flopmeter.core.errors import InputError
from flopmeter.core.files import FilePath, read_json
from flopmeter.results import report_file
from flopmeter.results.report import Report


def load(path: FilePath) -> Any:
    """The `Report` or the `Formula` that `save` wrote to this path."""
    content = read_json(path)
    readers = {report_file.FORMAT: (report_file.VERSION, lambda: Report(report_file.decode_report(content)))}
    name, version = content.get("format"), content.get("version")
    if type(version) is int and (not isinstance(name, str) or name in readers):
        newest = readers[name][0] if isinstance(name, str) else max(known for known, _ in readers.values())
        if version > newest:
            raise InputError(
                f"{path} has format version {version}, and this flopmeter reads up to version {newest}. "
                "Upgrade flopmeter to open it."
            )
    if not isinstance(name, str) or name not in readers or type(version) is not int or version < 1:
        raise InputError(f'{path} is not a flopmeter report or formula: it lacks their "format" and "version".')
    try:
        return readers[name][1]()
    except (msgspec.ValidationError, ValueError) as error:
        raise InputError(f"{path} is damaged: {error}. Save it again.") from error

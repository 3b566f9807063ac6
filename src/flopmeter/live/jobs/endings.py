"""Tells how a program is ending. No signal handler is ever set, so a program dies as it would have."""

from __future__ import annotations

import _sitebuiltins  # noqa: PLC2701
import dis
import functools
import inspect
import re
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

from flopmeter.analysis.jobs.status import FAILED, FINISHED, Status

# How torch.distributed's errors look when another rank has gone, or never came.
_FROM_A_PEER = re.compile(r"^Dist\w*Error|gloo|nccl|by peer", re.IGNORECASE)


def ending_by(error: BaseException | None) -> Status:
    """The status of a program that this error ends, or that ends without one."""
    if error is None or isinstance(error, GeneratorExit):
        return Status(FINISHED)
    if isinstance(error, SystemExit):
        return ending_with_code(error.code)
    name = type(error).__name__
    words = " ".join([name, *(part for part in error.args if type(part) is str)])
    return Status(FAILED, raised=name, lost_a_peer=isinstance(error, RuntimeError) and bool(_FROM_A_PEER.search(words)))


def ending_with_code(code: object) -> Status:
    number = code if isinstance(code, int) else int(code is not None)  # Python prints any other, and exits with 1
    return Status(FAILED, raised=f"exit code {number:d}") if number else Status(FINISHED)


def ending_at_exit(code: object = None) -> Status:
    """For a function that `atexit` calls. Python keeps an error that nothing caught, but so does a prompt."""
    is_interactive = hasattr(sys, "ps1")
    error = None if is_interactive else getattr(sys, "last_value", None)
    return ending_with_code(code) if error is None else ending_by(error)


class ExitCodes:
    """Keeps the code of the latest `sys.exit`, `exit` or `quit`. Python does not tell it to the functions at exit."""

    def __init__(self) -> None:
        self._code: object = None
        self._outermost: FrameType | None = None  # the frame that the exit must leave to end the program

    def take(self) -> object:
        """The code with which the program is ending. None if it caught the exit, and ran on to its end."""
        frame, self._outermost = self._outermost, None  # it would keep the program's globals alive
        if frame is None or dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN"):
            return None
        return self._code

    def follow(self) -> None:
        sys.exit = self._noting(sys.exit)
        quitter: Any = _sitebuiltins.Quitter  # the class of `exit` and `quit`
        quitter.__call__ = self._noting(quitter.__call__)

    def _noting(self, own: Callable[..., NoReturn]) -> Callable[..., NoReturn]:
        @functools.wraps(own)
        def noting(*args: Any, **kwargs: Any) -> NoReturn:
            try:
                own(*args, **kwargs)
            except SystemExit as ending:
                if threading.current_thread() is threading.main_thread():  # in any other, it ends only that thread
                    self._code = ending.code
                    self._outermost = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())][-1]
                raise

        return noting

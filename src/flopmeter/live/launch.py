"""Runs a script as Python would, in this process, and starts metering when the script imports torch."""

from __future__ import annotations

import atexit
import importlib.abc
import importlib.machinery
import importlib.util
import os
import runpy
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

from flopmeter.core.errors import InputError
from flopmeter.live.outlets import Outlets

_NOTHING_SEEN = (
    "No model was called in this process's main thread, so nothing was metered. For a script that starts its own "
    "workers, use torchrun with -m flopmeter run, or put a flopmeter.Meter in each worker."
)


class AfterTorch(importlib.abc.MetaPathFinder):
    """A script may set variables such as OMP_NUM_THREADS before it imports torch, so torch must not come first."""

    def __init__(self, then: Callable[[], None]) -> None:
        self._then = then

    def find_spec(self, name: str, path: object, target: object = None) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name) if name == "torch" else None
        loader: Any = None if spec is None else spec.loader
        if loader is not None:
            load = loader.exec_module

            def load_and_go_on(module: types.ModuleType) -> None:
                del loader.exec_module
                load(module)
                sys.meta_path.remove(self)
                self._then()

            loader.exec_module = load_and_go_on
        return spec


def meter_this_process(make_windows: Callable[[], Any], outlets: Outlets) -> None:
    def say_if_idle() -> None:
        if not outlets.has_sent and os.getpid() == process:
            outlets.notes.warn(_NOTHING_SEEN)

    def start() -> None:
        with outlets.notes.catching():
            from flopmeter.live.steps_found import FoundSteps

            windows = make_windows()
            windows.open(steps := FoundSteps(windows))
            atexit.register(steps.finish)
            if hasattr(os, "register_at_fork"):  # a data loader's workers
                os.register_at_fork(after_in_child=steps.abandon)
            steps.calls.start()

    process = os.getpid()
    atexit.register(say_if_idle)
    if "torch" in sys.modules:
        start()
    else:
        sys.meta_path.insert(0, AfterTorch(start))


def check_runnable(target: str, is_module: bool) -> None:
    if not is_module and not os.path.exists(target):
        hint = "Leave out `python`" if os.path.basename(target).startswith("python") else "Check the path"
        if target == "torchrun":
            hint = "Put it first: torchrun --nproc-per-node 2 -m flopmeter run train.py"
        raise InputError(f"There is no script {target}. {hint}, or give a module with -m.")
    if is_module:
        sys.path.insert(0, os.getcwd())
        try:
            is_found = importlib.util.find_spec(target.partition(".")[0]) is not None
        except (ImportError, ValueError):
            is_found = False
        finally:
            del sys.path[0]
        if not is_found:
            raise InputError(f"There is no module {target}. Check the name, and that it is installed.")


def run_as_main(target: str, is_module: bool, arguments: Sequence[str]) -> None:
    """The script stays `__main__` to the end, since pickle and spawned workers look for its classes there."""
    sys.argv = [target, *arguments]
    is_file = not is_module and os.path.isfile(target) and not target.endswith((".zip", ".pyz", ".pyc"))
    sys.path[0] = os.path.dirname(os.path.realpath(target)) if is_file else os.getcwd()
    try:
        if is_file:
            _run_file(os.path.abspath(target))
        elif is_module:
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(target, run_name="__main__")
    except SystemExit:
        raise
    except BaseException as error:
        trace = error.__traceback__
        while trace is not None and trace.tb_frame.f_globals["__name__"] in (__name__, "runpy"):
            trace = trace.tb_next
        raise ScriptError(error.with_traceback(trace)) from None


class ScriptError(BaseException):
    """Carries what the script raised past the command's own handling of errors and interrupts."""


def _run_file(path: str) -> None:
    main: Any = types.ModuleType("__main__")
    main.__file__, main.__cached__ = path, None
    main.__loader__ = importlib.machinery.SourceFileLoader("__main__", path)
    main.__builtins__ = sys.modules["builtins"]
    sys.modules["__flopmeter_main__"], sys.modules["__main__"] = sys.modules["__main__"], main
    with open(path, "rb") as file:
        code = compile(file.read(), path, "exec", dont_inherit=True)
    exec(code, vars(main))

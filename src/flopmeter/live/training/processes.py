"""Meters this process for `flopmeter run`, and every Python process that it starts.

A forked process carries on from its parent's settings. Any other finds them in the environment, through a
`sitecustomize` module on its PYTHONPATH. Until a process imports torch, this imports next to nothing.
"""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import time
from typing import Any

from flopmeter.core.imports import when_imported

VARIABLE = "FLOPMETER_RUN"

_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")
_EXIT_AT_ONCE = os._exit
_NOTHING_SEEN = (
    "No model was called in this process or in those that it started, so nothing was metered. A Python that is "
    "started with -I, -E or -S, or without this one's environment, is not followed."
)


def pass_to_children(settings: dict[str, Any]) -> None:
    """Puts the run's settings in the environment, for every process that starts from here.

    `settings` are the command's options. This process, and what it execs, is the root of the run.
    """
    # Under a launcher, each rank has a `flopmeter run` of its own, which says nothing of their job.
    launch = "" if "RANK" in os.environ or "LOCAL_RANK" in os.environ else os.urandom(8).hex()
    os.environ[VARIABLE] = json.dumps(settings | {"root": os.getpid(), "launch": launch})
    paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    os.environ["PYTHONPATH"] = os.pathsep.join([_STARTUP, *(path for path in paths if path and path != _STARTUP)])


class MeteredProcess:
    """The meter that `flopmeter run` has in this process. A fork gets one of its own."""

    def __init__(self) -> None:
        self._settings: dict[str, Any] = {}
        self._finder: Any = None
        self._exit_codes: Any = None
        self._began = time.perf_counter()
        self.error: BaseException | None = None  # that ended a script which ran in this process

    def start_metering(self) -> None:
        """Takes the settings from the environment. A later call, as by an inner `flopmeter run`, replaces them."""
        is_first = not self._settings
        self._remove_idle_file()
        self._settings = json.loads(os.environ[VARIABLE])
        if self._settings["root"] == os.getpid():
            self._create_idle_file()
        # torchrun sets this for its ranks alone. The processes that a rank starts have it too, and are no ranks.
        if "TORCHELASTIC_RUN_ID" in os.environ:
            self._settings.setdefault("rank_process", os.getpid())
            os.environ[VARIABLE] = json.dumps(self._settings)
        if is_first:
            # A script may set variables such as OMP_NUM_THREADS before it imports torch, so torch must not come first.
            when_imported("torch", lambda _: self._start_with_torch())
        elif self._finder is not None:
            self._start_afresh()

    def _create_idle_file(self) -> None:
        """Makes the file by which the run's root learns that nothing was metered.

        Any process that meters something removes this file. If it is there at the end, none did.
        """
        import tempfile

        with contextlib.suppress(OSError):
            handle, path = tempfile.mkstemp(prefix="flopmeter-idle-")
            os.close(handle)
            self._settings["idle_file"] = path
            os.environ[VARIABLE] = json.dumps(self._settings)
            atexit.register(_say_if_idle, path, os.getpid())

    def _start_with_torch(self) -> None:
        from flopmeter.capture.events.meetings import before_meeting_other_ranks
        from flopmeter.live.jobs.endings import ExitCodes

        self._exit_codes = ExitCodes()
        if self._settings["out"] or self._settings["loggers"]:  # nothing else records an outcome
            self._exit_codes.follow()
        if self._settings["out"]:
            before_meeting_other_ranks(self._meets_other_ranks)
        self._start_afresh()
        self._write_before_each_result()
        atexit.register(self._finish)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._start_in_a_fork)

    def _meets_other_ranks(self, rank: int, world_size: int) -> None:
        if self._finder is not None and self._finder.meets_other_ranks(rank, world_size):
            self._remove_idle_file()

    def _start_in_a_fork(self) -> None:
        """Gives a forked process a meter that writes when it exits.

        A forked process ends with `os._exit`, which runs nothing that was registered for the exit.
        """

        from flopmeter.live.jobs.endings import ending_with_code

        def finish_and_exit(status: int) -> None:
            try:
                if self._finder is not None:
                    # After a failure, waiting for the device could hang.
                    (self._finder.end_at_once if status else self._finder.finish)(ending_with_code(status))
            finally:
                _EXIT_AT_ONCE(status)

        os._exit = finish_and_exit  # type: ignore[assignment]
        self._began = time.perf_counter()
        self._start_afresh()

    def _start_afresh(self) -> None:
        """Makes a new meter from the settings, in place of any other."""
        from flopmeter.live.note_log import NoteLog

        with NoteLog().catching():
            from flopmeter.live.outlets import Outlets, Pace
            from flopmeter.live.training.step_finder import StepFinder
            from flopmeter.live.windows import Windows

            if self._finder is not None:
                self._finder.stop()
                self._finder = None
            settings = self._settings
            logs = not settings["quiet"]
            outlets = Outlets(settings["name"], settings["labels"], logs, settings["out"], job=settings["job"])
            outlets.launch = settings["launch"]
            windows = Windows(settings["peak"], None, Pace(settings["window"]), outlets, self._began)
            finder = StepFinder(windows, settings["overhead"], lambda: self._takes_part(outlets))
            windows.open(finder, closes_at_exit=False)
            finder.start()
            self._finder = finder

    def _takes_part(self, outlets: Any) -> bool:
        """Whether to meter this process, asked at its first work.

        The port opens only here, so a launcher, which runs no model, never takes it.
        """
        from flopmeter.capture.events.updates import is_a_helper_process

        if is_a_helper_process():
            return False
        self._remove_idle_file()
        if self._settings["prometheus"]:
            outlets.serve(self._settings["prometheus"], self._settings["prometheus_host"])
        for logger in self._settings["loggers"]:
            outlets.log_to(logger, may_share=False)
            atexit.register(self._finish)  # again, so that it runs before what the logger has registered
        return True

    def _remove_idle_file(self) -> None:
        with contextlib.suppress(KeyError, OSError):
            os.remove(self._settings["idle_file"])

    def _write_before_each_result(self) -> None:
        """Leaving a `with Pool()` block kills the workers. So each writes its figures before it hands a result back."""
        import multiprocessing.connection
        import threading

        connection: Any = multiprocessing.connection.Connection
        send_bytes = connection.send_bytes

        def write_and_send(*args: Any, **kwargs: Any) -> Any:
            is_in_a_pool = "PoolWorker-" in multiprocessing.current_process().name
            if is_in_a_pool and self._finder is not None and threading.current_thread() is threading.main_thread():
                self._finder.write_now()
            return send_bytes(*args, **kwargs)

        connection.send_bytes = write_and_send

    def _finish(self) -> None:
        from flopmeter.live.jobs import endings

        code = self._exit_codes.take()
        ending = endings.ending_at_exit(code) if self.error is None else endings.ending_by(self.error)
        if self._finder is not None and self._finder.finish(ending, self._stands_for_the_job()):
            self._remove_idle_file()

    def _stands_for_the_job(self) -> bool:
        """Whether a failure of this process is the job's, even with no model. Any other process may be a helper.

        That holds for a rank of torchrun's, and for the run's root where no other process has reported the job.
        """
        if not self._settings["out"]:
            return False
        if "rank_process" in self._settings:
            return bool(self._settings["rank_process"] == os.getpid())
        is_unreported = os.path.exists(self._settings.get("idle_file", ""))
        return is_unreported and self._settings["root"] == os.getpid()


def _say_if_idle(path: str, process: int) -> None:
    if os.getpid() != process:
        return
    try:
        os.remove(path)
    except OSError:
        return
    from flopmeter.live.note_log import NoteLog

    NoteLog().warn(_NOTHING_SEEN)


THIS_PROCESS = MeteredProcess()

"""How real processes end: the program dies as it would have, and its run file says how."""

import os
import signal
import subprocess
import sys
import textwrap
import time

import pytest

from flopmeter.live.fleet.rollup import roll_up

pytestmark = pytest.mark.slow
TRAINING = 2 * (2 * 4 * 6 * 6)
LOOP = """
import os, signal, sys, threading, time, torch
model = torch.nn.Linear(6, 6)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(23):
    time.sleep(0.005)
    model(torch.ones(4, 6)).sum().backward()
    optimizer.step()
"""


def ended(folder, ending, *options, as_a_command=False):
    (folder / "train.py").write_text(LOOP + textwrap.dedent(ending))
    run = [sys.executable, "-m", "flopmeter", "run", "--quiet", "--peak", "1T", "--out", "runs", *options]
    command = [*run, "--", sys.executable, "train.py"] if as_a_command else [*run, "train.py"]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)
    (group,) = roll_up([folder / "runs"], ["job"]).groups
    return result, group.job_figures() | group.figures()


@pytest.mark.parametrize("window", ["10", "1000"])
def test_sigterm_kills_at_once_and_the_open_window_is_kept(tmp_path, window):
    # The sum holds Python's lock for hours, so a handler written in Python would never get to run.
    ending = """
        print(signal.getsignal(signal.SIGTERM) is signal.SIG_DFL, threading.active_count(), flush=True)
        import subprocess
        subprocess.Popen(["sh", "-c", f"sleep 0.2; kill -TERM {os.getpid()}"])
        sum(range(10**13))
        """
    result, job = ended(tmp_path, ending, "--window", window)
    assert (result.returncode, result.stdout) == (-signal.SIGTERM, "True 1\n")
    assert (job["outcome"], job["causes"], job["steps"], job["matmul_flops"]) == ("lost", ["lost"], 23, 23 * TRAINING)
    assert job["estimated_steps"] == (3 if window == "10" else 23)
    assert job["device_hours"] * 3600 > 22 * 0.005


@pytest.mark.parametrize(
    ("ending", "as_a_command", "code", "cause"),
    [
        ("sys.exit(3)", True, 3, "It failed with exit code 3."),
        ("exit(4)", True, 4, "It failed with exit code 4."),
        ("quit()", True, 0, ""),
        ("raise SystemExit('no')", False, 1, "It failed with exit code 1."),
        ("1 / 0", False, 1, "It failed with ZeroDivisionError."),
        ("try: sys.exit(2)\nexcept SystemExit: pass", False, 0, ""),
    ],
)
def test_the_outcome_is_recorded(tmp_path, ending, as_a_command, code, cause):
    result, job = ended(tmp_path, ending, as_a_command=as_a_command)
    assert (result.returncode, job["outcome"], job["script"]) == (code, "failed" if code else "finished", "train.py")
    assert job["cause"].startswith(cause)
    assert [file.suffix for file in (tmp_path / "runs").iterdir()] == [".jsonl"]


def test_the_background_thread_takes_no_signal_and_is_not_there_at_a_fork(tmp_path):
    ending = """
        def is_beating():
            return any("heartbeat" in frame.f_code.co_filename or "heartbeat" in frame.f_back.f_code.co_filename
                       or "heartbeat" in frame.f_back.f_back.f_code.co_filename
                       for thread, frame in sys._current_frames().items() if thread != threading.get_ident())
        def masks():
            import glob, re
            texts = (open(path).read() for path in glob.glob("/proc/self/task/*/status"))
            found = (re.search(r"SigBlk:\\s*(\\w+)", text)[1] for text in texts)
            return [int(mask, 16) >> (signal.SIGUSR1 - 1) & 1 for mask in found]
        assert is_beating() and 1 in masks()
        if not os.fork():
            os._exit(len(sys._current_frames()) - 1)
        assert os.wait()[1] == 0
        time.sleep(0.5)
        assert is_beating()
        """
    result, job = ended(tmp_path, ending)
    assert (result.returncode, job["outcome"], job["restarts"]) == (0, "finished", 0), result.stderr


def test_a_rank_that_waits_for_another_is_starting_up_and_not_hung(tmp_path):
    (tmp_path / "train.py").write_text(
        textwrap.dedent("""
        import pathlib, torch
        from flopmeter.live.jobs import hangs
        hangs._PATIENCE = hangs.LEAST_SECONDS = 0.0
        torch.distributed.init_process_group("gloo", pathlib.Path("store").absolute().as_uri(), rank=2, world_size=4)
        """)
    )
    run = [sys.executable, "-m", "flopmeter", "run", "--out", "runs", "train.py"]
    with subprocess.Popen(run, cwd=tmp_path, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}) as process:
        try:
            while process.poll() is None and not any(tmp_path.glob("runs/*rank2.open")):
                time.sleep(0.1)
            time.sleep(2.5)  # two beats, at which a hang would be written
            (group,) = roll_up([tmp_path / "runs"], ["job"]).groups
        finally:
            process.kill()
    job = group.job_figures() | group.figures()
    assert (job["outcome"], job["causes"], job["world_size"]) == ("running", ["startup"], 4)

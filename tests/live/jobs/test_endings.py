"""How real processes end: the program dies as it would have, and its run file says how."""

import os
import signal
import subprocess
import sys
import textwrap
import time

import pytest
import torch

import flopmeter as fm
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


def ended(folder, ending, *options, as_a_command=False, start=LOOP):
    (folder / "train.py").write_text(start + textwrap.dedent(ending))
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
    assert (job["outcome"], job["causes"], job["steps"]) == ("lost", ["lost"], 23)
    # torch 2.8 runs two products of 2 FLOPs as it imports its compiler, which an estimate may scale up.
    most_on_import = 2 * (2 * 2) if torch.__version__ < (2, 9) else 0
    assert 0 <= job["matmul_flops"] - 23 * TRAINING <= most_on_import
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
        ("try: sys.exit(2)\nexcept SystemExit: pass", True, 0, ""),
        ("try: sys.exit(2)\nexcept SystemExit: 1 / 0", True, 1, "It failed with ZeroDivisionError."),
        ("def main(): sys.exit(2)\ntry: main()\nfinally: print()", True, 2, "It failed with exit code 2."),
    ],
)
def test_the_outcome_is_recorded(tmp_path, ending, as_a_command, code, cause):
    result, job = ended(tmp_path, ending, as_a_command=as_a_command)
    assert (result.returncode, job["outcome"], job["script"]) == (code, "failed" if code else "finished", "train.py")
    assert job["cause"].startswith(cause)
    assert [file.suffix for file in (tmp_path / "runs").iterdir()] == [".jsonl"]


@pytest.mark.parametrize("as_a_command", [False, True])
def test_a_job_that_fails_while_it_loads_has_a_row_with_the_time_that_it_held(tmp_path, as_a_command):
    _, job = ended(tmp_path, "time.sleep(1); 1 / 0", as_a_command=as_a_command, start="import time, torch\n")
    assert (job["outcome"], job["script"], job["steps"], job["causes"][0]) == ("failed", "train.py", 0, "error")
    assert job["held_device_hours"] * 3600 > 1


def test_a_rank_that_fails_before_it_meets_the_others_is_named_and_its_helper_is_not(tmp_path):
    (tmp_path / "train.py").write_text(
        textwrap.dedent("""
        import os, subprocess, sys, time, torch
        if os.environ["RANK"] == "1":
            subprocess.run([sys.executable, "-c", "import torch; [][0]"])
            1 / 0
        time.sleep(100)
        """)
    )
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    run = [sys.executable, "-m", "flopmeter", "run", "--out", "runs", "--", sys.executable, *launcher, "train.py"]
    subprocess.run(run, cwd=tmp_path, capture_output=True, timeout=120)
    (group,) = roll_up([tmp_path / "runs"], ["job"]).groups
    job = group.job_figures()
    assert (job["outcome"], job["world_size"], len(list((tmp_path / "runs").iterdir()))) == ("failed", 2, 1)
    assert job["cause"].startswith("Rank 1") and "ZeroDivisionError" in job["cause"]


def test_a_launcher_that_fails_after_its_worker_is_no_second_rank(tmp_path):
    launcher = f"subprocess.run([sys.executable, '-c', {LOOP!r}]); 1 / 0"
    _, job = ended(tmp_path, launcher, start="import subprocess, sys, torch\n")
    assert (job["steps"], job["restarts"], len(list((tmp_path / "runs").iterdir()))) == (23, 0, 1)


def test_a_helper_that_fails_with_no_model_is_no_job(tmp_path):
    helper = "import subprocess, sys; subprocess.run([sys.executable, '-c', 'import torch; 1 / 0'])"
    _, job = ended(tmp_path, LOOP, start=helper)
    assert (job["outcome"], len(list((tmp_path / "runs").iterdir()))) == ("finished", 1)


def test_a_meter_that_fails_before_its_first_step_has_a_row_and_an_unused_one_has_none(tmp_path):
    fm.Meter(peak=1e12, out=tmp_path).close()
    assert not list(tmp_path.iterdir())
    with pytest.raises(FileNotFoundError), fm.Meter(peak=1e12, out=tmp_path):
        (tmp_path / "weights.pt").read_bytes()
    (group,) = roll_up([tmp_path], ["job"]).groups
    assert group.job_figures()["cause"].startswith("It failed with FileNotFoundError.")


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

"""Two real ranks under torchrun, with one planted cause at a time: `runs --by job` names that one and no other."""

import json
import platform
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from flopmeter.cli.main import main

pytestmark = pytest.mark.slow
PLANTED = Path(__file__).parents[2] / "programs/planted.py"
WORDS = {"data": "data", "optimizer": "optimizer", "stalls": "stall", "straggler": "straggler", "hang": "hung"}


def job_with(folder, *planted, restarts=0):
    run = [sys.executable, "-m", "flopmeter", "run", "--quiet", "--peak", "1T", "--out", folder, "--"]
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    options = ["--nproc-per-node", "2", "--max-restarts", str(restarts)]
    result = subprocess.run([*run, *launch, *options, PLANTED, *planted], capture_output=True, text=True, timeout=300)
    (job,) = json.loads(CliRunner().invoke(main, ["runs", str(folder), "--by", "job", "--json"]).stdout)["groups"]
    assert (job["script"], job["world_size"]) == ("planted.py", 2), result.stderr
    assert sum(job["time_shares"].values()) == pytest.approx(1)
    # On a loaded machine, importing torch can take long enough to be a cause, and a true one.
    job["causes"] = [cause for cause in job["causes"] if cause != "startup"]
    text = CliRunner().invoke(main, ["runs", str(folder), "--by", "job"]).stdout.lower()
    assert {cause for cause, word in WORDS.items() if word in text} == set(job["causes"]) & set(WORDS), text
    return job, result.stderr


@pytest.mark.parametrize("cause", ["data", "optimizer", "stalls"])
def test_a_cause_on_every_rank(tmp_path, cause):
    job, _ = job_with(tmp_path, cause)
    assert (job["causes"], job["stragglers"], job["outcome"], job["steps"]) == ([cause], [], "finished", 40)
    # Each of two ranks loses 60 ms in each of the 39 steps after the first, or 0.6 s at each of four checkpoints.
    assert job["lost_device_hours"][cause] * 3600 == pytest.approx(2 * 2.4, rel=0.35)


@pytest.mark.parametrize(
    ("planted", "where"),
    [
        (["straggler", "buffers"], "before its forward pass"),  # DDP sends buffers in the forward pass, where 0 waits
        (["straggler in forward", "by hand"], "in its forward pass"),  # here 0 waits before its optimizer
        (["straggler in backward"], "in its backward pass"),
    ],
    ids=["data", "forward", "backward"],
)
def test_one_slow_rank(tmp_path, planted, where):
    job, _ = job_with(tmp_path, *planted)
    assert (job["causes"], job["stragglers"], job["straggler_hosts"]) == (["straggler"], [1], [platform.node()])
    assert where in job["cause"]
    assert job["lost_device_hours"]["stragglers"] * 3600 == pytest.approx(2 * 39 * 0.06, rel=0.35)


def test_a_hang_that_ends_in_an_error(tmp_path):
    job, log = job_with(tmp_path, "hang")
    assert (job["causes"], job["outcome"], job["steps"]) == (["hang"], "failed", 20)
    assert "rank 1" in job["cause"] and "TimeoutError" in job["cause"]
    assert job["held_device_hours"] * 3600 > job["lost_device_hours"]["hangs"] * 3600 > 2 * 6
    assert log.count("It may be hung") == 2


def test_a_killed_rank(tmp_path):
    job, _ = job_with(tmp_path, "killed")
    assert (job["causes"], job["outcome"], job["steps"]) == (["lost"], "lost", 20)


def test_a_rank_that_fails_before_any_model_is_called(tmp_path):
    job, log = job_with(tmp_path, "no checkpoint")
    assert "nothing was metered" not in log
    assert (job["causes"], job["outcome"], job["steps"]) == (["error"], "failed", 0)
    assert "Rank 1" in job["cause"] and "FileNotFoundError" in job["cause"]
    assert job["lost_device_hours"]["startup"] == pytest.approx(job["held_device_hours"])
    assert job["held_device_hours"] * 3600 > 1  # the rank sleeps that long


def test_a_restart_continues_its_job_which_is_otherwise_healthy(tmp_path):
    job, _ = job_with(tmp_path, "killed", restarts=1)
    assert (job["causes"], job["outcome"], job["restarts"], job["steps"]) == ([], "finished", 1, 20 + 40)

"""Jobs in the roll-up, from run files that are written here line by line."""

import csv
import io
import json
import os
import pty
import select
import signal
import subprocess
import sys
import time
from datetime import datetime, timezone
from pathlib import Path

import pytest
from click.testing import CliRunner

from flopmeter.cli.main import main
from flopmeter.live.fleet.file_sums import Wanted
from flopmeter.live.fleet.rollup import RollUp

DATA = Path(__file__).parents[2] / "data"
NOON = datetime(2026, 3, 1, 12, tzinfo=timezone.utc).timestamp()
HOUR = 3600


def window(ends=NOON, steps=100, data=0, forward=0.25, backward=0.5, optimizer=0, startup=0.01, stall=0, **more):
    """The phases are in hours."""
    hours = {"startup": startup, "data": data, "forward": forward, "backward": backward, "optimizer": optimizer}
    sums = {f"{name}_seconds": HOUR * part for name, part in (hours | {"stall": stall}).items()}
    held = sum(sums.values())
    timed = dict.fromkeys(("seconds", "device_seconds", "rated_seconds"), held - HOUR * startup)
    time = datetime.fromtimestamp(ends, timezone.utc).isoformat()
    return {"time": time, "steps": steps, "timed_steps": steps, "held_seconds": held, **timed, **sums, **more}


def write(folder, job, *windows, rank=0, attempt=0, **names):
    heading = {"format": "flopmeter-run", "version": 1, "model": "llama", "device": "H100 SXM", "job": job}
    heading |= {"rank": rank, "host": f"node{rank}", "run": f"{job}{rank}{attempt}", "collectives": ["backward"]}
    path = folder / f"{job}-{attempt}-rank{rank}.jsonl"
    path.write_text("".join(json.dumps(line) + "\n" for line in (heading | names, *windows)))
    return path


def done(**parts):
    return window(outcome="finished", **parts)


def command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


def summary(folder, *arguments):
    return json.loads(command("runs", folder, "--by", "job", "--json", *arguments).stdout)


def test_jobs_come_worst_first_with_their_cause_and_their_cost(tmp_path):
    write(tmp_path, "a-healthy", done(startup=0.05, forward=3, backward=6, optimizer=0.95))
    for rank in range(2):
        write(tmp_path, "b-starved", done(startup=0.05, data=1.2), rank=rank, world_size=2)
    write(tmp_path, "c-cheap", done(startup=0.25, stall=3), device="L4")
    found = summary(tmp_path)
    assert [(job["job"], job["causes"]) for job in found["groups"]] == [
        ("c-cheap", ["stalls"]),
        ("b-starved", ["data"]),
        ("a-healthy", []),
    ]
    totals = found["totals"]
    assert (totals["held_device_hours"], totals["useful_share"]) == pytest.approx((10 + 4 + 4, (9 + 1.5 + 0.75) / 18))
    assert sum(totals["lost_device_hours"].values()) == pytest.approx(1 + 2.5 + 3.25)
    assert (totals["time_shares"]["data"], totals["error"], totals["cost"]) == (pytest.approx(2.4 / 18), 0, None)
    priced = summary(tmp_path, "--price", "h100=2", "--price", "0.5")
    assert [(job["job"], job["cost"], job["wasted_cost"]) for job in priced["groups"]] == [
        ("b-starved", pytest.approx(8), pytest.approx(5)),
        ("a-healthy", pytest.approx(20), pytest.approx(2)),
        ("c-cheap", pytest.approx(2), pytest.approx(1.625)),
    ]
    partly = summary(tmp_path, "--price", "h100=2")
    assert partly["totals"]["cost"] is None and "No price was given for L4" in partly["notes"][0]
    row = next(csv.DictReader(io.StringIO(command("runs", tmp_path, "--by", "job", "--format", "csv").stdout)))
    assert (row["causes"], float(row["stalls_share"]), float(row["stalls_device_hours"])) == ("stalls", 0.75, 3)
    assert "The rest went to stalls (17%), data (13%)" in " ".join(command("runs", tmp_path).stdout.split())


@pytest.mark.parametrize(
    ("collectives", "late", "waiting"),
    [
        (["backward"], {"data": 1}, {"backward": 1.5}),
        (["forward", "backward"], {"data": 1}, {"forward": 1.25}),
        (["forward", "backward"], {"forward": 1.25}, {"backward": 1.5}),
        (["backward"], {"optimizer": 1}, {"backward": 1.5}),
        (["optimizer"], {"forward": 1.25}, {"optimizer": 1}),
        (["backward"], {"backward": 1.5}, {"backward": 1.5, "exchange_seconds": HOUR}),
    ],
)
@pytest.mark.parametrize("ranks", [2, 8])
def test_the_straggler_is_never_a_rank_that_waits(tmp_path, collectives, late, waiting, ranks):
    for rank in range(ranks):
        write(tmp_path, "j", done(**late if rank == 1 else waiting), rank=rank, collectives=collectives)
    (job,) = summary(tmp_path)["groups"]
    assert (job["stragglers"], job["straggler_hosts"], job["causes"]) == ([1], ["node1"], ["straggler"])
    assert job["lost_device_hours"]["stragglers"] == pytest.approx(ranks)  # an hour on each


def test_ranks_that_make_no_collective_wait_for_nobody_and_a_slow_network_is_no_straggler(tmp_path):
    for rank in range(2):
        write(tmp_path, "apart", done(forward=1 + rank), rank=rank, collectives=[])
        write(tmp_path, "network", done(backward=2, exchange_seconds=1.5 * HOUR), rank=rank)
    assert [(job["stragglers"], job["causes"]) for job in summary(tmp_path)["groups"]] == [
        ([], ["communication"]),
        ([], []),
    ]


OWN_ERROR, PEERS_ERROR = {"outcome": "failed", "raised": "KeyError"}, {"outcome": "failed", "lost_a_peer": True}
HUNG = {"hung_seconds": 900, "stall": 0.25}


@pytest.mark.parametrize(
    ("first", "second", "outcome", "words"),
    [
        ({"outcome": "finished"}, {"outcome": "finished", **HUNG}, "finished", "Stalls take"),
        (PEERS_ERROR, OWN_ERROR, "failed", "Rank 1 on node1 failed with KeyError."),
        ({}, OWN_ERROR, "failed", "Rank 1 on node1 failed with KeyError."),
        (PEERS_ERROR, {}, "lost", "Rank 1 on node1 stopped writing"),
        (PEERS_ERROR | HUNG, {}, "lost", "Rank 1 on node1 stopped writing"),
        (PEERS_ERROR | HUNG, HUNG, "failed", "It hung for 900.0 s, and then rank 0"),
        (HUNG, HUNG, "lost", "It hung for 900.0 s, and was killed."),
        ({}, {}, "lost", "It stopped writing"),
    ],
)
def test_the_outcome_is_that_of_the_rank_that_brought_the_others_down(tmp_path, first, second, outcome, words):
    for rank, ending in enumerate((first, second)):
        write(tmp_path, "j", window(**ending), rank=rank, world_size=2)
    (job,) = summary(tmp_path)["groups"]
    assert (job["outcome"], job["cause"][: len(words)]) == (outcome, words)


def test_a_job_is_running_until_it_has_written_nothing_for_a_minute(tmp_path):
    path, roll_up = write(tmp_path, "j", window()), RollUp([tmp_path], ["job"], Wanted())
    assert [roll_up.read(NOON + later).groups[0].job.outcome for later in (59, 61)] == ["running", "lost"]
    with path.open("a") as file:
        file.write(json.dumps(done(ends=NOON + 100)) + "\n")
    assert (roll_up.read().groups[0].job.outcome, roll_up.read().total.reading.steps) == ("finished", 200)


def test_an_elastic_job_that_came_back_with_fewer_ranks_has_finished(tmp_path):
    for rank in range(4):
        write(tmp_path, "j", window(), rank=rank, world_size=4)
    for rank in range(2):
        write(tmp_path, "j", done(ends=NOON + HOUR), rank=rank, attempt=1, world_size=2)
    (job,) = summary(tmp_path)["groups"]
    assert (job["outcome"], job["restarts"], job["world_size"], job["steps"]) == ("finished", 1, 2, 200)


def test_a_long_start_is_a_cause(tmp_path):
    write(tmp_path, "j", done(startup=0.75))
    assert summary(tmp_path)["groups"][0]["cause"].startswith("Start-up and compilation took 2,700 s, 50%")


def test_earlier_files_add_up_as_they_did_beside_new_ones(tmp_path):
    release = DATA / "released/0.1.0"
    write(tmp_path, "new", done(data=0.24))
    found = json.loads(command("runs", tmp_path, release / "runs", "--by", "job", "--json").stdout)
    new, old = found["groups"]
    expected = json.loads((release / "runs-totals.json").read_text())
    assert {name: old[name] for name in expected if name != "parts"} | {"parts": expected["parts"]} == expected
    assert (old["job"], old["outcome"], old["time_shares"], old["causes"]) == ("", None, None, [])
    assert found["totals"]["held_device_hours"] == pytest.approx(1 + expected["device_hours"])
    assert found["totals"]["time_shares"] == new["time_shares"]


def test_the_saved_sample_of_a_killed_job_opens():
    (job,) = summary(DATA / "saved/killed-job")["groups"]
    # Two ranks of programs/planted.py took 20 steps, each with two products of 64 × 256 by 256 × 256. Rank 0 had
    # made those of one more when it found that rank 1 was gone.
    assert (job["outcome"], job["steps"], job["matmul_flops"]) == ("lost", 20, (21 + 20) * 2 * (2 * 64 * 256 * 256))


@pytest.mark.parametrize("names_its_run", [False, True], ids=["earlier", "now"])
@pytest.mark.parametrize(
    ("join", "second_model"),
    [
        (lambda a, b: a + b'{"time": "2026-03-01T12:00:00Z", "ste' + b, "second"),
        (lambda a, b: a.rstrip() + b, "second"),
        (lambda a, b: b"\xef\xbb\xbf" + a + b"\xef\xbb\xbf" + b, "second"),
        (lambda a, b: a.decode().encode("utf-16") + b.decode().encode("utf-16"), "second"),
        (lambda a, b: a + b[:60] + b[b.index(b"\n") :], "(unknown)"),
        (lambda a, b: a + b[40:], "(unknown)"),
        (lambda a, b: a + b.replace(b'"rank": 0', b'"rank": "x"'), "(unknown)"),
        (lambda a, b: a + b.replace(b"flopmeter-run", b"flopmeter-rum"), "(unknown)"),
        (lambda a, b: a + b"\0" * 80 + b[b.index(b"\n") :], "(unknown)"),
        (lambda a, b: b[:60] + b[b.index(b"\n") :] + a, "(unknown)"),
    ],
)
def test_no_window_is_credited_to_another_runs_heading(tmp_path, join, second_model, names_its_run):
    files = [
        write(tmp_path, model, *[window(steps=steps, run=f"{model}00" if names_its_run else "")] * 3, model=model)
        for model, steps in (("first", 30), ("second", 1))
    ]
    (tmp_path / "joined").write_bytes(join(*(file.read_bytes() for file in files)))
    found = json.loads(command("runs", tmp_path / "joined", "--by", "model", "--json").stdout)
    assert {group["model"]: group["steps"] for group in found["groups"]} == {"first": 90, second_model: 3}
    assert found["problems"] or second_model == "second"


def test_a_window_that_names_its_run_is_credited_to_it_whatever_came_between(tmp_path):
    lines = write(tmp_path, "j", *[window(run="j00")] * 2).read_text().splitlines()
    (tmp_path / "noisy").write_text("\n".join([*lines[:2], "a stray line", lines[2], json.dumps(window(run="other"))]))
    found = json.loads(command("runs", tmp_path / "noisy", "--by", "model", "--json").stdout)
    assert {group["model"]: group["steps"] for group in found["groups"]} == {"llama": 200, "(unknown)": 100}


def test_a_label_that_an_earlier_release_wrote_as_half_a_character_is_read(tmp_path):
    write(tmp_path, "j", done(notes=["caf\udce9"]), labels={"team": "caf\udce9"})
    found = json.loads(command("runs", tmp_path, "--by", "team", "--json").stdout)
    assert (found["groups"][0]["team"], found["totals"]["steps"], found["problems"]) == (r"caf\udce9", 100, [])


def test_diff_says_where_a_step_grew(tmp_path):
    before, after = write(tmp_path, "a", done(steps=3601)), write(tmp_path, "b", done(steps=3601, data=0.25))
    found = json.loads(command("diff", before, after, "--json").stdout)
    assert found["totals"]["step_seconds"] == {"before": 0.75, "after": 1}
    assert found["findings"] == ["A step takes 250.0 ms more. The largest part of that, 250.0 ms, is in data."]
    assert [command("diff", before, after, "--max-increase", most).exit_code for most in ("30%", "34%")] == [1, 0]
    never_stepped = write(tmp_path, "c", window(steps=0, forward=0, backward=0, outcome="failed"))
    assert "The run after has no timed step" in command("diff", before, never_stepped).stdout
    assert "Before" in command("diff", DATA / "saved/run-v1.jsonl", DATA / "saved/killed-job").stdout
    assert "Give two run files" in command("diff", before, DATA / "saved/report-v1.json").stderr
    assert "flopmeter runs" in command("show", before).stderr


@pytest.mark.slow
def test_watch_waits_for_a_job_follows_it_and_ends_at_an_interrupt(tmp_path):
    def read_until(words):
        seen, deadline = b"", time.monotonic() + 60
        while words not in seen:
            assert time.monotonic() < deadline, seen
            seen += os.read(screen, 65536) if select.select([screen], [], [], 1)[0] else b""
        return seen

    screen, terminal = pty.openpty()
    watch = [sys.executable, "-m", "flopmeter", "runs", tmp_path / "runs", "--by", "job", "--watch"]
    options = {"stdout": terminal, "env": os.environ | {"TERM": "xterm", "COLUMNS": "120"}}
    # A child of a background job would ignore the interrupt.
    with subprocess.Popen(watch, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL), **options) as process:
        try:
            read_until(b"Waiting for run files")
            (tmp_path / "runs").mkdir()
            write(tmp_path / "runs", "[red]j", window(ends=time.time(), data=1))
            assert b"\x1b[2K" in read_until(b"[red]j  running  data loading 57%")  # which clears the line before it
            write(tmp_path / "runs", "[red]j", done())
            read_until(b"finished")
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == 0
        finally:
            process.kill()
            os.close(screen), os.close(terminal)

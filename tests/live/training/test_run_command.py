import json
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from programs import training

import flopmeter as fm
from flopmeter.live.fleet.rollup import roll_up

RUN = [sys.executable, "-m", "flopmeter", "run", "--peak", "h100"]
START = "import torch\nfrom torch import nn\nx = torch.ones(4, 6)\n"
FORWARD = 2 * 4 * 6 * 6  # x through Linear(6, 6)


def script(folder, text):
    (folder / "train.py").write_text(textwrap.dedent(text))
    return str(folder / "train.py")


def run(folder, *arguments):
    return subprocess.run([*RUN, "--out", folder / "runs", *arguments], capture_output=True, text=True, cwd=folder)


def totals(folder):
    return roll_up([folder / "runs"]).total.reading


@pytest.mark.parametrize(
    "style",
    [
        "lora checkpointing accumulation lengths",
        pytest.param("compile dropout accumulation", marks=pytest.mark.slow),
        *(pytest.param(style, marks=pytest.mark.slow) for style in ("plain", "experts", "compile lengths")),
    ],
)
def test_an_unchanged_script_equals_a_recording(tmp_path, style):
    result = run(tmp_path, training.__file__, style)
    torch.compiler.reset()
    assert json.loads(result.stdout) == training.train(style), result.stderr
    with fm.record() as recording:
        training.train(style)
    reading = totals(tmp_path)
    assert reading.matmul_flops == recording.report.matmul_flops
    assert reading.steps == training.STEPS
    assert reading.flops == pytest.approx(recording.report.flops, rel=2e-2)
    assert reading.tokens == sum(batch["input_ids"].numel() for batch in training.batches(style))
    assert f"step {training.STEPS}: MFU" in result.stderr
    assert "failed" not in result.stderr


PROGRAMS = {
    # The first layer's input needs no gradient, so its backward is one product and the second's two.
    "two optimizers": (
        """
        maker, judge = nn.Linear(6, 6), nn.Linear(6, 6)
        optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in (judge, maker)]
        for _ in range(5):
            judge(maker(x).detach()).sum().backward()
            optimizers[0].step()
            judge(maker(x)).sum().backward()
            optimizers[1].step()
        """,
        5,
        5 * ((2 + 1) + (2 + 3)),
    ),
    "one model after another, with evaluation": (
        """
        for _ in range(2):
            model = nn.Linear(6, 6)
            with torch.no_grad():
                model(x)
            optimizer = torch.optim.Adam(model.parameters())
            for _ in range(3):
                model(x).sum().backward()
                optimizer.step()
        model(x)
        """,
        6,
        2 * (1 + 3 * 2) + 1,
    ),
    "no optimizer": (
        """
        model = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6))
        with torch.inference_mode():
            for _ in range(7):
                nn.MSELoss()(model(x), x)
        """,
        7,
        7 * 2,
    ),
    "no optimizer, and no weightless run": (
        """
        class Picky(nn.Linear):
            def forward(self, x):
                return super().forward(torch.from_numpy(x.numpy()))
        model = Picky(6, 6)
        with torch.inference_mode():
            for _ in range(7):
                model(x)
        """,
        7,
        7,
    ),
    "weights updated by hand, in two models": (
        """
        first, second = nn.Linear(6, 6), nn.Linear(6, 6)
        for _ in range(5):
            second(first(x)).sum().backward()
            for weight in (first.weight, second.weight):
                weight.data -= 0.01 * weight.grad
        """,
        5,
        5 * 5,
    ),
    "no module and no optimizer": (
        """
        weight = torch.ones(6, 6, requires_grad=True)
        for _ in range(5):
            weight = weight - 0.01 * torch.autograd.grad((x @ weight).sum(), weight)[0]
            weight = weight.detach().requires_grad_()
        """,
        5,
        5 * 2,
    ),
    "a whole step compiled, with its optimizer": (
        """
        model = nn.Linear(6, 6)
        optimizer = torch.optim.Adam(model.parameters())
        @torch.compile(backend="aot_eager")
        def step(x):
            model(x).sum().backward()
            optimizer.step()
        for _ in range(5):
            step(x)
            x = x + 1
        """,
        5,
        5 * 2,
    ),
    "an optimizer that steps in inference mode": (
        """
        model = nn.Linear(6, 6)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            model(x).sum().backward()
            with torch.inference_mode():
                optimizer.step()
        """,
        3,
        3 * 2,
    ),
    "training in a thread": (
        """
        import threading
        model = nn.Linear(6, 6)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        def train():
            for _ in range(4):
                model(x).sum().backward()
                optimizer.step()
        threading.Thread(target=train).start()
        """,
        4,
        4 * 2,
    ),
    "a new optimizer for each step": (
        """
        model = nn.Linear(6, 6)
        for _ in range(5):
            model(x).sum().backward()
            torch.optim.SGD(model.parameters(), 0.1).step()
        """,
        5,
        5 * 2,
    ),
    "forked workers": (
        """
        import multiprocessing
        def train():
            model = nn.Linear(6, 6)
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            for _ in range(3):
                model(x).sum().backward()
                optimizer.step()
        x @ torch.ones(6, 6)
        for _ in range(2):
            worker = multiprocessing.get_context("fork").Process(target=train)
            worker.start()
            worker.join()
        """,
        2 * 3,
        1 + 2 * 3 * 2,
    ),
    "a pool that is left, and a bare fork": (
        """
        import multiprocessing, os
        def train(_):
            model = nn.Linear(6, 6)
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            for _ in range(3):
                model(x).sum().backward()
                optimizer.step()
        if not os.fork():
            train(0)
            os._exit(0)
        os.wait()
        with multiprocessing.get_context("fork").Pool(2) as pool:
            pool.map(train, range(2))
        """,
        3 * 3,
        3 * 3 * 2,
    ),
    "loader workers that run a model": (
        """
        class Data(torch.utils.data.Dataset):
            def __len__(self):
                return 3
            def __getitem__(self, index):
                return nn.Linear(6, 6)(x).detach() if self.runs_a_model else x @ torch.ones(6, 6)
        if __name__ == "__main__":
            model = nn.Linear(6, 6)
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            for how in ("fork", "spawn"):
                data = Data()
                data.runs_a_model = how == "spawn"
                for batch in torch.utils.data.DataLoader(data, None, num_workers=1, multiprocessing_context=how):
                    model(batch).sum().backward()
                    optimizer.step()
        """,
        6,
        6 * 2,
    ),
    "no module": (
        """
        weight = torch.ones(6, 6, requires_grad=True)
        optimizer = torch.optim.SGD([weight], 0.1)
        for _ in range(5):
            (x @ weight).sum().backward()
            optimizer.step()
        """,
        5,
        5 * 2,
    ),
    "workers and a pickled model": (
        """
        import io
        class Net(nn.Linear): pass
        model = Net(6, 6)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            for batch in torch.utils.data.DataLoader(x, batch_size=4, num_workers=1, multiprocessing_context="fork"):
                model(batch).sum().backward()
                optimizer.step()
                torch.save(model, io.BytesIO())
        """,
        3,
        3 * 2,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_steps_are_found(tmp_path, name):
    text, steps, products = PROGRAMS[name]
    result = run(tmp_path, "--window", "2", script(tmp_path, START + textwrap.dedent(text)))
    assert result.returncode == 0, result.stderr
    assert (totals(tmp_path).steps, totals(tmp_path).matmul_flops) == (steps, products * FORWARD), result.stderr
    assert "failed" not in result.stderr and "nothing was metered" not in result.stderr
    workloads = {group.labels["workload"] for group in roll_up([tmp_path / "runs"], ["workload"]).groups}
    assert ("training" in workloads) == (not name.startswith("no optimizer"))


@pytest.mark.slow
def test_a_job_is_named_after_what_trains_and_a_discriminator_adds_no_samples(tmp_path):
    text = """
        class Encoder(nn.Linear): pass
        class Maker(nn.Linear): pass
        class Judge(nn.Linear): pass
        encoder, maker, judge = Encoder(6, 60).requires_grad_(False), Maker(60, 6), Judge(6, 1)
        optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in (judge, maker)]
        for _ in range(5):
            with torch.no_grad():
                features = encoder(x)
            fake = maker(features)
            (judge(x).sum() + judge(fake.detach()).sum()).backward()
            optimizers[0].step()
            judge(fake).sum().backward()
            optimizers[1].step()
        """
    result = run(tmp_path, script(tmp_path, START + textwrap.dedent(text)))
    assert [group.labels["model"] for group in roll_up([tmp_path / "runs"]).groups] == ["Maker"], result.stderr
    assert (totals(tmp_path).steps, totals(tmp_path).samples) == (5, 5 * 4)


# Each program, with its steps and its batches.
LONG_STEPS = {
    "L-BFGS": (
        """
        optimizer = torch.optim.LBFGS(model.parameters(), 1e-4, 600, None, 0, 0, history_size=2)
        def closure():
            optimizer.zero_grad()
            (loss := model(x).square().sum()).backward()
            return loss
        for _ in range(3):
            optimizer.step(closure)
        """,
        3,
        3,
    ),
    "many micro-batches": (
        """
        for _ in range(3):
            for _ in range(600):
                model(x).sum().backward()
            optimizer.step()
        model(x)
        """,
        3,
        3 * 600,
    ),
    "a teacher, in steps that outlast a long evaluation": (
        """
        from flopmeter.live.training import step_finder
        step_finder._LONGEST_EVALUATION = 0.0
        teacher, head = nn.Linear(6, 6), nn.Linear(6, 6)
        for _ in range(3):
            for _ in range(5):
                hidden = model(x)
                with torch.no_grad():
                    target = teacher(x)
                (head(hidden) - target).sum().backward()
            optimizer.step()
        """,
        3,
        3 * 5,
    ),
    "evaluation before the update": (
        """
        for _ in range(3):
            model(x).sum().backward()
            with torch.no_grad():
                for _ in range(600):
                    model(x)
            optimizer.step()
        """,
        3,
        3,
    ),
    "two models, and calls with gradients after the last step": (
        """
        head = nn.Linear(6, 6)
        for _ in range(3):
            for _ in range(600):
                head(model(x)).sum().backward()
            optimizer.step()
        for _ in range(1200):
            model(x)
        """,
        3,
        3 * 600,
    ),
    "steps that grow long once sampling has begun": (
        """
        from flopmeter.live.training import schedule
        schedule.FREE_SECONDS = 0.0
        for batches in [1] * 150 + [600] + [1] * 49:
            for _ in range(batches):
                model(x).sum().backward()
            optimizer.step()
        """,
        200,
        150 + 600 + 49,
    ),
    "a compiled function": (
        """
        loss_of = torch.compile(lambda x: model(x).sum(), backend="aot_eager")
        for _ in range(3):
            for _ in range(600):
                loss_of(x).backward()
            optimizer.step()
        """,
        3,
        3 * 600,
    ),
    "one backward pass, and no optimizer": (
        """
        for _ in range(3):
            sum(model(x).sum() for _ in range(600)).backward()
        """,
        3,
        3 * 600,
    ),
    "many calls before a second optimizer": (
        """
        other = nn.Linear(6, 6)
        second = torch.optim.SGD(other.parameters(), 0.1)
        for _ in range(3):
            model(x).sum().backward()
            optimizer.step()
            for _ in range(600):
                other(x).sum().backward()
            second.step()
        """,
        3,
        3,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LONG_STEPS)
def test_a_step_that_is_entered_in_parts_counts_each_sample_once(tmp_path, name):
    text, steps, batches = LONG_STEPS[name]
    setup = "model = nn.Linear(6, 6)\noptimizer = torch.optim.SGD(model.parameters(), 0.1)\n"
    result = run(tmp_path, script(tmp_path, START + setup + textwrap.dedent(text)))
    assert (totals(tmp_path).steps, totals(tmp_path).samples) == (steps, batches * 4), result.stderr
    assert "may be too low" not in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("first", "calls"), [("", 2), ("model(x).sum().backward(); optimizer.step()", 600)])
def test_steps_with_no_gradients_say_that_samples_may_be_left_out(tmp_path, first, calls):
    text = f"""
        model = nn.Linear(6, 6)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        {first}
        for _ in range(3):
            with torch.no_grad():
                for _ in range({calls}):
                    model(x)
            optimizer.step()
        """
    result = run(tmp_path, script(tmp_path, START + textwrap.dedent(text)))
    assert result.stderr.count("tokens and samples may be too low") == 1
    assert totals(tmp_path).matmul_flops == (3 * calls + 2 * bool(first)) * FORWARD


@pytest.mark.slow
def test_a_short_evaluation_is_not_long_for_the_usual_steps_before_it(tmp_path):
    text = """
        from flopmeter.live.training import processes, schedule, step_finder
        schedule.FREE_SECONDS = 0.0
        finder, model = processes.THIS_PROCESS._finder, nn.Linear(6, 6)
        optimizer = torch.optim.SGD(model.parameters(), 0.0)
        while len(finder._backlog.steps) < 3:
            model(x).sum().backward()
            optimizer.step()
        finder._turn_began -= 2 * step_finder._LONGEST_EVALUATION  # as if those three had taken that long
        with torch.no_grad():
            model(x)
        print(len(finder._backlog.steps))  # a turn's end would have entered them
        """
    result = run(tmp_path, "--overhead", "0", script(tmp_path, START + textwrap.dedent(text)))
    assert result.stdout == "3\n", result.stderr


@pytest.mark.slow
def test_a_helper_threads_call_of_a_model_that_takes_a_dict_brings_no_samples(tmp_path):
    text = """
        import threading
        class Keyed(nn.Linear):
            def forward(self, batch):
                return super().forward(batch["x"])
        model = Keyed(6, 6)
        optimizer = torch.optim.SGD(model.parameters(), 0.0)
        for step in range(6):
            if step > 1:  # by now the thread that trains is known
                (helper := threading.Thread(target=model, args=[{"x": torch.ones(9, 6)}])).start()
                helper.join()
            model({"x": x}).sum().backward()
            optimizer.step()
        """
    result = run(tmp_path, script(tmp_path, START + textwrap.dedent(text)))
    assert (totals(tmp_path).steps, totals(tmp_path).samples) == (6, 6 * 4), result.stderr


@pytest.mark.slow
def test_compiled_optimizers_keep_their_graphs_and_end_steps(tmp_path):
    text = """
        class Plain(torch.optim.Optimizer):
            @torch.no_grad()
            def step(self):
                for weight in self.param_groups[0]["params"]:
                    weight -= 0.1 * weight.grad
        graphs = []
        def backend(graph, inputs):
            graphs.append(len(graph.graph.nodes))
            return graph
        model = nn.Sequential(torch.compile(nn.Linear(6, 6), backend=backend))
        fast = torch.compile(model, backend=backend, fullgraph=True)
        plain, adam = Plain(model.parameters(), {}), torch.optim.Adam(model.parameters())
        def whole():
            model(x).sum().backward()
            if len(done) % 2:
                adam.step()
        by_function = torch.compile(lambda: plain.step(), backend=backend, fullgraph=True)
        for update in (by_function, torch.compile(adam.step, backend=backend)):
            for _ in range(3):
                for _ in range(2):
                    fast(x).sum().backward()
                update()
        done, step = [], torch.compile(whole, backend=backend)
        for _ in range(4):
            step()
            done.append(1)
        print(graphs, model[0].weight.sum().item())
        """
    path = script(tmp_path, START + "torch.manual_seed(0)" + textwrap.dedent(text))
    plain, metered = subprocess.run([sys.executable, path], capture_output=True, text=True), run(tmp_path, path)
    assert (metered.returncode, metered.stdout) == (0, plain.stdout), metered.stderr
    assert (totals(tmp_path).steps, totals(tmp_path).matmul_flops) == (3 + 3 + 2, 16 * 2 * FORWARD)


@pytest.mark.slow
def test_a_long_script_is_sampled_unless_told_otherwise(tmp_path):
    text = """
        from flopmeter.live.training import schedule
        schedule.FREE_SECONDS = 0.01
        model = nn.Linear(6, 6)
        optimizer = torch.optim.SGD(model.parameters(), 0.0)
        for _ in range(3000):
            model(x).sum().backward()
            optimizer.step()
        """
    path = script(tmp_path, START + textwrap.dedent(text))
    run(tmp_path, path)
    sampled = totals(tmp_path)
    assert (sampled.steps, sampled.samples, sampled.matmul_flops) == (3000, 3000 * 4, 3000 * 2 * FORWARD)
    assert sampled.estimated_steps > 2000 and sampled.error > 0
    run(tmp_path, "--overhead", "100%", path)
    assert (totals(tmp_path).steps, totals(tmp_path).estimated_steps) == (6000, sampled.estimated_steps)


def test_steps_that_wait_in_the_backlog_count_once_whatever_comes_between_them(tmp_path):
    text = """
        import torch
        from torch import nn
        from flopmeter.live.training import processes, schedule
        schedule.FREE_SECONDS = 0.0
        class Sometimes(torch.optim.SGD):
            def step(self):
                if step % 7 == 0:
                    super().step()
        model, waited = nn.Linear(6, 6), 0
        torch.optim.SGD(model.parameters())  # so that the inner step has hooks too
        optimizer = Sometimes(model.parameters())
        for step in range(1000):
            model(torch.ones(3 if step % 37 == 36 else 4, 6)).sum().backward()
            optimizer.step()
            waited += bool(processes.THIS_PROCESS._finder._windows.backlog.steps)
            if step % 90 == 50:
                with torch.no_grad():
                    model(torch.ones(9, 6))
        print(waited)
        """
    result = run(tmp_path, "--overhead", "0", "--window", "100", script(tmp_path, text))
    assert int(result.stdout) > 500, result.stderr  # or this would test nothing
    assert (totals(tmp_path).steps, totals(tmp_path).samples) == (1000, 4 * 1000 - 1000 // 37)


def test_a_command_keeps_its_exit_code_its_path_and_its_own_sitecustomize(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("MINE = 1")
    code = "import sys, sitecustomize; print(sitecustomize.MINE, sys.path, 'torch' in sys.modules); sys.exit(7)"
    command = ["sh", "-c", f'exec {sys.executable} -c "{code}"']
    options = {"capture_output": True, "text": True, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    plain, metered = subprocess.run(command, **options), subprocess.run([*RUN, "--", *command], **options)
    assert (metered.returncode, metered.stdout) == (7, plain.stdout)
    assert "nothing was metered" in metered.stderr


def test_a_script_may_follow_the_dashes(tmp_path):
    assert run(tmp_path, "--", script(tmp_path, "import sys; print(sys.argv[1:])"), "--", "a").stdout == "['--', 'a']\n"


def test_the_script_sees_what_python_would_show_it(tmp_path):
    path = script(tmp_path, "import sys\nprint(sys.argv[1:], sys.path[0], __name__, __file__, 'torch' in sys.modules)")
    arguments = ["--out", "x", "-m", "--help", "--", "a b"]
    for start in ([path], ["-m", "train"]):
        plain = subprocess.run([sys.executable, *start, *arguments], capture_output=True, text=True, cwd=tmp_path)
        result = run(tmp_path, *start, *arguments)
        assert result.stdout == plain.stdout
        assert "nothing was metered" in result.stderr


@pytest.mark.parametrize(
    "ending", ["raise SystemExit(3)", "1 / 0", "raise KeyboardInterrupt", "raise EOFError", "def ("]
)
def test_it_ends_as_python_would(tmp_path, ending):
    path = script(tmp_path, ending)
    plain, result = subprocess.run([sys.executable, path], capture_output=True, text=True), run(tmp_path, path)
    assert result.returncode == plain.returncode != 0
    assert result.stderr.startswith(plain.stderr)


def test_a_signal_reaches_the_scripts_handler(tmp_path):
    text = "import signal, sys\nsignal.signal(15, lambda *_: sys.exit(42))\nprint(flush=True)\nwhile True: pass"
    with subprocess.Popen([*RUN, script(tmp_path, text)], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGTERM)
        assert process.wait(30) == 42


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["python", "x.py"], "Leave out `python`"),
        (["-m", "nowhere"], "no module"),
        (["sh", "x.sh"], "flopmeter run -- sh"),
        (["--", "no-such-launcher"], "no command or script"),
        (["--overhead", "5", "."], "such as 0.5%"),
        (["--label", "x", "."], "NAME=VALUE"),
    ],
)
def test_bad_input_is_refused_before_the_script_runs(tmp_path, arguments, message):
    result = run(tmp_path, *arguments)
    assert result.returncode == 2
    assert message in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
@pytest.mark.parametrize("how", ["run", "around the launcher", "meter"])
def test_two_ranks_add_up_to_one_process(tmp_path, wrapper, how):
    rank = Path(__file__).with_name("training_rank.py")
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    outer = [*RUN, "--out", tmp_path / "runs", "--"] if how == "around the launcher" else []
    inner = [*RUN[1:], "--out", tmp_path / "runs"] if how == "run" else []
    result = subprocess.run(
        [*outer, *launch, "--nproc-per-node", "2", *inner, rank, wrapper, how], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    with fm.record() as recording:
        training.train("plain")
    reading = totals(tmp_path) if how != "meter" else fm.Reading(**json.loads(result.stdout))
    assert reading.matmul_flops == recording.report.matmul_flops, result.stderr
    assert (reading.steps, reading.tokens) == (training.STEPS, training.STEPS * 2 * 9)
    assert reading.device_seconds > reading.seconds
    assert "failed" not in result.stderr

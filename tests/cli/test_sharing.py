import csv
import io
import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from click.testing import CliRunner
from programs.models import mlp
from torch import nn

import flopmeter as fm
from flopmeter.cli.main import main

SAVED = Path(__file__).parents[1] / "data/saved"


def flopmeter(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


@pytest.fixture
def files(tmp_path):
    """2 × 10 × 50 = 1,000 FLOPs, and then 1,020."""
    for name, width in (("a", 50), ("b", 51)):
        fm.count(nn.Sequential(nn.Linear(10, width, bias=False)), torch.ones(1, 10)).save(tmp_path / name)
    return tmp_path / "a", tmp_path / "b"


@pytest.mark.parametrize(
    ("options", "code"),
    [
        (["--max-flops", "1k", "--max-params", "500"], 0),
        (["--max-flops", "999"], 1),
        (["--max-macs", "0.499 kMACs"], 1),
        (["--max-params", "499", "--json"], 1),
        (["--max-flops", "lots"], 2),
    ],
)
def test_a_budget_exits_with_1(files, options, code):
    assert flopmeter("show", files[0], *options).exit_code == code


@pytest.mark.parametrize(("limit", "code"), [("2%", 0), ("1.99%", 1), ("0", 1), ("2", 2)])
def test_an_increase_is_compared_exactly(files, limit, code):
    assert flopmeter("diff", *files, "--max-increase", limit).exit_code == code
    assert flopmeter("diff", *reversed(files), "--max-increase", limit).exit_code == 2 * (code == 2)


def test_a_lower_bound_never_passes_a_budget(tmp_path):
    @torch.library.custom_op("budgets::mystery", mutates_args=())
    def mystery(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    fm.count(mystery, torch.ones(3)).save(path := tmp_path / "a")
    for command in (["show", path, "--max-flops", "1T"], ["diff", path, path, "--max-increase", "5%"]):
        result = flopmeter(*command)
        assert (result.exit_code, "budgets.mystery had no rule" in result.stderr) == (1, True)


def test_a_diff_names_modules_and_ops(files):
    lines = [line.split() for line in flopmeter("diff", *files).stdout.splitlines()]
    assert ["0", "1.000", "k", "1.020", "k", "+20", "+2.00%"] in lines
    changes = json.loads(flopmeter("diff", *files, "--json").stdout)["changes"]
    assert [(change["name"], change["change"]) for change in changes] == [("0", 20), ("aten.mm", 20)]
    assert fm.diff(*map(fm.load, files)).by("module", "params")["0"] == (500, 510)
    assert "No module or op changed" in flopmeter("diff", files[0], files[0]).stdout


def test_several_models_make_one_table(tmp_path):
    models = ["torchvision:resnet18", "torchvision:mobilenet_v2"]
    result = flopmeter("count", *models, "--format", "latex", "--max-params", "5M")
    assert r"mobilenet\_v2 & 1$\times$3$\times$224$\times$224 fp32 & 3.505 M" in result.stdout  # torchvision's figures
    assert "& 1.814 G &" in result.stdout
    assert (result.exit_code, "resnet18 has 11,689,512 params" in result.stderr) == (1, True)
    (tmp_path / "both").write_text(flopmeter("count", *models, "--json").stdout)
    rows = csv.DictReader(io.StringIO(flopmeter("show", tmp_path / "both", "--format", "csv").stdout))
    assert [row["params"] for row in rows] == ["11689512", "3504872"]
    assert flopmeter("count", *models, "--html", tmp_path / "page").exit_code == 2


def test_records_add_up_and_tables_have_whole_names():
    report = fm.count(nn.Sequential(mlp(), nn.Linear(3, 6), mlp()), torch.ones(4, 6))
    for options in ({}, {"by": "op"}, {"by": "module"}, {"by": "module", "depth": 1}):
        assert sum(record["matmul_flops"] for record in report.records(**options)) == 2 * 4 * (2 * 90 + 18)
    assert [(row["module"], row["params"]) for row in report.records("module", 1)] == [
        ("0", 103),
        ("1", 24),
        ("2", 103),
    ]
    assert "| 2.0 | Linear | 4×10 | 70 | 520 |" in report.to_markdown()


def test_a_modules_name_stays_text():
    name = "=1+1|<b>$x_\\input{y}%\x1b[31m\n"
    holder = nn.Sequential()
    holder.add_module(name, nn.Linear(2, 2))
    report = fm.count(holder, torch.ones(2))
    assert list(csv.reader(io.StringIO(report.to_csv())))[1][0].startswith("'=1+1")
    assert r"=1+1\|&lt;b&gt;\$x\_\\input{y}%\\x1b\[31m\\n |" in report.to_markdown()
    assert r"\$x\_\textbackslash{}input\{y\}\%" in report.to_latex()
    assert "\x1b" not in report.table() + repr(fm.diff(report, fm.count(mlp(), torch.ones(6))))


def test_the_roofline_is_saved_for_a_paper(files, tmp_path):
    for kind in ("svg", "png"):
        assert flopmeter("show", files[0], "--on", "h100", "--roofline", tmp_path / f"plot.{kind}").exit_code == 0
    assert ElementTree.parse(tmp_path / "plot.svg").getroot().tag.endswith("svg")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    ((intensity, tflops),) = fm.load(files[0]).plot_roofline(on="h100").axes[0].collections[0].get_offsets()
    assert intensity == pytest.approx(1000 / (4 * (10 + 500 + 50)))
    assert tflops == pytest.approx(3.35 * intensity)
    assert "--on" in flopmeter("show", files[0], "--roofline", tmp_path / "plot.svg").stderr


@pytest.mark.parametrize("path", sorted(SAVED.glob("*.json")), ids=lambda path: path.name)
def test_every_saved_sample_is_shown_and_saved_again_whole(path):
    assert flopmeter("show", path).exit_code == 0
    assert json.loads(flopmeter("show", path, "--json").stdout) == json.loads(path.read_text())


def test_commands_on_files_never_import_torch(files, tmp_path):
    commands = [
        ["--help"],
        ["count", "--help"],
        ["devices"],
        ["show", files[0], "--on", "h100", "--html", tmp_path / "page"],
        ["diff", *files],
        ["runs", SAVED, "--html", tmp_path / "page"],
        *(["show", path] for path in SAVED.glob("*.json")),
    ]
    program = f"""
import sys
from flopmeter.cli.main import main
for command in {[list(map(str, command)) for command in commands]}:
    main(command, standalone_mode=False)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True, capture_output=True)

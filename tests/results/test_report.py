import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from programs.models import mlp
from torch import nn
from torch.utils.checkpoint import checkpoint

import flopmeter as fm

MEASURES = ("flops", "matmul_flops", "dense_flops", "hardware_flops", "other_ops", "bytes")
SAVED = Path(__file__).parents[1] / "data/saved"


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


class Causal(nn.Module):
    def forward(self, x):
        return nn.functional.scaled_dot_product_attention(x[None], x[None], x[None], is_causal=True)[0]


class Sorted(nn.Module):
    def forward(self, x):
        return x.sort().values


LEAVES = st.sampled_from(
    [lambda: nn.Linear(8, 8), lambda: nn.LayerNorm(8), lambda: nn.Conv1d(5, 5, 1), nn.GELU, Causal, Sorted]
)
MODELS = st.recursive(
    LEAVES.map(lambda build: build()),
    lambda children: st.tuples(
        st.sampled_from([nn.Sequential, Residual, Checkpointed]), st.lists(children, min_size=1, max_size=3)
    ).map(lambda drawn: drawn[0](*drawn[1])),
    max_leaves=8,
)


@settings(max_examples=40)
@given(MODELS)
def test_every_grouping_sums_to_the_total_and_meta_agrees(model):
    report = fm.count(model, torch.rand(2, 5, 8, requires_grad=True), backward=True)
    for label in ("module", "op", "phase", "kind", "precision", "status"):
        for measure in MEASURES:
            assert sum(getattr(part, measure) for part in report.by(label).values()) == getattr(report, measure)
    assert sum(part.params for part in report.by("module").values()) == sum(p.numel() for p in model.parameters())
    assert report.flops <= min(report.hardware_flops, report.dense_flops)
    weightless = fm.count(model.to("meta"), torch.rand(2, 5, 8, device="meta", requires_grad=True), backward=True)
    assert weightless.flops == report.flops


@pytest.fixture
def report():
    return fm.count(nn.Sequential(*(nn.Linear(6, 6) for _ in range(11)), mlp()), torch.rand(4, 6), backward=True)


def test_filters(report):
    assert report["1"].matmul_flops == 3 * 2 * 4 * 6 * 6  # and not "10" or "11"
    assert report["11"].params == 6 * 10 + 10 + 10 * 3 + 3
    assert (
        report["11"].by("module")["11.2"].where(phase="forward", kind="matmul", op="aten.addmm", precision="fp32").flops
        == 2 * 4 * 10 * 3
    )
    assert report.where(op=torch.ops.aten.mm.default).rows == report.where(op="mm").rows != ()
    assert report.where(module=["0", "1"], phase=["forward"]).macs == 2 * 4 * 6 * 6


@pytest.mark.parametrize(
    ("call", "nearest"),
    [
        (lambda report: report["11.3"], "11.2"),
        (lambda report: report.where(phase="backwards"), "backward"),
        (lambda report: report.where(kind="matmull"), "matmul"),
        (lambda report: report.where(precision="bfl16"), "bf16"),
        (lambda report: report.by("modules"), "module"),
    ],
)
def test_a_misspelt_name_gets_the_nearest(report, call, nearest):
    with pytest.raises(fm.UnknownNameError, match=f"Did you mean .*{nearest}"):
        call(report)


def test_a_saved_report_comes_back_whole(report, tmp_path):
    huge = torch.empty(2**22, 2**22, device="meta")
    for original in (report, report["11"], fm.count(torch.mm, huge, huge)):
        original.save(tmp_path / "report.json")
        loaded = fm.load(tmp_path / "report.json")
        assert (loaded, str(loaded)) == (original, str(original))
    saved = json.loads((tmp_path / "report.json").read_text())
    assert (saved["version"], saved["totals"]["flops"], saved["unknown"]) == (1, 2 * 2**66, [])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_first_format_opens_however_it_was_saved_again(encoding, tmp_path):
    text = (SAVED / "report-v1.json").read_text()
    (tmp_path / "report.json").write_text(text, encoding=encoding, newline="\r\n")
    report = fm.load(tmp_path / "report.json")
    assert (report.matmul_flops, report["0"].params) == (6400 + 12800, 50 * 4 + 4)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:500], "cut off"),
        (lambda text: "", "empty"),
        (lambda text: "[1]", "JSON list"),
        (lambda text: '{"a": 1}', "not a flopmeter report"),
        (lambda text: "[" * 100_000, "nested too deeply"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "Upgrade flopmeter"),
        (lambda text: text.replace('"flops": 6400', '"flops": "many"'), r"rows\[\d+\].flops"),
        (lambda text: text.replace('"flops": 6400', '"flops": 640'), "add up"),
    ],
)
def test_a_damaged_file_names_the_cause(damage, message, tmp_path):
    (tmp_path / "report.json").write_text(damage((SAVED / "report-v1.json").read_text()))
    with pytest.raises(fm.InputError, match=message):
        fm.load(tmp_path / "report.json")


def test_a_failed_save_says_why(report, tmp_path):
    with pytest.raises(fm.InputError, match="Cannot write"):
        report.save(tmp_path / "missing" / "report.json")


def test_importing_loading_and_help_need_no_torch():
    program = (
        "import sys, flopmeter as fm, flopmeter.cli.main; "
        f"str(fm.load({str(SAVED / 'report-v1.json')!r})); fm.load({str(SAVED / 'formula-v1.json')!r})(rows=3).flops; "
        "print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "False"

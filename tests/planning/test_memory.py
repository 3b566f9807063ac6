"""What `memory` says of GPUs: against recorded peaks, and against arithmetic."""

import json
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from programs.memory import predicted
from programs.models import tiny_config
from torch import nn

import flopmeter as fm
from flopmeter.cli.main import main

DATA = Path(__file__).parents[1] / "data"
MIB, WIDTH = 1 << 20, 1024
WEIGHT = 4 * WIDTH * WIDTH


def layers(count=4):
    with torch.device("meta"):
        return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(count)))


def rows(count):
    return torch.empty(count, WIDTH, device="meta")


def card(gigabytes):
    return fm.Device("a card", {"bf16": 1e14}, 1e12, round(gigabytes * 1e9), capability="sm80")


def test_the_recorded_peaks(recordings):
    cases = json.loads((recordings / "memory.json").read_text())["cases"]
    figures = {case["id"]: predicted(case) for case in cases if case["kind"] != "cpu_oracle"}
    assert len(figures) > 30
    if torch.__version__ >= "2.16":  # its backward of `mean` needs one tensor less than in the recorded runs
        figures = {name: pair for name, pair in figures.items() if not name.startswith("rms_norm")}
    assert {name: pair for name, pair in figures.items() if abs(pair[0] - pair[1]) > max(0.02 * pair[1], 2 * MIB)} == {}


def test_each_module_keeps_what_the_next_ones_gradient_needs():
    footprint = fm.memory(layers(), rows(4096), backward=True, loss=torch.sum, target="h100")
    assert footprint.by("module") == {"0": 16 * MIB, "1": 16 * MIB, "2": 16 * MIB, "": 512}  # the last one is dropped
    assert footprint.at_peak.parameters == 4 * WEIGHT
    assert footprint.at_peak.workspace == 2 * 32 * MIB  # cuBLAS, in forward's thread and in backward's
    assert sum(footprint.at_peak.values()) == footprint.peak


@pytest.mark.parametrize(
    ("optimizer", "state"),
    [
        ("adamw", 2 * WEIGHT),
        ("sgd", 0),
        (lambda weights: torch.optim.SGD(weights, momentum=0.9), WEIGHT),
        ("adafactor", 2 * 4 * WIDTH),  # a row and a column
        ("adamw8bit", 2 * (WIDTH * WIDTH + 4 * WIDTH * WIDTH // 256)),  # a byte each, and a scale for each block
        ("muon", WEIGHT),
    ],
)
def test_an_optimizers_state(optimizer, state):
    if optimizer == "muon" and not hasattr(torch.optim, "Muon"):
        pytest.skip("this torch has no Muon")
    assert fm.memory(layers(), rows(8), optimizer=optimizer, target="h100").at_peak.optimizer == 4 * state


def test_a_gpus_adam_steps_all_weights_at_once():
    on_a_gpu, on_a_cpu = (fm.memory(layers(8), rows(8), optimizer="adamw", target=name) for name in ("h100", "cpu"))
    assert on_a_gpu.when["phase"] == "optimizer" and on_a_gpu.at_peak.temporaries == 8 * WEIGHT  # each one's root
    assert on_a_cpu.at_peak.temporaries <= 3 * WEIGHT


def test_attention_keeps_no_scores():
    def attend(x):
        return nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)

    x = torch.empty(1, 8, 16384, 64, dtype=torch.bfloat16, device="meta", requires_grad=True)
    kept = sum(fm.memory(attend, x, backward=True, target="a100").by("module").values())
    assert kept == pytest.approx(8 * 16384 * (2 * 64 + 4), abs=1024)  # its output, and one fp32 value for each query


def test_the_largest_batch_fits_and_the_next_does_not():
    def fit(batch):
        return fm.memory(layers(), rows(batch), backward=True, on=card(2)).devices[0]

    largest = fit(8).largest_batch
    assert fit(largest).fits and not fit(largest + 1).fits


@pytest.mark.slow
def test_the_longest_sequence_fits_and_what_would_help_is_named():
    llm = fm.LanguageModel(tiny_config(num_hidden_layers=8, max_position_embeddings=1 << 20))

    def fit(seq):
        return fm.memory(llm, task="train", batch=8, seq=seq, optimizer="adamw", on=card(1)).devices[0]

    too_long = fit(8192)
    assert not too_long.fits and fit(too_long.longest_seq).fits and not fit(too_long.longest_seq + 8).fits
    remedies = {remedy.change: remedy.peak for remedy in too_long.remedies}
    options = {"task": "train", "batch": 8, "seq": 8192, "optimizer": "adamw", "target": card(1)}
    assert remedies["--checkpointing"] == fm.memory(llm, checkpointing=True, **options).peak < too_long.peak


def test_a_generation_ends_with_its_whole_cache():
    llm = fm.LanguageModel(tiny_config(num_hidden_layers=16, max_position_embeddings=1 << 16))
    footprint = fm.memory(llm, task="generate", batch=4, seq=16, new_tokens=8192)
    assert footprint.at_peak.cache == pytest.approx(llm.kv_cache_bytes(4, 16 + 8191), rel=0.07)  # a layer is copied


def test_quantised_weights_take_their_stored_bytes():
    config = tiny_config(hidden_size=512, intermediate_size=1024)
    plain = fm.memory(fm.LanguageModel(config, dtype="bf16"), seq=8).at_peak.parameters
    config.quantization_config = {"quant_method": "fp8"}
    llm = fm.LanguageModel(config, dtype="bf16")
    assert fm.memory(llm, seq=8).at_peak.parameters == pytest.approx(llm.weight_bytes, rel=0.01)
    assert llm.weight_bytes < 0.6 * plain


def test_the_model_is_left_as_it_was():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    before = {name: value.clone() for name, value in model.state_dict().items()}
    fm.memory(model, torch.rand(8, 4), optimizer="adamw", on="h100")
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    assert all(weight.grad is None for weight in model.parameters())


def test_the_command_and_its_saved_file(tmp_path):
    arguments = ["memory", "torchvision:resnet18", "--batch", "4k", "--optimizer", "sgd", "--on", "t4"]
    (tmp_path / "saved.json").write_text(CliRunner().invoke(main, [*arguments, "--json"]).stdout)
    (fit,) = fm.load(tmp_path / "saved.json").devices
    assert not fit.fits and 400 < fit.largest_batch < 800  # an image keeps about 22 MB, and a T4 has 16 GB
    shown = CliRunner().invoke(main, ["show", str(tmp_path / "saved.json")]).stdout
    assert "--dtype bf16" in shown and "A compiled run is not modelled" in shown


def test_a_saved_sample_opens():
    assert fm.load(DATA / "saved/footprint-v1.json").at_peak.optimizer == 2 * 4 * 64 * 32  # AdamW on a 64 × 32 matrix


def test_a_device_with_no_memory_figure_is_refused():
    with pytest.raises(fm.InputError, match="memory_gb"):
        fm.memory(layers(), rows(8), on=fm.Device("mine", {"bf16": 1e14}))

import io

import pytest
import torch
from programs.models import LAYER_WEIGHTS, LAYERS, PAIR_FLOPS, VOCAB, WIDTH, mlp, tiny_lm, tokens
from torch import nn
from torch.utils import flop_counter as original
from torch.utils.checkpoint import checkpoint

import flopmeter as fm
from flopmeter.compat.deepspeed import FlopsProfiler, get_model_profile
from flopmeter.compat.flobid import FlopsAnalyzer
from flopmeter.compat.flop_counter import FlopCounterMode, get_flops_achieved
from flopmeter.compat.ptflops import get_model_complexity_info

aten = torch.ops.aten


class Function(nn.Module):
    def __init__(self, function, layer=None):
        super().__init__()
        self.function, self.fc = function, layer

    def forward(self, x):
        return self.function(self.fc, x)


def block():
    """On 3×32×32 it has 8·30·30 = 7,200 outputs of 27 taps: 194,400 MACs."""
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())


def squared_error(target, output):
    return (output - target).pow(2).mean()


@pytest.mark.parametrize(("m", "k", "n"), [(16, 50, 4), (7, 3, 11)])
def test_flobid_counts_mn_2k_less_1(capsys, m, k, n):
    analyzer = FlopsAnalyzer(nn.Linear(k, n), {"input": torch.randn(m, k, requires_grad=True)})
    forward, backward = m * n * (2 * k - 1) + m * n, m * k * (2 * n - 1) + n * k * (2 * m - 1) + n * (m - 1)
    for _ in range(2):
        analyzer.analyze(loss_fn=squared_error, loss_fun_input=[torch.randn(m, n)])
        assert (analyzer.FLOPs_fw, analyzer.FLOPs_bw) == (forward, backward)
    assert f"TOTAL:  {18260 if m == 16 else forward + backward} FLOPs" in capsys.readouterr().out


def test_flobid_on_a_convolution_and_attention():
    analyzer = FlopsAnalyzer(nn.Conv2d(3, 8, 3), [torch.ones(1, 3, 32, 32)])
    analyzer.analyze(lambda output: output.sum())
    assert analyzer.FLOPs_fw == 7200 * (2 * 27 - 1) + 7200
    assert analyzer.FLOPs_bw == 8 * 27 * (2 * 900 - 1) + 8 * (900 - 1)
    attend = Function(lambda _, x: nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True))
    analyzer = FlopsAnalyzer(attend, [torch.ones(1, 2, 10, 4)])
    analyzer.analyze()
    assert analyzer.FLOPs_fw == 2 * (10 * 10 * (2 * 4 - 1) + 10 * 4 * (2 * 10 - 1) + 6 * 10 * 10)


def test_deepspeed_leaves_out_a_linear_layers_bias_only():
    def flops(model, *shape):
        return get_model_profile(model, shape, print_profile=False, as_string=False)[0]

    assert flops(Function(lambda _, x: x + x), 1, 20) == 20
    assert flops(Function(lambda fc, x: x + fc(x), nn.Linear(10, 10)), 1, 10) == 210
    assert flops(Function(lambda fc, x: fc(x.transpose(0, 1)), nn.Linear(10, 10)), 2, 3, 10) == 6 * 200
    assert flops(block(), 1, 3, 32, 32) == 2 * 194_400 + (1 + 2 + 1) * 7200


def test_deepspeed_prints_its_listing_and_returns_its_strings(tmp_path):
    model = block()
    assert get_model_profile(model, (1, 3, 32, 32), output_file=tmp_path / "out") == ("417.6 K", "194.4 KMACs", "240")
    text = (tmp_path / "out").read_text()
    assert "  (0): Conv2d(224 = 93.33% Params, 194.4 KMACs = 100% MACs, " in text
    assert "fwd latency:" in text and "cost of counting" not in text
    assert model.training
    assert get_model_profile(model, (1, 3, 32, 32), print_profile=False, ignore_modules=[nn.Conv2d])[1] == "0 MACs"


def test_deepspeeds_profiler_counts_the_models_forward_passes():
    model = torch.compile(mlp(), backend="eager")
    profiler = FlopsProfiler(model)
    profiler.start_profile()
    output = model(torch.ones(4, 6))
    (output @ output.T).sum().backward()
    assert profiler.get_total_macs() == 4 * (60 + 30)
    profiler.reset_profile()
    model(torch.ones(1, 6))
    profiler.stop_profile()
    model(torch.ones(1, 6))
    assert (profiler.get_total_macs(), profiler.get_total_params(as_string=True)) == (60 + 30, "103")
    assert profiler.get_total_duration() > 0
    profiler.end_profile()
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


def test_deepspeed_counts_generate_with_the_full_square():
    inputs = tokens(1, 5, labels=False) | {"max_new_tokens": 2, "min_new_tokens": 2}
    macs = get_model_profile(tiny_lm(), kwargs=inputs, mode="generate", print_profile=False, as_string=False)[1]
    expected = LAYERS * (6 * LAYER_WEIGHTS + (25 + 6) * PAIR_FLOPS // 2) + 2 * WIDTH * VOCAB
    assert macs == pytest.approx(expected, rel=1e-3)


def test_ptflops_gives_its_strings_and_gains_what_it_misses():
    assert get_model_complexity_info(block(), (3, 32, 32), ost=(text := io.StringIO())) == ("230.4 KMac", "240")
    assert "  (0): Conv2d(224, 93.333% Params, 201.6 KMac, 87.500% MACs, 3, 8," in text.getvalue()
    quiet = {"print_per_layer_stat": False, "as_strings": False}
    assert get_model_complexity_info(block(), (3, 32, 32), backend="aten", **quiet) == (194_400 + 7200, 240)
    einsum = Function(lambda _, x: torch.einsum("bij,bkj->bik", x, x))
    assert (
        get_model_complexity_info(einsum, (5, 7), input_constructor=lambda size: torch.ones(3, *size), **quiet)[0]
        == 175
    )


def test_flop_counter_mode_equals_the_original_where_that_is_right():
    model, counters = nn.Sequential(block(), nn.Flatten(), nn.Sequential(nn.Linear(7200, 10))), []
    for kind in (original.FlopCounterMode, FlopCounterMode):
        with kind(display=False) as counter:
            checkpoint(model, torch.ones(2, 3, 32, 32, requires_grad=True), use_reentrant=True).sum().backward()
        with kind(display=False) as forward:
            torch.mm(model(torch.ones(2, 3, 32, 32)), torch.ones(10, 10))
        tables = [sorted(forward.get_table(depth).splitlines()) for depth in (None, 0)]
        counters.append((counter.get_flop_counts()["Global"], forward.get_flop_counts(), tables))
    assert counters[0] == counters[1]


def test_flop_counter_mode_counts_compiled_attention_and_its_recompute(capsys):
    def attend(x):
        return nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)

    with FlopCounterMode() as counter:
        checkpoint(
            torch.compile(attend, fullgraph=True), torch.ones(1, 2, 10, 4, requires_grad=True), use_reentrant=False
        ).sum().backward()
    assert counter.get_total_flops() == (1 + 1 + 2) * 2 * 10 * 10 * 2 * (4 + 4)
    assert capsys.readouterr().out.startswith("Module ")


def test_flop_counter_mode_has_the_fifth_product_of_cudas_attention():
    x = torch.empty(1, 2, 128, 64, dtype=torch.float16, device="meta", requires_grad=True)
    totals = []
    for kind in (original.FlopCounterMode, FlopCounterMode):
        with kind(display=False) as counter:
            aten._scaled_dot_product_flash_attention(x, x, x, is_causal=True)[0].sum().backward()
        totals.append(counter.get_total_flops())
    assert totals == [(2 + 5) * 2 * 2 * 128 * 128 * 64] * 2


def test_get_flops_achieved_prints_a_rate(capsys):
    x = torch.ones(64, 64)
    get_flops_achieved(lambda: x @ x)
    rate, unit = capsys.readouterr().out.split()
    assert 0 < float(rate) < 100 and unit == "TF/s"


@pytest.mark.parametrize(
    ("call", "replacement"),
    [
        (lambda: FlopCounterMode(custom_mapping={aten.mm: int}), "flopmeter.rule"),
        (lambda: FlopsProfiler(mlp(), ds_engine=object()), "flopmeter.Meter"),
        (lambda: FlopsProfiler(mlp(), recompute_fwd_factor=1.0), "flopmeter.record"),
        (lambda: get_model_profile(mlp(), (1, 6), mode="train"), "flopmeter.count"),
        (lambda: get_model_complexity_info(mlp(), (6,), custom_modules_hooks={nn.Tanh: int}), "flopmeter.declare"),
        (lambda: get_model_complexity_info(mlp(), (6,), backend_specific_config={"count_functional": False}), "where"),
    ],
)
def test_an_argument_that_cannot_be_honoured_names_its_replacement(call, replacement):
    with pytest.raises(fm.InputError, match=replacement):
        call()


def test_deepspeed_counts_frozen_parameters_and_ptflops_does_not():
    model = nn.Sequential(block().requires_grad_(False), nn.AdaptiveAvgPool2d(1), nn.LeakyReLU())
    assert get_model_profile(model, (1, 3, 32, 32), print_profile=False, as_string=False)[2] == 240
    assert get_model_complexity_info(model, (3, 32, 32), False, False) == (230_400 + 2 * 7200 + 8, 0)

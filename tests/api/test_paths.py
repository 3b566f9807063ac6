"""One model gives one count, however it is run."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from programs.models import causal_pairs
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import flopmeter as fm


class SelfAttention(nn.MultiheadAttention):
    def forward(self, x, need_weights=False):
        return super().forward(x, x, x, need_weights=need_weights)[0]


ROWS, PAIRS = 2 * 5, 2 * 5 * 5
ATTENTION = 2 * ROWS * 4 * 8 * 8 + PAIRS * 2 * (8 + 8)
MODELS = {
    "encoder": (
        lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 12, batch_first=True), 2),
        2 * (ATTENTION + 2 * ROWS * 2 * 8 * 12),
    ),
    "attention": (lambda: SelfAttention(8, 2, batch_first=True), ATTENTION),
    "lstm": (
        lambda: nn.LSTM(8, 6, 2, batch_first=True, bidirectional=True),
        2 * ROWS * 2 * 24 * (8 + 6 + 12 + 6),
    ),
    "projected lstm": (
        lambda: nn.LSTM(8, 6, proj_size=3, batch_first=True),
        2 * ROWS * (24 * (8 + 3) + 6 * 3),
    ),
    "gru": (lambda: nn.GRU(8, 6, batch_first=True), 2 * ROWS * 18 * (8 + 6)),
    "rnn": (lambda: nn.RNN(8, 6, batch_first=True), 2 * ROWS * 6 * (8 + 6)),
    "convolution": (
        lambda: nn.Sequential(nn.Conv1d(5, 4, 3), nn.LayerNorm(6), nn.Linear(6, 2)),
        2 * 2 * 4 * 6 * (15 + 2),
    ),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("name", MODELS)
def test_one_matmul_count_on_every_path(name, device, mode, compiled):
    build, expected = MODELS[name]
    model = build().to(device).eval()
    with mode():
        report = fm.count(
            torch.compile(model, fullgraph=True) if compiled else model, torch.rand(2, 5, 8, device=device)
        )
    assert (report.matmul_flops, report.unknown) == (expected, [])


@pytest.mark.parametrize(
    ("name", "op"),
    [("encoder", "_transformer_encoder_layer_fwd"), ("attention", "_native_multi_head_attention")],
)
def test_fused_paths_stay_on_and_cost_what_the_others_do(name, op):
    model, x = MODELS[name][0]().eval(), torch.rand(2, 5, 8)
    with torch.no_grad():
        fused = fm.count(model, x)
    assert fused.where(op=op).flops == fused.flops == fm.count(model, x).flops


@pytest.mark.parametrize("input_needs_gradient", [False, True])
@pytest.mark.parametrize("frozen", [None, "weight_ih_l0", "weight_hh_l1"])
def test_fused_lstm_backward_equals_the_unrolled_one(input_needs_gradient, frozen):
    counts = []
    for device in ("cpu", "meta"):
        model = nn.LSTM(8, 6, 2, bidirectional=True).to(device)
        if frozen:
            getattr(model, frozen).requires_grad_(False)
        counts.append(
            fm.count(model, torch.rand(5, 2, 8, device=device, requires_grad=input_needs_gradient), backward=True)
        )
    assert counts[0].where(op="mkldnn_rnn_layer_backward").flops
    assert counts[0].matmul_flops == counts[1].matmul_flops


BACKENDS = {
    "fused": contextlib.nullcontext,
    "math": lambda: sdpa_kernel(SDPBackend.MATH),
}
WINDOW = torch.ones(7, 7, dtype=torch.bool).tril().triu(-2)
PADDING = (torch.arange(7) < torch.tensor([[7], [4]]))[:, None, None]
MASKS = {  # the options, and the pairs of one head over both samples
    "none": ({}, 2 * 49),
    "causal": ({"is_causal": True}, 2 * causal_pairs(7)),
    "window": ({"attn_mask": WINDOW}, 2 * causal_pairs(7, 3)),
    "additive": ({"attn_mask": torch.zeros(7, 7).masked_fill(~WINDOW, -1e4)}, 2 * causal_pairs(7, 3)),
    "small bias": ({"attn_mask": torch.full((7, 7), -9000.0)}, 2 * 49),
    "padding": ({"attn_mask": PADDING}, 7 * 7 + 7 * 4),
    "expanded": ({"attn_mask": PADDING.expand(2, 4, 7, 7)}, 7 * 7 + 7 * 4),
}


class Attend(nn.Module):
    def __init__(self):
        super().__init__()
        self.unused = nn.Parameter(torch.zeros(1))

    def forward(self, q, k, v, **options):
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **options)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("mask", MASKS)
def test_attention_counts_the_pairs_that_its_mask_lets_through(mask, backend, device):
    options, pairs = MASKS[mask]
    inputs = [torch.rand(2, heads, 7, 8, requires_grad=True) for heads in (4, 2, 2)]
    with BACKENDS[backend]():
        report = fm.count(Attend().to(device), *inputs, kwargs=options, backward=True)
        with torch.inference_mode():
            assert fm.count(Attend().to(device), *inputs, kwargs=options).flops == 4 * pairs * (2 * 16 + 6)
    forward, backward = report.where(phase="forward"), report.where(phase="backward")
    assert (forward.matmul_flops, forward.flops) == (4 * pairs * 2 * 16, 4 * pairs * (2 * 16 + 6))
    assert (backward.matmul_flops, backward.flops) == (4 * pairs * 4 * 16, 4 * pairs * (4 * 16 + 5))
    assert report.where(kind="matmul").dense_flops == 3 * 4 * 2 * 49 * 2 * 16
    assert report.hardware_flops >= report.flops


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("needs", "products"), [("v", 1), ("q", 2), ("k", 2), ("qk", 3), ("qv", 3), ("qkv", 4)])
def test_attention_backward_counts_the_required_gradients(needs, products, backend, device):
    def gradients(inputs):
        output = F.scaled_dot_product_attention(*inputs.values(), is_causal=True)
        torch.autograd.grad(output.sum(), [inputs[name] for name in needs])

    for requires in (needs, "qkv"):  # what is frozen, and what `grad` is not asked for, are alike
        inputs = {name: torch.rand(1, 2, 6, 8, device=device, requires_grad=name in requires) for name in "qkv"}
        with BACKENDS[backend]():
            report = fm.count(gradients, inputs)
        assert report.where(phase="backward").matmul_flops == products * 2 * causal_pairs(6) * 2 * 8


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_attention_with_dropout_other_value_size_and_fewer_queries(device):
    q, k, v = (torch.rand(3, length, size, device=device) for length, size in ((4, 8), (9, 8), (9, 5)))
    report = fm.count(F.scaled_dot_product_attention, q, k, v, kwargs={"is_causal": True, "dropout_p": 0.1})
    assert report.flops == 3 * (1 + 2 + 3 + 4) * (2 * (8 + 5) + 6 + 2)


def test_the_fused_encoder_runs_a_padded_batch_at_its_real_lengths():
    model = MODELS["encoder"][0]().eval()
    padding = torch.arange(5) >= torch.tensor([[5], [2]])
    with torch.no_grad():
        report = fm.count(model, torch.rand(2, 5, 8), kwargs={"src_key_padding_mask": padding})
    assert report.matmul_flops == 2 * (2 * 7 * (4 * 8 * 8 + 2 * 8 * 12) + (25 + 4) * 2 * (8 + 8))
    assert not report.unknown


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
@pytest.mark.parametrize(
    ("options", "pairs"),
    [
        (
            {"src_mask": nn.Transformer.generate_square_subsequent_mask(5), "is_causal": True},
            2 * causal_pairs(5),
        ),
        ({"src_key_padding_mask": torch.arange(5) >= torch.tensor([[5], [2]])}, 5 * 5 + 5 * 2),
    ],
)
def test_an_encoder_layer_reads_its_mask_fused_or_not(options, pairs, mode):
    layer = nn.TransformerEncoderLayer(8, 2, 12, batch_first=True).eval()
    with mode():
        report = fm.count(layer, torch.rand(2, 5, 8), kwargs=options)
    assert report.matmul_flops == 2 * ROWS * (4 * 8 * 8 + 2 * 8 * 12) + pairs * 2 * (8 + 8)


def test_autocast_names_the_precision_that_ran():
    with torch.autocast("cpu", torch.bfloat16):
        report = fm.count(nn.Linear(6, 4), torch.rand(3, 6), backward=True)
    assert report.where(precision="bfloat16").matmul_flops == report.matmul_flops == 2 * 2 * 3 * 6 * 4

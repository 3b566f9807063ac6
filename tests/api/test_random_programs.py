"""Random small programs, whose products are worked out as they are drawn."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from programs.models import causal_pairs
from torch import nn
from torch.utils.checkpoint import checkpoint

import flopmeter as fm


class Attend(nn.Module):
    def forward(self, x):
        return F.scaled_dot_product_attention(*[x.unsqueeze(1)] * 3, is_causal=True).squeeze(1)


class Convolve(nn.Conv1d):
    def forward(self, x):
        return super().forward(x.transpose(1, 2)).transpose(1, 2)


class Gram(nn.Module):
    def forward(self, x):
        return x + x @ torch.einsum("bsi,bsj->bij", x, x)


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


# From the width in and out: the layer, and its forward MACs in one sequence. Those of the first two have weights.
LAYERS = {
    "linear": lambda n, m: (nn.Linear(n, m), lambda seq: seq * n * m),
    "convolution": lambda n, m: (Convolve(n, m, 3, padding=1), lambda seq: seq * 3 * n * m),
    "attention": lambda n, m: (Attend(), lambda seq: causal_pairs(seq) * 2 * n),
    "gram": lambda n, m: (Gram(), lambda seq: 2 * seq * n * n),
    "norm": lambda n, m: (nn.LayerNorm(n), lambda seq: 0),
    "gelu": lambda n, m: (nn.GELU(), lambda seq: 0),
    "dropout": lambda n, m: (nn.Dropout(), lambda seq: 0),
}
WIDTH = 4
PLANS = st.lists(
    st.tuples(st.sampled_from(list(LAYERS)), st.integers(2, 9), st.booleans(), st.booleans()), min_size=1, max_size=5
)


def built(plan, device="cpu"):
    """The model, and its forward and backward FLOPs in one sequence of a given length."""
    layers, terms, width, needs_gradient = [], [], WIDTH, False
    with torch.device(device):
        for kind, wider, is_frozen, is_checkpointed in [*plan, ("linear", 3, False, False)]:
            layer, macs = LAYERS[kind](width, wider)
            has_weights = kind in ("linear", "convolution")
            layer.requires_grad_(not is_frozen)
            terms.append((macs, needs_gradient + (not is_frozen if has_weights else needs_gradient)))
            needs_gradient |= any(parameter.requires_grad for parameter in layer.parameters())
            layers.append(Checkpointed(layer) if is_checkpointed else layer)
            width = wider if has_weights else width
    return nn.Sequential(*layers), lambda seq: sum(2 * macs(seq) * (1 + gradients) for macs, gradients in terms)


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=40)
@given(PLANS, st.integers(1, 3), st.integers(2, 9))
def test_every_path_agrees_and_the_groupings_add_up(tmp_path_factory, plan, batch, seq):
    (model, flops), x = built(plan), torch.rand(batch, seq, WIDTH)
    with fm.record(model) as recording:
        model(x).sum().backward()
    meter = fm.Meter(model, peak=1e15)
    for _ in range(2):
        with meter.step():
            model(x).sum().backward()
    formula = fm.derive(model, lambda seq: (torch.rand(batch, seq, WIDTH),), seq=11, backward=True)
    report = fm.count(model, x, backward=True)
    report.save(path := tmp_path_factory.getbasetemp() / "random.json")
    paths = [
        report,
        recording.report,
        fm.load(path),
        formula(seq=seq),
        fm.count(built(plan, "meta")[0], x, backward=True),
    ]
    paths.append(fm.count(torch.compile(model), x, backward=True))
    assert [found.matmul_flops for found in paths] == [batch * flops(seq)] * len(paths)
    assert meter.read().matmul_flops == 2 * batch * flops(seq)
    assert report.flops <= report.hardware_flops and not report.unknown
    for label in ("module", "op", "phase", "kind", "precision"):
        assert [
            sum(column) for column in zip(*(part.totals[:7] for part in report.by(label).values()), strict=True)
        ] == list(report.totals[:7])
    torch.compiler.reset()


@settings(max_examples=40)
@given(PLANS, st.data(), st.sampled_from([KeyboardInterrupt, ValueError]), st.sampled_from(["forward", "backward"]))
def test_a_count_that_is_cut_short_anywhere_spoils_no_other(plan, data, kind, phase):
    (model, flops), x = built(plan), torch.rand(2, 5, WIDTH)

    def fail(*_):
        raise kind

    def arm(module, args, output):
        if phase == "forward":
            fail()
        elif output.requires_grad:
            output.register_hook(fail)

    with fm.record(model) as outer:
        with data.draw(st.sampled_from(list(model.modules()))).register_forward_hook(arm), contextlib.suppress(kind):
            fm.count(model, x, backward=True)
        before = outer.report.matmul_flops
        inner = fm.count(model, x, backward=True)
    assert inner.matmul_flops == outer.report.matmul_flops - before == 2 * flops(5)
    assert not torch._C._len_torch_dispatch_stack() and not nn.modules.module._global_forward_hooks
    assert all(parameter.grad is None for parameter in model.parameters())

"""Footprints against torch's profiler on real steps."""

import copy

import peft
import pytest
import torch
import torchvision
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from programs.memory import measured_peak
from torch import nn

import flopmeter as fm

pytestmark = pytest.mark.filterwarnings("ignore")


def tokens():
    ids = torch.randint(3, 512, (4, 128))
    return {"input_ids": ids, "labels": ids}


def llama(reentrant=None, lora=False):
    sizes = {"hidden_size": 64, "intermediate_size": 176, "num_hidden_layers": 3, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, vocab_size=512, use_cache=False))
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear")) if lora else model, tokens()


def t5():
    config = transformers.T5Config(vocab_size=512, d_model=64, d_ff=128, d_kv=16, num_layers=2, num_heads=4)
    config.decoder_start_token_id, config.use_cache = 0, False
    return transformers.T5ForConditionalGeneration(config), tokens()


def resnet():
    return torchvision.models.resnet18(), {"x": torch.rand(4, 3, 112, 112)}


def loss_of(output):
    return output.float().square().mean() if isinstance(output, torch.Tensor) else output.loss


@pytest.mark.parametrize(
    ("build", "optimizer", "autocast"),
    [
        pytest.param(llama, torch.optim.AdamW, None, id="transformer"),
        pytest.param(lambda: llama(reentrant=False), torch.optim.AdamW, None, id="checkpointed"),
        pytest.param(lambda: llama(reentrant=True), torch.optim.AdamW, None, id="reentrant"),
        pytest.param(lambda: llama(lora=True), torch.optim.AdamW, None, id="lora"),
        pytest.param(llama, torch.optim.AdamW, "bf16", id="autocast"),
        pytest.param(t5, torch.optim.AdamW, None, id="encoder-decoder"),
        pytest.param(t5, torch.optim.Adafactor, "bf16", id="encoder-decoder, autocast"),
        pytest.param(resnet, torch.optim.AdamW, None, id="cnn"),
        pytest.param(resnet, lambda weights: torch.optim.AdamW(weights, foreach=True), None, id="foreach"),
        pytest.param(resnet, lambda weights: torch.optim.AdamW(weights, fused=True), None, id="fused"),
    ],
)
def test_a_training_step(build, optimizer, autocast):
    model, inputs = build()
    footprint = fm.memory(
        model.train(), kwargs=inputs, loss=loss_of, optimizer=optimizer, autocast=autocast, target="cpu"
    )
    assert footprint.peak == pytest.approx(measured_peak(model, inputs, loss_of, optimizer, autocast), rel=0.03)


def test_inference():
    model, inputs = llama()
    inputs = {"input_ids": inputs["input_ids"], "use_cache": True}
    footprint = fm.memory(model.eval(), kwargs=inputs, target="cpu")
    assert footprint.peak == pytest.approx(measured_peak(model, inputs), rel=0.03)
    assert footprint.at_peak.cache == 3 * 2 * 4 * 128 * 64 * 4  # layers, keys and values, tokens, width, bytes


class Residual(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, input):
        return input + self.inner(input)


class Checkpointed(Residual):
    def forward(self, input):
        # The generator's state, 5 kB of host memory a checkpoint, is not modelled. It is 1% of the smallest programs.
        return torch.utils.checkpoint.checkpoint(self.inner, input, use_reentrant=False, preserve_rng_state=False)


LAYERS = st.sampled_from(
    [
        nn.Linear(64, 64),
        nn.Linear(64, 64).requires_grad_(False),
        nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)),
        nn.LayerNorm(64),
        nn.RMSNorm(64),
        nn.Dropout(),
        nn.SiLU(),
        nn.Softmax(-1),
        nn.TransformerEncoderLayer(64, 2, 128, batch_first=True),
    ]
).map(copy.deepcopy)
PROGRAMS = st.recursive(
    LAYERS,
    lambda inner: (
        inner.map(Residual)
        | inner.map(Checkpointed)
        | st.lists(inner, min_size=2, max_size=3).map(lambda parts: nn.Sequential(*parts))
    ),
    max_leaves=6,
)


@settings(max_examples=40)
@given(PROGRAMS, st.integers(2, 6), st.sampled_from([None, "bf16"]))
def test_random_programs(body, batch, autocast):
    model, inputs = nn.Sequential(nn.Linear(64, 64), body), {"input": torch.rand(batch, 96, 64)}
    footprint = fm.memory(model, kwargs=inputs, loss=loss_of, optimizer="adamw", autocast=autocast, target="cpu")
    assert footprint.peak == pytest.approx(
        measured_peak(model, inputs, loss_of, torch.optim.AdamW, autocast), rel=0.03
    ), model

import json
import subprocess
import sys
from pathlib import Path

import pytest
import transformers
from click.testing import CliRunner
from programs.models import causal_pairs

from flopmeter.cli.main import main

CONFIGS = Path(__file__).parents[1] / "data/configs"
SCRIPT = """
import os
import torch

print("importing")

def bare():
    os.write(1, b"from C\\n")
    return torch.nn.Sequential(torch.nn.Linear(50, 4))

def with_inputs():
    return bare(), (torch.rand(16, 50),)

def with_keywords():
    return torch.nn.Embedding(9, 4), {"input": torch.ones(3, dtype=torch.long)}

def nothing():
    pass
"""


def run(*arguments):
    return CliRunner().invoke(main, ["count", *map(str, arguments)])


def totals(*arguments):
    result = run(*arguments, "--json")
    assert result.exit_code == 0, result.stderr
    saved = json.loads(result.stdout)
    assert saved["unknown"] == []
    return saved["totals"]


@pytest.fixture
def script(tmp_path):
    (tmp_path / "net.py").write_text(SCRIPT)
    return tmp_path / "net.py"


def test_a_named_model_prints_its_report():
    text = run("torchvision:resnet50").stdout
    assert text.startswith("resnet50: eval mode, forward; input 1×3×224×224 fp32")
    assert "4.089 G" in text and "25.56 M" in text and "1-5 ×5" in text
    assert max(map(len, text.splitlines())) <= 100
    assert "1-5 ×5" not in run("torchvision:resnet50", "--depth", 1).stdout
    assert "aten.convolution" in run("torchvision:resnet50", "--by", "op").stdout


def test_sizes_dtype_and_backward():
    one = totals("timm:resnet18")
    assert one["macs"] == 1_814_073_344
    assert totals("torchvision:resnet18", "--input", "2x3x224x224")["macs"] == 2 * one["macs"]
    assert totals("torchvision:resnet18", "--dtype", "bf16")["param_bytes"] == 2 * 11_689_512
    first_layer = 64 * 112 * 112 * 3 * 49  # its input needs no gradient
    assert totals("torchvision:resnet18", "--backward")["macs"] == 3 * one["macs"] - first_layer


def test_a_function_in_a_file(script):
    assert (
        totals(f"{script}:with_inputs")["matmul_flops"]
        == totals(f"{script}:bare", "--input", "16x50")["matmul_flops"]
        == 6400
    )
    assert totals(f"{script}:with_keywords", "--dtype", "fp16")["bytes"] == 3 * 8 + 2 * 3 * 4 * 2


def test_standard_output_holds_only_the_json(script):
    command = [sys.executable, "-m", "flopmeter", "count", f"{script}:with_inputs", "--json"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert json.loads(result.stdout)["version"] == 1
    assert "importing" in result.stderr and "from C" in result.stderr


def test_a_language_model():
    assert totals(CONFIGS / "mistral-7b-v0.1", "--task", "decode", "--seq", "8k")["matmul_flops"] == pytest.approx(
        16368271360, rel=1e-4
    )
    text = run(CONFIGS / "llama-3.1-8b/config.json", "--seq", "8_192", "--tokens", "15T").stdout
    assert "training step" in text and "Whole run" in text and "layers.0-31 ×32" in text


BERT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
LAYER = 4 * 16 * 16 + 2 * 16 * 32
OTHER_MODELS = {
    "encoder": (
        transformers.BertConfig(**BERT, architectures=["BertModel"]),
        ["--seq", 9],
        9 * LAYER + 81 * 32 + 16 * 16,
    ),
    "vision": (
        transformers.ViTConfig(**BERT, image_size=32, architectures=["ViTForImageClassification"]),
        [],
        4 * 768 * 16 + 5 * LAYER + 25 * 32 + 16 * 2,
    ),
    "encoder-decoder": (
        transformers.T5Config(
            vocab_size=50,
            d_model=16,
            d_kv=8,
            d_ff=32,
            num_layers=1,
            num_heads=2,
            architectures=["T5ForConditionalGeneration"],
        ),
        ["--seq", 9],
        9 * (2 * LAYER + 4 * 16 * 16 + 16 * 50) + (81 + 81 + causal_pairs(9)) * 32,
    ),
}


@pytest.mark.parametrize("name", OTHER_MODELS)
def test_other_transformers_models_get_inputs_from_their_config(name, tmp_path):
    config, options, macs = OTHER_MODELS[name]
    config.save_pretrained(tmp_path)
    assert totals(tmp_path, *options)["macs"] == macs
    assert totals(tmp_path, *options, "--backward")["macs"] > 2 * macs


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("openai/whisper-tiny", 37_760_640),
        ("facebook/wav2vec2-base-960h", 94_396_320),
        ("microsoft/resnet-50", 25_557_032),
        ("FacebookAI/roberta-base", 124_697_433),
    ],
)
def test_hub_models(name, params, unavailable):
    if "could not be fetched" in (result := run(f"hf:{name}", "--json")).stderr:
        unavailable(result.stderr)
    saved = json.loads(result.stdout)
    assert (saved["totals"]["params"], saved["unknown"]) == (params, [])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["torchvision:resnet5"], "Did you mean resnet50"),
        (["timm:convnext_tiney"], "convnext_tiny"),
        (["resnet50"], "torchvision:resnet50"),
        (["torchvison:resnet50"], "Did you mean torchvision:resnet50"),
        (["torchvision:resnet18", "--input", "1x4x224x224"], "'conv1'"),
        (["torchvision:resnet18", "--input", "1x3xwide"], "1x3x224x224"),
        (["torchvision:resnet18", "--dtype", "bf17"], "bf16"),
        (["torchvision:resnet18", "--seq", "8"], "--seq does not apply"),
        (["{script}:bare"], "--input"),
        (["{script}:bar"], "Did you mean bare"),
        (["{script}:nothing"], "returned NoneType"),
        (["missing.py:build"], "no file named"),
        ([CONFIGS], "no config.json"),
        ([CONFIGS / "llama-3.1-8b", "--seq", "0"], "positive whole number"),
        ([CONFIGS / "llama-3.1-8b", "--task", "decode", "--backward"], "--task train"),
    ],
)
def test_bad_input_gives_one_message_and_exits_2(arguments, message, script):
    result = run(*(str(argument).format(script=script) for argument in arguments))
    assert (
        result.exit_code,
        result.stdout,
        sum(line.startswith("Error: ") for line in result.stderr.splitlines()),
    ) == (2, "", 1)
    assert message in result.stderr and "Traceback" not in result.stderr


def test_a_traceback_on_request():
    assert "Traceback" in run("torchvision:resnet5", "--traceback").stderr

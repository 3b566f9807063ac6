"""Checks `measure` and `profile` against each other and against the measured peak, as ratios within one run.

python benchmarks/timing.py
"""

import os
import tempfile

import torch
import torchvision
import transformers

import flopmeter as fm


def small_llama():
    sizes = {"hidden_size": 512, "intermediate_size": 1408, "num_attention_heads": 8, "num_key_value_heads": 4}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=4, vocab_size=8192))


def main():
    matrix, ids = torch.rand(2048, 2048), torch.randint(8192, (2, 256))
    product = fm.measure(torch.mm, matrix, matrix)
    print(f"A 2048³ product: {product.mfu:.2f} of the peak of {product.device.name}, {product.device.describe('fp32')}")
    profiles = {
        "resnet50": fm.profile(torchvision.models.resnet50(), torch.rand(4, 3, 224, 224), backward=True),
        "a small Llama": fm.profile(small_llama(), kwargs={"input_ids": ids, "labels": ids}, backward=True),
    }
    ratios = [profile.op_seconds / profile.seconds for profile in profiles.values()]
    for name, ratio in zip(profiles, ratios, strict=True):
        print(f"A training step of {name}: its ops add up to {ratio:.2f} of its measured time")
    raise SystemExit(not 0.7 <= product.mfu <= 1.1 or not all(0.8 <= ratio <= 1.2 for ratio in ratios))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["FLOPMETER_CACHE"]:  # so that this run measures the peak too
        main()

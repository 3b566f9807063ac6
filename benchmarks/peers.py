"""flopmeter beside other counters: accuracy and time as ratios within one run. `make peers` runs it.

The right figure is multiply-adds in products, with the full attention square, from the arithmetic or the source
beside each model.
"""

import contextlib
import copy
import io
import logging
import statistics
import time
import warnings
from types import SimpleNamespace

import diffusers
import ptflops
import thop
import torch
import torchvision
import transformers
from deepspeed.profiling import flops_profiler
from FloBid import FlopsCountEngine
from fvcore.nn import FlopCountAnalysis
from torch import nn
from torch.utils import flop_counter

import flopmeter as fm
from flopmeter.compat import deepspeed as our_deepspeed
from flopmeter.compat import flobid as our_flobid
from flopmeter.compat import flop_counter as our_flop_counter
from flopmeter.compat import ptflops as our_ptflops


class Called(nn.Module):
    """Gives every model one tensor in and one out, which all the tools can take."""

    def __init__(self, model, call):
        super().__init__()
        self.model, self.call = model, call

    def forward(self, x):
        return self.call(self.model, x)


def language_model(config):
    model = transformers.AutoModelForCausalLM.from_config(config)
    return Called(model, lambda model, ids: model(input_ids=ids, use_cache=False).logits)


def encoder_macs(tokens, width, mlp):
    return tokens * (4 * width * width + 2 * width * mlp) + 2 * tokens * tokens * width


def models():
    """Each is a name, a model, its input and its right MACs."""
    image, ids = torch.rand(1, 3, 224, 224), torch.randint(1000, (1, 128))
    published = torchvision.models.ResNet50_Weights.DEFAULT.meta["_ops"] * 1e9
    yield "resnet50", torchvision.models.resnet50(), image, published
    yield "vit_b_16", torchvision.models.vit_b_16(), image, 12 * encoder_macs(197, 768, 3072) + 768 * (196 * 768 + 1000)
    lstm = Called(nn.LSTM(128, 256, 2, batch_first=True), lambda model, x: model(x)[0])
    yield "LSTM", lstm, torch.rand(4, 32, 128), 4 * 32 * 4 * 256 * ((128 + 256) + (256 + 256))
    yield "gpt2", language_model(transformers.GPT2Config()), ids, 12 * encoder_macs(128, 768, 3072) + 128 * 768 * 50257
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 4}
    mixtral = language_model(transformers.MixtralConfig(**sizes, num_hidden_layers=4, vocab_size=1000))
    layer = encoder_macs(128, 256, 0) + 128 * 256 * (8 + 2 * 3 * 512)  # a router, and 2 experts of 8
    yield "small Mixtral", mixtral, ids, 4 * layer + 128 * 256 * 1000
    dit = diffusers.DiTTransformer2DModel(num_attention_heads=6, attention_head_dim=64, num_layers=12, out_channels=8)
    step = torch.ones(1, dtype=torch.long)
    dit = Called(dit, lambda model, x: model(x, timestep=step, class_labels=step).sample)
    timing = 256 * 384 + 384 * 384  # each block embeds the time step, and the head does so again
    layer = encoder_macs(256, 384, 1536) + timing + 6 * 384 * 384
    yield "DiT-S/2", dit, torch.rand(1, 4, 32, 32), 12 * layer + timing + 2 * 384 * 384 + 256 * 384 * (16 + 32)


def by_flopmeter(model, x):
    return fm.count(model, x).where(kind="matmul").dense_flops // 2


def by_torch(model, x, tool=flop_counter):
    with tool.FlopCounterMode(display=False) as counter:
        model(x)
    return counter.get_total_flops() // 2


def by_deepspeed(model, x, tool=flops_profiler, figure=1):
    return tool.get_model_profile(model, args=[x], print_profile=False, as_string=False, warm_up=0)[figure]


def by_ptflops(model, x, tool=ptflops):
    return tool.get_model_complexity_info(model, (1,), False, False, lambda _: x)[0] * len(x)


def by_flobid(model, x, tool=FlopsCountEngine):
    analyzer = tool.FlopsAnalyzer(model.train(), [x], device="cpu")
    with torch.enable_grad():
        analyzer.analyze(lambda _, output: output.sum(), [None])
    return int(analyzer.FLOPs_fw + analyzer.FLOPs_bw)


TOOLS = {
    "flopmeter": by_flopmeter,
    "FlopCounterMode": by_torch,
    "DeepSpeed": by_deepspeed,
    "fvcore": lambda model, x: FlopCountAnalysis(model, x).total(),
    "ptflops": by_ptflops,
    "thop": lambda model, x: thop.profile(model, (x,), verbose=False)[0],
}
VIEWS = {
    "FlopCounterMode": (by_torch, our_flop_counter),
    "DeepSpeed FLOPs": (lambda *args: by_deepspeed(*args, figure=0), our_deepspeed),
    "DeepSpeed MACs": (by_deepspeed, our_deepspeed),
    "ptflops": (by_ptflops, our_ptflops),
    "FloBid, training": (by_flobid, our_flobid),
}


def attempt(tool, model, x, *more):
    """On a copy, since some tools leave hooks behind. The figure is None if the tool fails."""
    model = copy.deepcopy(model).eval()
    with torch.no_grad(), contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        start, figure = time.perf_counter(), None
        with contextlib.suppress(Exception):
            figure = tool(model, x, *more)
        return SimpleNamespace(figure=figure, seconds=time.perf_counter() - start)


def ratio(figure, whole, digits=3):
    return "fails" if figure is None or whole is None else f"{figure / whole:.{digits}f}" if whole else "theirs is 0"


def table(title, header, rows):
    lines = [["Model", *header], ["---"] * (len(header) + 1), *rows]
    print(f"\n{title}\n", *(f"| {' | '.join(line)} |" for line in lines), sep="\n")


def main():
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    torch.set_num_threads(1)
    accuracy, times, views = [], [], []
    for name, model, x, right in models():
        rounds = [[attempt(tool, model, x) for tool in (*TOOLS.values(), nn.Module.__call__)] for _ in range(9)]
        seconds = [statistics.median(one.seconds for one in tool) for tool in zip(*rounds, strict=True)]
        figures = [one.figure for one in rounds[0][:-1]]
        accuracy.append([name, *(ratio(figure, right) for figure in figures)])
        times.append(
            [name, *(ratio(f if f is None else s, seconds[-1], 2) for f, s in zip(figures, seconds, strict=False))]
        )
        pairs = ((attempt(tool, model, x, ours), attempt(tool, model, x)) for tool, ours in VIEWS.values())
        views.append([name, *(ratio(ours.figure, theirs.figure) for ours, theirs in pairs)])
    table("MACs over the right figure", TOOLS, accuracy)
    table("Time over a plain forward pass", TOOLS, times)
    table("flopmeter.compat over the real package", VIEWS, views)


if __name__ == "__main__":
    main()

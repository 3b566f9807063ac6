"""Real peaks on a CPU, and the programs behind the recorded peaks of GPUs."""

import copy
import itertools
import json
import tempfile

import torch
import torchvision
import transformers
from torch import nn
from torch.nn import functional
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

import flopmeter as fm


def measured_peak(model, inputs, loss=None, optimizer=None, autocast=None):
    """The most that torch's profiler sees allocated in two steps of a copy that is made while it watches.

    oneDNN is off under autocast. Its bf16 products take buffers that differ by processor, and are not modelled.
    """
    with (
        torch.backends.mkldnn.flags(enabled=not autocast, deterministic=None, allow_tf32=None),
        torch.profiler.profile(profile_memory=True) as profiler,
    ):
        model, inputs = copy.deepcopy((model, inputs))
        stepper = optimizer and optimizer([weight for weight in model.parameters() if weight.requires_grad])
        for _ in range(2):
            with torch.autocast("cpu", enabled=bool(autocast)), torch.set_grad_enabled(bool(loss)):
                result = loss(model(**inputs)) if loss else model(**inputs)
            if stepper:
                result.backward()
                stepper.step()
                stepper.zero_grad()
            del result
        del model, inputs, stepper
    with tempfile.NamedTemporaryFile(suffix=".json") as file:
        profiler.export_chrome_trace(file.name)
        with open(file.name) as exported:
            events = [event for event in json.load(exported)["traceEvents"] if event.get("name") == "[memory]"]
    return max(itertools.accumulate(event["args"]["Bytes"] for event in sorted(events, key=lambda event: event["ts"])))


def predicted(case):
    """A recorded case's figure, as flopmeter gives it, and its measured one."""
    with torch.device("meta"):
        if case["kind"] == "liger":
            step = LIGER[case["id"].rpartition("-")[0]](case["N"])
            step()  # gradients are never cleared
            return fm.memory(step, target=case["device"]).peak, case["measured"]["peak_bytes"]
    model, args, options = recorded_call(case)
    return fm.memory(model, *args, target=case["device"], **options).rise, case["measured"]["rise_bytes"]


def recorded_call(case):
    """The model of a case that has a trace, with its arguments and the options of `memory` or `predict`."""
    build = case["build"]
    with torch.device("meta"):
        inputs = {
            name: torch.ones(shape, dtype=getattr(torch, dtype)) for name, (shape, dtype) in case["inputs"].items()
        }
        if build["mode"] == "train":
            model = getattr(torchvision.models, build["model"].rpartition(".")[2])()
            for weight in model.parameters():
                weight.grad = torch.empty_like(weight)
            options = {"backward": True, "loss": lambda output: functional.cross_entropy(output, inputs["labels"])}
            return model, [inputs["images"]], options
        config = getattr(transformers, build["config"].rpartition(".")[2])(**build["config_values"])
        model = getattr(transformers, build["model"].rpartition(".")[2])(config)
    return model.to(getattr(torch, build["dtype"])).eval(), [], {"kwargs": inputs}


def cross_entropy(size):
    x, target = torch.empty(16384, size, requires_grad=True), torch.ones(16384, dtype=torch.long)
    return lambda: functional.cross_entropy(x, target).backward()


def linear_cross_entropy(size):
    heads = [nn.Linear(4096, 128256, bias=False, dtype=torch.bfloat16) for _ in range(2)]
    x, target = torch.empty(size, 4096, dtype=torch.bfloat16, requires_grad=True), torch.ones(size, dtype=torch.long)
    return lambda: functional.cross_entropy(heads[0](x), target).backward()


def gated(activation, batch, size):
    config = transformers.LlamaConfig(hidden_size=4096, intermediate_size=11008, hidden_act=activation)
    mlp, x = LlamaMLP(config).bfloat16(), torch.empty(batch, size, 4096, dtype=torch.bfloat16, requires_grad=True)
    return lambda: (y := mlp(x)).backward(torch.randn_like(y), retain_graph=True)


def normalised(kind, rows, dtype, size):
    norms, x = [kind(size), kind(size)], torch.empty(rows, size, dtype=dtype, requires_grad=True)
    gradient = torch.empty_like(x)
    return lambda: norms[0](x).backward(gradient, retain_graph=True)


def kl_div(size):
    leaf, target = torch.empty(16384, size, requires_grad=True), torch.empty(16384, size)
    held = [leaf.log_softmax(-1), target, leaf]
    return lambda: functional.kl_div(held[0], held[1], reduction="batchmean").backward(retain_graph=True)


LIGER = {
    "cross_entropy": cross_entropy,
    "fused_linear_cross_entropy": linear_cross_entropy,
    "geglu": lambda size: gated("gelu_pytorch_tanh", 8, size),
    "swiglu": lambda size: gated("silu", 4, size),
    "layer_norm": lambda size: normalised(nn.LayerNorm, 4096, torch.float32, size),
    "rms_norm": lambda size: normalised(LlamaRMSNorm, 2048, torch.bfloat16, size),
    "kl_div": kl_div,
}

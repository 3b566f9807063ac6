"""A plain training loop on a small Llama, which knows nothing of flopmeter. It is also a script."""

import contextlib
import json
import os
import sys

import torch

sys.path.insert(0, os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
from programs.models import VOCAB, tiny_lm

STEPS = 8
STYLES = ("plain", "accumulation", "lora", "checkpointing", "lengths", "compile", "experts")


def model_for(style):
    extra = {"num_local_experts": 4, "num_experts_per_tok": 2} if "experts" in style else {}
    model = tiny_lm("mixtral" if extra else "llama", attention_dropout=0.1 * ("dropout" in style), **extra)
    if "checkpointing" in style:
        model.gradient_checkpointing_enable()
    if "lora" in style:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], lora_dropout=0.1))
    return model.train()


def accumulation(style):
    return 3 if "accumulation" in style else 1


def batches(style, steps=STEPS):
    generator = torch.Generator().manual_seed(1)
    lengths = [9 + 3 * index * ("lengths" in style) for index in range(steps * accumulation(style))]
    inputs = [torch.randint(3, VOCAB, (2, length), generator=generator) for length in lengths]
    return [{"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids} for ids in inputs]


class Graphs:
    """A compiler backend that counts the graphs that it is given, and their runs."""

    def __init__(self):
        self.compiled = self.runs = 0

    def __call__(self, graph, inputs):
        self.compiled += 1

        def run(*args):
            self.runs += 1
            return graph(*args)

        return run


def train(style, around=None):
    """`around` takes the model, and gives a function that wraps a step."""
    model, graphs = model_for(style), Graphs()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
    if "compile" in style:
        model = torch.compile(model, backend=graphs)
    step, data, losses = around(model) if around else contextlib.nullcontext, iter(batches(style)), []
    for _ in range(STEPS):
        with step():
            for _ in range(accumulation(style)):
                loss = model(**next(data)).loss
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
    return {"losses": losses, "graphs": graphs.compiled, "runs": graphs.runs}


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(json.dumps(train(sys.argv[1])))

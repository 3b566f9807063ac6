"""The cost of each request to generate(), and the recipe for any other engine."""

import time

import torch
import transformers

import flopmeter as fm
from flopmeter.integrations.generation import GenerationMeter

model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=2, vocab_size=1000)).eval()
with GenerationMeter(model) as meter:
    model.generate(torch.randint(1000, (1, 32)), max_new_tokens=16, pad_token_id=0)
print(meter.requests[0], meter.read().describe_rates(), sep="\n")

with fm.ServingMeter(transformers.LlamaConfig(dtype="bfloat16"), peak="h100", log=True) as meter:
    for requests in ([(512, 0)], [(1, 512), (256, 0)], [(1, 513), (1, 256)]):  # each one's (new, cached) tokens
        with meter.step(requests):
            time.sleep(0.03)  # in place of the engine's step

"""Live MFU in your own loop, with batches that change in size."""

import torch

import flopmeter as fm

model = torch.nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
optimizer = torch.optim.AdamW(model.parameters())

with fm.Meter(model, window=10, log=True) as meter:
    for length in range(32, 62):
        with meter.step(tokens=8 * length):
            model(torch.rand(8, length, 128)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
print(meter.read())

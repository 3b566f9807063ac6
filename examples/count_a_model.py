"""The FLOPs, MACs and parameters of one forward pass, and of a whole training step."""

import torch
import torchvision

import flopmeter as fm

model, images = torchvision.models.resnet18(), torch.rand(2, 3, 64, 64)
print(fm.count(model.eval(), images).table(depth=1))

optimizer = torch.optim.AdamW(model.train().parameters())
with fm.record(model) as recording:
    model(images).sum().backward()
    optimizer.step()
print(recording.report.table(by="phase"))

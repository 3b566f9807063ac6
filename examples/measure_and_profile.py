"""This machine's MFU on one model, and where its time goes."""

import torch

import flopmeter as fm

model = torch.nn.TransformerEncoderLayer(256, 4, batch_first=True)
x = torch.rand(4, 128, 256)

print(f"MFU {fm.measure(model, x, backward=True).mfu:.1%}")
print(fm.profile(model, x, backward=True).table(by="module", top=5))

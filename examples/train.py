"""A script that knows nothing of flopmeter. Try: flopmeter run --out runs examples/train.py"""

import torch

model = torch.nn.Sequential(torch.nn.Linear(256, 1024), torch.nn.GELU(), torch.nn.Linear(1024, 10))
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(100):
    loss = torch.nn.functional.cross_entropy(model(torch.rand(256, 256)), torch.randint(10, (256,)))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
print(f"loss {loss.item():.3f}")

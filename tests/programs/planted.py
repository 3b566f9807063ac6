"""One rank of a small DDP job with one planted cause of waste: `torchrun --nproc-per-node 2 planted.py CAUSE`.

Sleep stands for work, so that the shares of time hold on a loaded machine: a healthy step is 20 ms of forward pass
and 20 ms of backward pass.
"""

import os
import signal
import sys
import time

import torch
import torch.distributed as dist
from torch import nn

STEPS, PASS, DELAY, CHECKPOINT, HANG = 40, 0.02, 0.06, 0.6, 7.0


class SlowBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        wait(PASS + (DELAY if is_planted("straggler in backward", on_rank=1) else 0))
        return gradient


class Net(nn.Sequential):
    def forward(self, x):
        wait(PASS + (DELAY if is_planted("straggler in forward", on_rank=1) else 0))
        return SlowBackward.apply(super().forward(x))


class SlowOptimizer(torch.optim.SGD):
    def step(self):
        wait(DELAY if is_planted("optimizer") else 0)
        super().step()


def is_planted(name, on_rank=None):
    return name == cause and on_rank in (None, dist.get_rank())


def wait(seconds):
    if seconds:
        time.sleep(seconds)


def before(step):
    wait(DELAY if is_planted("data") or is_planted("straggler", on_rank=1) else 0)
    wait(CHECKPOINT if is_planted("stalls", on_rank=0) and step % 10 == 9 else 0)
    if step == STEPS // 2:
        if is_planted("hang", on_rank=1):
            time.sleep(HANG)
            raise TimeoutError("the store did not answer")
        if is_planted("killed", on_rank=1) and attempt == "0":
            os.kill(os.getpid(), signal.SIGKILL)


cause, *variant = sys.argv[1:]
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
# torchrun keeps its store through a restart, where gloo would find the addresses of the ranks that are gone.
store, rank, world_size = next(dist.rendezvous("env://"))
dist.init_process_group("gloo", store=dist.PrefixStore(attempt, store), rank=rank, world_size=world_size)
if is_planted("no checkpoint", on_rank=1):
    time.sleep(1)
    raise FileNotFoundError("checkpoint.pt")
model = Net(nn.Linear(256, 256), nn.BatchNorm1d(256) if "buffers" in variant else nn.Tanh())
if "by hand" not in variant:
    model = nn.parallel.DistributedDataParallel(model)
optimizer, batch = SlowOptimizer(model.parameters(), 0.0), torch.ones(64, 256)
for step in range(STEPS):
    before(step)
    model(batch).sum().backward()
    for weight in model.parameters() if "by hand" in variant else ():
        dist.all_reduce(weight.grad)
    optimizer.step()
dist.destroy_process_group()

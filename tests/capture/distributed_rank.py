"""One rank of test_distributed.py: counts a training step under each kind of parallelism."""

import json
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import flopmeter as fm


def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16, bias=False), nn.GELU(), nn.Linear(16, 8, bias=False))


def sharded(mesh):
    model = build()
    for part in (model[0], model[2], model):
        fully_shard(part, mesh=mesh)
    return model


def main(rank, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    runs = {
        "ddp": (nn.parallel.DistributedDataParallel(build()), 3),
        "fsdp": (sharded(mesh), 3),
        "tensor": (parallelize_module(build(), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()}), 6),
    }
    for name, (model, rows) in runs.items():
        optimizer = torch.optim.SGD(model.parameters())
        fm.count(model, torch.rand(rows, 8), backward=True).save(f"{folder}/{name}-count-{rank}.json")
        assert all(parameter.grad is None for parameter in model.parameters())
        with fm.record(model) as recording:
            model(torch.rand(rows, 8)).square().sum().backward()
            optimizer.step()
        recording.report.save(f"{folder}/{name}-record-{rank}.json")
    with fm.record() as recording:
        dist.all_reduce(torch.ones(5))
        dist.all_gather([torch.empty(3), torch.empty(3)], torch.ones(3))
    print(json.dumps({op: part.bytes for op, part in recording.report.where(kind="communication").by("op").items()}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])

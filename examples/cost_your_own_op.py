"""A rule for a custom op, which would otherwise be reported as unknown."""

import torch

import flopmeter as fm


@torch.library.custom_op("example::project", mutates_args=())
def project(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x @ weight.T


@fm.rule("example::project")
def project_cost(x, weight):
    return fm.Work.matmul(m=x.shape[0], k=x.shape[1], n=weight.shape[0])


print(fm.count(project, torch.rand(8, 64), torch.rand(32, 64), strict=True).macs)

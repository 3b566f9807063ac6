"""Each of torch's functions that stands in for an op must run that very op, with the same arguments."""

import pytest
import torch

from flopmeter._torch import bindings, dispatch

aten = torch.ops.aten
X, Y, BATCH = torch.rand(3, 3), torch.rand(3, 3), torch.rand(2, 3, 3)
# A mode is given a number where the program gave one, in either place.
TWO_OPERANDS = [(X, Y), (X, 2), (X, 2.5), (X, torch.tensor(2.0))]
CALLS = {
    **{op: [(X,)] for op in (aten.detach.default, aten.t.default, aten.neg.default, aten.relu.default)},
    **{op: [(X,)] for op in (aten.rsqrt.default, aten.sqrt.default)},
    **{op.Tensor: [*TWO_OPERANDS, (2, X), (2, 3.0)] for op in (aten.add, aten.sub, aten.mul, aten.div)},
    **{op.Tensor: TWO_OPERANDS for op in (aten.add_, aten.sub_, aten.mul_, aten.div_)},
    **{op: [(X, [0]), (X, [0, 1], True), (X, []), (X, None)] for op in (aten.mean.dim, aten.sum.dim_IntList)},
    **{op.default: [(X, Y, Y)] for op in (aten.addmm, aten.addcmul_, aten.addcdiv_)},
    aten.expand.default: [(X, [2, -1, 3])],
    aten.permute.default: [(X, [1, 0]), (torch.tensor(1.0), [])],
    aten.select.int: [(X, 1, -1)],
    aten.transpose.int: [(X, 0, -1)],
    aten.unsqueeze.default: [(X, 0)],
    aten.view.default: [(X, [-1]), (torch.ones(1), [])],
    aten.mm.default: [(X, Y)],
    aten.bmm.default: [(BATCH, BATCH)],
    aten.pow.Tensor_Scalar: [(X, 2), (X, 0.5)],
    aten.lerp_.Scalar: [(X, Y, 0.5), (X, Y, 1)],
}
KEYWORDS = {"alpha": 2, "beta": 0.5, "value": -0.5, "dtype": torch.float64, "implicit": True}


class Calls(dispatch.Mode):
    def __init__(self):
        self.seen, self._results = [], []

    def _name_of(self, tensor):
        """A result is new each time, so it goes by the call that made it. torch 2.8 detaches a detach's result."""
        return next((f"result {place}" for place, one in enumerate(self._results) if one is tensor), id(tensor))

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append((func, [self._name_of(one) if torch.is_tensor(one) else repr(one) for one in args], kwargs))
        self._results.append(func(*args, **(kwargs or {})))
        return self._results[-1]


def test_every_bound_op_is_tried():
    assert {op.name() for op in CALLS} == bindings.BOUND_OPS


@pytest.mark.parametrize("op", CALLS, ids=str)
def test_a_function_runs_the_op_that_it_stands_for(op):
    function = bindings.quickest_runner_of(op)
    assert function is not dispatch.runner_of(op)
    keywords = {one.name: KEYWORDS[one.name] for one in op._schema.arguments if one.kwarg_only}
    for args in CALLS[op]:
        for kwargs in ({}, keywords):
            with Calls() as expected:
                op(*args, **kwargs)
            with Calls() as calls:
                function(*args, **kwargs)
            assert calls.seen[0][0] is op and calls.seen == expected.seen

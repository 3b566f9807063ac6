"""Every op that torch's own operator database reaches has a rule, and none that computes is free."""

import itertools
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import flopmeter as fm
from flopmeter.capture.tensors.trees import tensors_in
from flopmeter.rules.registry import REGISTRY

pytestmark = [pytest.mark.operators, pytest.mark.filterwarnings("ignore"), pytest.mark.xdist_group("operators")]

# These make values with no arithmetic that the conventions count: fills, ranges, casts and random numbers.
MAKES_VALUES = {
    *("full", "full_like", "new_full", "fill_", "index_fill", "masked_fill", "scalar_tensor", "_unsafe_masked_index"),
    *("arange", "linspace", "_to_copy"),
    *("rand", "rand_like", "randn", "randn_like", "randint_like", "normal", "normal_", "log_normal_", "uniform_"),
    *("cauchy_", "exponential_", "geometric_"),
}


class NewValues(TorchDispatchMode):
    """Finds the ops whose results hold floats that are in none of their operands."""

    def __init__(self):
        super().__init__()
        self.computing = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        before = self.values([args, kwargs])
        result = func(*args, **(kwargs or {}))
        if not any(part in str(func) for part in ("empty", "resize", "as_strided")) and self.values(result) - before - {
            0,
            1,
        }:
            self.computing.add(f"{func.namespace}.{func.overloadpacket.__name__}")
        return result

    @staticmethod
    def values(tree):
        plain = (t for t in tensors_in(tree) if t.layout == torch.strided or t.is_sparse)
        dense = (t.to_dense() if t.is_sparse else t for t in plain)
        dense = (torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for t in dense)
        return {abs(value) for t in dense if t.is_floating_point() for value in t.flatten().tolist() if value == value}


def forward_and_backward(info, sample):
    outputs = [
        output for output in tensors_in(info.op(sample.input, *sample.args, **sample.kwargs)) if output.requires_grad
    ]
    leaves = [tensor for tensor in tensors_in([sample.input, sample.args, sample.kwargs]) if tensor.requires_grad]
    if outputs and leaves:
        torch.autograd.grad(outputs, leaves, [torch.ones_like(output) for output in outputs], allow_unused=True)


@pytest.fixture(scope="module")
def survey():
    from torch.testing._internal.common_methods_invocations import op_db

    reports, witness = {}, NewValues()
    for info in (info for info in op_db if torch.float32 in info.supported_dtypes("cpu")):
        samples = info.sample_inputs("cpu", torch.float32, requires_grad=info.supports_autograd)
        for number, sample in enumerate(itertools.islice(samples, 3)):
            try:
                with witness:
                    forward_and_backward(info, sample)
            except Exception:  # it needs a GPU, or fails with no counter too
                continue
            reports[info.name, info.variant_test_name, number] = fm.count(forward_and_backward, info, sample)
    return reports, witness.computing


@pytest.mark.slow
def test_no_op_is_unknown(survey):
    reports, _ = survey
    assert len(reports) > 1700
    assert len({row.op for report in reports.values() for row in report.rows}) > 480
    assert {key: report.tables.missing for key, report in reports.items() if report.unknown} == {}
    assert not [
        note for report in reports.values() for note in report.notes if "decomposition" in note or "Triton" in note
    ]
    assert all(row.cost.flops <= row.cost.hardware_flops for report in reports.values() for row in report.rows)


@pytest.mark.slow
def test_no_op_that_computes_is_free(survey):
    reports, computing = survey
    charged = {
        row.op for report in reports.values() for row in report.rows if row.cost.hardware_flops or row.cost.other_ops
    }
    assert len(computing) > 200
    uncharged = {op.removeprefix("aten.") for op in computing - charged} - MAKES_VALUES
    assert not uncharged, " ".join(sorted(uncharged))


def test_every_rule_can_bind_its_ops_arguments():
    """Covers the kernels of other devices, which no test here can run."""
    import inspect

    import torch.distributed.fsdp
    import torchvision  # noqa: F401

    REGISTRY.load()
    unbound = set()
    for schema in torch._C._jit_get_all_schemas():
        rule, names = REGISTRY.built_in.get(schema.name), [argument.name for argument in schema.arguments]
        full_name = ".".join(filter(None, (schema.name, schema.overload_name)))
        if rule is None or not torch._C._dispatch_has_kernel(full_name):
            continue
        if torch._C._dispatch_has_kernel_for_dispatch_key(full_name, "CompositeImplicitAutograd"):
            continue
        for position, parameter in enumerate(inspect.signature(rule.function).parameters.values()):
            is_named = parameter.name in (*names, "result", "in_place") or parameter.default is not parameter.empty
            is_variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            # Only tensors go by position. An option with another name would be bound to the wrong thing.
            is_tensor = (
                position < len(names)
                and position < 3
                and ("Tensor" in str(schema.arguments[position].type) or position == 1)
            )
            if not (is_named or is_variadic or is_tensor):
                unbound.add((full_name, parameter.name))
    assert unbound == set()


def test_the_page_of_ops_is_current():
    root = Path(__file__).parents[3]
    generated = subprocess.check_output([sys.executable, root / "scripts/list_ops.py"], encoding="utf-8")
    assert generated == (root / "docs/ops.md").read_text(encoding="utf-8"), "Run: make docs"

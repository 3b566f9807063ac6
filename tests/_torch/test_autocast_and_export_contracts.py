"""What flopmeter assumes of autocast and of exported files."""

import re
from pathlib import Path

import torch
from programs.models import mlp

from flopmeter._torch import autocast, pt2


def listed_in_the_header(macro):
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text()
    body = header.split(f"#define {macro}(_)")[1].split("\n\n")[0]
    return set(re.findall(r"_\((\w+)", body))


def test_the_lists_of_ops_are_those_that_cuda_is_built_with():
    assert listed_in_the_header("AT_FORALL_LOWER_PRECISION_FP") <= autocast.NARROWED
    assert listed_in_the_header("AT_FORALL_FP32_SET_OPT_DTYPE") == autocast.GIVEN_AN_FP32_RESULT
    assert listed_in_the_header("AT_FORALL_PROMOTE") <= autocast.PROMOTED
    assert not listed_in_the_header("AT_FORALL_FP32") & (autocast.NARROWED | autocast.PROMOTED)


def test_autocast_is_followed_inside_the_blocks_alone():
    x, own_init = torch.ones(2, 2, device="meta"), torch.autocast.__init__
    with autocast.following_cuda_autocast(), autocast.autocast_block(torch.float16):
        assert autocast.is_followed() and autocast.open_blocks() == 1
        assert (x @ x).dtype == autocast.narrowed(x).dtype == torch.float16
    assert not autocast.is_followed() and autocast.open_blocks() == 0
    assert (x @ x).dtype == torch.float32 and torch.autocast.__init__ is own_init


def test_autocast_that_was_left_open_is_put_back():
    before, x = autocast.AutocastState(), torch.ones(2, 2)
    torch.autocast("cpu", torch.float16, cache_enabled=False).__enter__()
    assert ((x @ x).dtype, autocast.open_blocks()) == (torch.float16, 1)
    before.put_back()
    assert ((x @ x).dtype, autocast.open_blocks()) == (torch.float32, 0)
    assert torch.get_autocast_dtype("cpu") == torch.bfloat16 and torch.is_autocast_cache_enabled()


def test_a_saved_graph_runs_node_by_node(tmp_path):
    model, x = mlp(), torch.rand(2, 6)
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "m.pt2")
    program = pt2.read_program(str(tmp_path / "m.pt2"))
    values = {one.name: model.get_parameter(one.path) if one.path else x for one in program.tensors}
    for node in program.graph["nodes"]:
        pt2.run_node(node, values)
    assert torch.equal(pt2.outputs_of(program.graph, values)[0], model(x))
    assert tuple(pt2.origins_of(program.graph["nodes"][1])[-1]) == ("1", "Tanh")

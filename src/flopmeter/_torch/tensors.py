"""Facts about tensors and modules that torch has no public name for."""

from __future__ import annotations

import itertools
import re
from typing import Any

import torch
from torch import nn

# The attributes under which compile, FSDP and checkpoint wrappers hold the module that they wrap.
_WRAPPED = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_UNDISPATCHED = re.compile(r"= (prim::(?:mkldnn_convolution|MKLDNN\w+|oneDNNFusionGroup)|mkldnn_prepacked::\w+_run)")


def nested_shapes(tensor: torch.Tensor) -> list[list[int]]:
    return tensor._nested_tensor_size().tolist() if tensor.size(0) else []


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """The stored values, and the tensors that index them."""
    if tensor.layout == torch.sparse_coo:
        return tensor._values(), [tensor._indices()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return tensor.values(), [tensor.crow_indices(), tensor.col_indices()]
    return tensor.values(), [tensor.ccol_indices(), tensor.row_indices()]


def is_fake(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, torch._subclasses.FakeTensor)


def packed_weight_and_bias(packed: Any) -> tuple[torch.Tensor, torch.Tensor | None] | None:
    """What a quantised layer's opaque weight holds, or None for another kind of script object."""
    kind = packed._type().name()
    if kind == "LinearPackedParamsBase":
        return packed.__getstate__()[0][:2]  # type: ignore[no-any-return]
    if kind in ("Conv2dPackedParamsBase", "Conv3dPackedParamsBase"):
        return packed.unpack()  # type: ignore[no-any-return]
    return None


def children_of(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """Every child under each of its names. What a wrapper wraps has the empty name."""
    if not module._modules:
        return []
    is_parallel = isinstance(module, (nn.DataParallel, nn.parallel.DistributedDataParallel))
    return [
        ("" if name in _WRAPPED or (is_parallel and name == "module") else name, child)
        for name, child in module._modules.items()
        if child is not None
    ]


def modules_in(model: nn.Module) -> list[nn.Module]:
    """What `model.modules()` gives, more quickly, since no names are made."""
    found: dict[int, nn.Module] = {}
    waiting: list[nn.Module | None] = [model]
    while waiting:
        if (module := waiting.pop()) is not None and id(module) not in found:
            found[id(module)] = module
            if children := module._modules:
                waiting += reversed(children.values())
    return list(found.values())


def first_weight_in(model: nn.Module) -> torch.Tensor | None:
    """The first of `model.parameters()`, found more quickly."""
    waiting: list[nn.Module | None] = [model]
    seen = set()
    while waiting:
        if (module := waiting.pop()) is not None and id(module) not in seen:
            for tensor in module._parameters.values():
                if tensor is not None:
                    return tensor
            seen.add(id(module))
            waiting += reversed(module._modules.values())
    return None


def tensors_held_in(model: nn.Module) -> list[torch.Tensor]:
    """The parameters and buffers of a model and its parts. A shared one may come more than once."""
    tables = [table for module in modules_in(model) for table in (module._parameters, module._buffers) if table]
    return [tensor for table in tables for tensor in table.values() if tensor is not None]


def parameters_of(module: nn.Module) -> list[tuple[str, torch.Tensor]]:
    held = module._parameters
    return [(name, tensor) for name, tensor in held.items() if tensor is not None] if held else []


def buffers_of(module: nn.Module) -> Any:
    """The module's own buffers by name, as a mapping that can be assigned to."""
    return module._buffers


def is_initialising(module: nn.Module) -> bool:
    """Whether a lazy module has yet to make its parameters."""
    return "_initialize_hook" in vars(module)


def class_name_of(module: nn.Module) -> str:
    """The name of a module's class, or for TorchScript, of the class that it was made from."""
    name = type(module).__name__
    return str(module.original_name) if name in ("RecursiveScriptModule", "TopLevelTracedModule") else name


def is_compile_wrapper(module: nn.Module) -> bool:
    return type(module).__name__ == "OptimizedModule"


def undispatched_ops(module: torch.jit.ScriptModule) -> list[str]:
    """The ops in a TorchScript graph that call a library directly, as `optimize_for_inference` makes them do."""
    try:
        graph = str(module.graph)
    except (RuntimeError, AttributeError):  # it has no forward
        return []
    return list(dict.fromkeys(_UNDISPATCHED.findall(graph)))


def value_behind(size: torch.SymInt) -> Any:
    """flopmeter's own symbolic size inside torch's wrapper, or None if the symbol is torch's."""
    return getattr(size.node, "value", None)


def hint_behind(value: torch.SymInt | torch.SymFloat | torch.SymBool) -> Any:
    """What a symbolic value is in this run. Asking adds no condition to a formula."""
    return value.node.hint


def wrapped_tensors(tensor: Any) -> list[torch.Tensor]:
    """The tensors inside a wrapper subclass. A plain tensor has none."""
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ()
    return [part for name in names if isinstance(part := getattr(tensor, name), torch.Tensor)]


def local_shard(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a DTensor, or any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def is_torchs_quantised_layer(module: nn.Module) -> bool:
    """Whether a module is one of `torch.ao`'s, which keep their weights packed and have no parameters."""
    return (
        type(module).__module__.startswith("torch.ao.nn.")
        and "_packed_params" in dir(module)
        and (callable(getattr(type(module), "weight", None)))
    )


def unpacked_weights(module: Any) -> dict[str, torch.Tensor]:
    """A copy of the weight and any bias of such a layer."""
    weights = {"weight": module.weight(), "bias": module.bias() if hasattr(module, "bias") else None}
    return {name: tensor for name, tensor in weights.items() if tensor is not None}


def is_a_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


_MODULES_OWN = frozenset(vars(nn.Module()))


def attributes_of(module: nn.Module) -> list[tuple[str, Any]]:
    """The plain attributes that a module's own code gave it."""
    held = vars(module)
    return [(name, held[name]) for name in itertools.filterfalse(_MODULES_OWN.__contains__, held)]


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )

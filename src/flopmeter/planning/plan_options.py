"""Reads and checks the arguments of `plan`."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Literal

from flopmeter.analysis.cluster.choices import FRAMEWORKS, Cluster, Framework
from flopmeter.analysis.ordered.liveness import is_a_cpu
from flopmeter.core.device import Device
from flopmeter.core.errors import InputError, unknown_name
from flopmeter.core.target import sm_number
from flopmeter.core.units import parse_size
from flopmeter.planning.splits import MOST_GPUS, Fixed
from flopmeter.sources.language.model import LanguageModel
from flopmeter.sources.variants import LanguageTask, Program

Size = int | str

_NO_LANGUAGE_MODEL = "A plan is for a causal language model. For other models, use `flopmeter predict`."
_USUAL_TOKENS = 1 << 22  # in a step of pre-training
_DATED_ATTENTION: dict[str, Literal["ampere", "hopper"]] = {"sm80": "ampere", "sm90": "hopper"}
_MOST_SEQUENCES, _MOST_TOKENS = 1 << 18, 10**18
# GB/s for each device: a DGX A100 has a card of 200 Gb/s for each, and later systems have one of 400.
_OLDER_NETWORK, _NETWORK = 25, 50


def size_of(name: str, given: Size | None, most: int = MOST_GPUS) -> int | None:
    size = None if given is None else parse_size(given, name)
    if size is not None and size > most:
        raise InputError(f"{name} is {size:,}, past the limit of {most:,}. Check that value.")
    return size


def run_tokens(given: Size | float | None) -> int | None:
    return None if given is None else size_of("--tokens", parse_size(given, "--tokens", k=1000), _MOST_TOKENS)


def gpu_counts(given: Size | Iterable[Size]) -> list[int]:
    """One number, a list of them, or text such as "64,128"."""
    listed = given.split(",") if isinstance(given, str) else list(given) if isinstance(given, Iterable) else [given]
    if not listed:
        raise InputError("The list of numbers of GPUs is empty. Give one, such as 64.")
    return list(dict.fromkeys(size_of("gpus", one) or 1 for one in listed))


def global_batch_for(given: Size | None, seq: int) -> int:
    """By default the power of two that has up to four million tokens."""
    usual = 2 ** (max(_USUAL_TOKENS // seq, 1).bit_length() - 1)
    return size_of("The global batch, which is in sequences,", given, _MOST_SEQUENCES) or usual


def positive(name: str, given: float | None) -> float | None:
    if given is not None and not (isinstance(given, (int, float)) and 1e-9 < given < 1e9):
        raise InputError(f"{name} is a number above 0, such as 30, not {given!r}.")
    return given


def fixed_from(zero: int | None, checkpointing: bool | None, **sizes: Size | None) -> Fixed:
    if zero not in (None, 0, 1, 2, 3):
        raise InputError(f"zero is the stage of ZeRO, from 0 to 3, not {zero!r}.")
    given: dict[str, Any] = {name: size_of(name, size) for name, size in sizes.items()}
    recomputes = None if checkpointing is None else bool(checkpointing)
    return Fixed(zero=None if zero is None else int(zero), checkpointing=recomputes, **given)


def framework_from(name: str, **changes: bool | None) -> Framework:
    if name not in FRAMEWORKS:
        raise unknown_name("framework", name, FRAMEWORKS)
    return replace(FRAMEWORKS[name], **{key: bool(value) for key, value in changes.items() if value is not None})


def cluster_of(
    device: Device, gpus_per_node: Size, link_gbs: float | None, network_gbs: float | None, attention: str | None = None
) -> Cluster:
    """Unless a kernel is named, attention is as quick as in the measured runs on the device's generation."""
    if is_a_cpu(device):
        raise InputError("A plan is for GPUs or other accelerators. For a CPU's time, use `flopmeter predict`.")
    is_older = 0 < sm_number(device.capability) < 90
    dated = _DATED_ATTENTION.get(device.capability)
    link, network = positive("link_gbs", link_gbs), positive("network_gbs", network_gbs)
    return Cluster(
        size_of("gpus_per_node", gpus_per_node) or 1,
        device.link_bandwidth if link is None else link * 1e9,
        (network or (_OLDER_NETWORK if is_older else _NETWORK)) * 1e9,
        device.link == "PCIe",
        dated_attention=dated if attention is None or (attention, dated) == ("flash2", "hopper") else None,
    )


def source_of(model: Any) -> str | os.PathLike[str] | LanguageModel:
    """A config or a module of transformers stands for its `LanguageModel`."""
    if isinstance(model, str) and model.startswith(("torchvision:", "timm:")):
        raise InputError(_NO_LANGUAGE_MODEL)
    return model if isinstance(model, (str, os.PathLike, LanguageModel)) else LanguageModel(model)


def language_task(program: Program) -> LanguageTask:
    if not isinstance(program, LanguageTask):
        raise InputError(_NO_LANGUAGE_MODEL)
    return program


def as_trained(llm: LanguageModel, framework: Framework) -> LanguageModel:
    """Master weights stand behind 16-bit ones, unless the user chose otherwise. A plan adds checkpointing itself."""
    llm = llm.with_options(checkpointing=False)
    is_chosen = llm.options["dtype"] is not None or llm.options["autocast"] is not None
    return llm.in_16_bits if framework.master_weights and not is_chosen else llm

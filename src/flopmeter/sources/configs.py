"""Reads a transformers config from a file, a folder or the hub, and builds its model."""

from __future__ import annotations

import contextlib
import copy
import itertools
import re
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from flopmeter.capture.attribution.modules import tensors_held_in
from flopmeter.core.errors import FlopmeterError, InputError, unknown_name
from flopmeter.core.extras import require
from flopmeter.core.faults import is_our_fault
from flopmeter.core.files import read_json
from flopmeter.sources.locations import Location
from flopmeter.sources.settings import Settings, with_settings

_COUNTS = re.compile(r"(n|num)_\w*(layers?|experts|blocks)|(en|de)coder_layers|depths?")
_MOST_PARTS = 16_384  # sixteen times the most experts, and a hundred times the most layers, in use
_MOST_MODULES = 300_000
_REMOTE = "Remote code runs only with --trust-remote-code, or trust_remote_code=True."


def load_config(
    location: Location, path: Path, trust_remote_code: bool = False, settings: Settings | None = None
) -> Any:
    """Reads and checks a config at this location, with any settings applied."""
    transformers = require("transformers")
    origin, content = str(location), read_json(path)
    with explained(f"{path} is not a valid config"):
        check_counts(content, path)
    model_type, classes = content.get("model_type"), content.get("architectures") or []
    if not isinstance(classes, list) or not all(isinstance(name, str) for name in classes):
        raise InputError(f'{path}: "architectures" must be a list of class names. Check that value.')
    is_known = isinstance(model_type, str) and model_type in transformers.CONFIG_MAPPING
    if not is_known and "auto_map" in content:
        if not trust_remote_code:
            raise InputError(f"{origin} needs remote code: transformers has no model of type {model_type!r}. {_REMOTE}")
        with explained(f"The remote code of {origin} did not load"):
            where = {"subfolder": location.subfolder, "revision": location.revision}
            config = transformers.AutoConfig.from_pretrained(location.root, trust_remote_code=True, **where)
        return _changed(config, content, settings) if settings else config
    if not isinstance(model_type, str):
        raise InputError(f'{path} has no "model_type", so it is not a transformers config. Check the path.')
    if not is_known:
        nearest = unknown_name("model_type", model_type, transformers.CONFIG_MAPPING.keys())
        raise InputError(f"{path}: {nearest} If the architecture is new, upgrade transformers.")
    with explained(f"{path} is not a valid {model_type} config"), quietly():
        config = transformers.CONFIG_MAPPING[model_type].from_dict(_with_special_floats(content))
    config.name_or_path = origin
    return _changed(config, content, settings) if settings else config


def _changed(config: Any, content: dict[str, Any], settings: Settings) -> Any:
    """The config made again from its file's content with the settings, so that what follows from them does too."""
    own_names = {config.attribute_map.get(key, key): value for key, value in settings.items()}
    whole = config.to_dict() | {"num_labels": config.num_labels}
    content = with_settings(content, own_names, whole, f"this {config.model_type} config")
    if "num_labels" in settings:
        content |= {"id2label": None, "label2id": None}
    check_counts(content, "--set")
    with explained(f"--set does not give a valid {config.model_type} config"), quietly():
        changed = type(config).from_dict(_with_special_floats(content))
    changed.name_or_path = config.name_or_path
    return changed


def _with_special_floats(value: Any) -> Any:
    """Decodes the floats that JSON lacks. transformers writes infinity as {"__float__": "Infinity"}."""
    if isinstance(value, dict):
        if set(value) == {"__float__"}:
            return float(value["__float__"])
        return {key: _with_special_floats(item) for key, item in value.items()}
    return [_with_special_floats(item) for item in value] if isinstance(value, list) else value


def check_counts(content: dict[str, Any], path: Path | str) -> None:
    """Refuses a number of layers or experts that no model has, before anything is built."""
    for name, given in content.items():
        key, is_list = str(name), isinstance(given, (list, tuple)) and all(type(item) is int for item in given)
        value = max(given, default=0) if is_list and key == "depths" else given
        if isinstance(value, dict):
            check_counts(value, path)
        elif _COUNTS.fullmatch(key) and isinstance(value, (int, float)) and value > _MOST_PARTS:
            raise InputError(f"{path} has {key} = {value}, past the limit of {_MOST_PARTS:,}. Check that value.")
        elif key in ("num_hidden_layers", "n_layer", "num_layers") and isinstance(value, int) and value < 0:
            raise InputError(f"{path} has {key} = {value}, which is no number of layers. Check that value.")


@contextlib.contextmanager
def explained(what: str) -> Iterator[None]:
    """Turns an error of transformers' in a block into one that says `what` failed."""
    try:
        yield
    except FlopmeterError:
        raise
    except Exception as error:
        if is_our_fault(error):
            raise
        detail = " ".join(str(error).split())[:400]
        raise InputError(f"{what} ({type(error).__name__}: {detail}). Check the config's values.") from error


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Holds back transformers' advice about running a model, which is only being counted."""
    logging = require("transformers").logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.set_verbosity(verbosity)


def dtype_of(config: Any) -> torch.dtype:
    for holder in (config, config.get_text_config()):
        stated = getattr(holder, "dtype", None)
        stated = getattr(torch, stated, None) if isinstance(stated, str) else stated
        if isinstance(stated, torch.dtype) and stated.is_floating_point and stated.itemsize > 1:
            return stated
    return torch.float32


def build_model(
    factory: Any,
    config: Any,
    dtype: torch.dtype,
    trust_remote_code: bool,
    device: torch.device | str = "meta",
    **options: Any,
) -> nn.Module:
    """Builds a config's model, without weights unless it is given a real device.

    `factory` is an auto class. transformers writes its options into the config, so it gets a copy.
    """
    failure = f"The {config.model_type} model could not be built from its config"
    check_counts(config.to_dict(), "The config")
    is_weightless = torch.device(device).type == "meta"
    with (
        explained(failure),
        quietly(),
        limiting_modules(),
        torch.random.fork_rng(devices=[]),
        torch.device(device),
        _SkippingInitialisers() if is_weightless else contextlib.nullcontext(),
    ):
        model: nn.Module = factory.from_config(
            copy.deepcopy(config), dtype=dtype, trust_remote_code=trust_remote_code, **options
        )
    # A few old models make their weights in ways that ignore the device.
    is_in_place = is_weightless and all(weight.is_meta for weight in tensors_held_in(model))
    return model if is_in_place else model.to(device)


class _SkippingInitialisers(TorchFunctionMode):
    """Leaves out torch.nn.init's functions, which take half of the time to build a model that has no values."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__module__", None) == "torch.nn.init":
            return args[0] if args else kwargs["tensor"]
        return func(*args, **kwargs)


def limiting_modules() -> contextlib.AbstractContextManager[object]:
    """Stops a model that makes too many modules while it is built.

    A count that has an unusual name, or two that multiply, would otherwise fill the memory.
    """
    made, thread = itertools.count(), threading.get_ident()

    def note(*_: object) -> None:
        if threading.get_ident() == thread and next(made) > _MOST_MODULES:
            raise InputError(f"This config's model has more than {_MOST_MODULES:,} modules. Check its counts.")

    return nn.modules.module.register_module_module_registration_hook(note)

"""Encoders, encoder-decoders, vision and speech models of transformers, with inputs made from the config."""

from __future__ import annotations

import inspect
from typing import Any

import torch

from flopmeter.core.errors import InputError
from flopmeter.core.extras import require
from flopmeter.sources import configs
from flopmeter.sources.dtypes import InputSpec
from flopmeter.sources.workload import Request, Workload

_USUAL_TOKENS = 1024
_USUAL_SAMPLES = 16_000  # one second of speech
_USUAL_FRAMES = 1000
_FOR_DECODERS = "It is for causal language models. Use --backward for a training step."


def hub_workload(name: str, config: Any, request: Request) -> Workload:
    request.refuse(f"a {config.model_type} model", tokens=_FOR_DECODERS)
    if request.task == "decode":
        request.refuse(f"a {config.model_type} model", task=_FOR_DECODERS)
    dtype = request.dtype or configs.dtype_of(config)
    model: Any = configs.build_model(_factory(config), config, dtype, request.trust_remote_code, request.device)
    configs.keep_every_layer(model)
    specs = _input_specs(model, request)
    inputs = {key: spec.tensor(dtype, request.device) for key, spec in specs.items()}
    for key in inputs:
        if key.endswith("input_ids"):
            inputs[key] = torch.full(
                specs[key].shape, 5, device="cpu" if request.device.type == "meta" else request.device
            )
    return Workload(name, model.train(request.backward), kwargs=inputs)


def _factory(config: Any) -> Any:
    """The auto class for the architecture that the config names, with its head."""
    transformers = require("transformers")
    from transformers.models.auto import modeling_auto as auto

    architecture = next(iter(config.architectures or ()), None)
    named = getattr(transformers, architecture, None) if isinstance(architecture, str) else None
    if isinstance(named, type) and issubclass(named, transformers.PreTrainedModel):
        return _Named(named)
    remote = [name for name in getattr(config, "auto_map", {}) if name.startswith("AutoModel")]
    if remote and config.model_type not in auto.MODEL_MAPPING_NAMES:
        return getattr(transformers, remote[-1])
    return transformers.AutoModel


class _Named:
    """A model class, called as an auto class is."""

    def __init__(self, model_class: Any) -> None:
        self._model_class = model_class

    def from_config(self, config: Any, dtype: torch.dtype, trust_remote_code: bool) -> Any:
        return self._model_class(config).to(dtype)


def _input_specs(model: Any, request: Request) -> dict[str, InputSpec]:
    config, batch = model.config, request.batch or 1
    accepted = inspect.signature(model.forward).parameters
    main = model.main_input_name
    names = [main] if isinstance(main, str) else list(main)
    if hasattr(config, "vision_config") and hasattr(config, "text_config"):  # two towers, as in CLIP
        names = [name for name in ("input_ids", "pixel_values") if name in accepted]
    has_token_decoder = getattr(config, "is_encoder_decoder", False) and "decoder_input_ids" in accepted
    names += ["decoder_input_ids"] * has_token_decoder
    if len(request.inputs) > len(names):
        raise InputError(
            f"{type(model).__name__} takes {' and '.join(names)}. Give --input at most {len(names)} times."
        )
    given = {
        name: InputSpec(spec.shape, spec.dtype or (torch.int64 if name.endswith("ids") else None))
        for name, spec in zip(names, request.inputs, strict=False)
    }
    batch = request.inputs[0].shape[0] if request.inputs else batch
    if request.seq and not any(name.endswith("ids") or name == "input_values" for name in names if name not in given):
        request.refuse(type(model).__name__, seq="Give the shape with --input.")
    return {name: given.get(name) or _usual_input(name, config, batch, request.seq) for name in names}


def _usual_input(name: str, config: Any, batch: int, seq: int | None) -> InputSpec:
    if name.endswith("input_ids"):
        holder = getattr(config, "decoder", config) if name.startswith("decoder") else config
        longest = configs.longest_input(holder) or getattr(holder, "n_positions", None) or _USUAL_TOKENS
        # RoBERTa and its kind keep two positions for padding: 514 means 512.
        longest -= 2 if longest > 2 and (longest - 2) % 64 == 0 else 0
        return InputSpec((batch, seq or min(longest, _USUAL_TOKENS)), torch.int64)
    holder = getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config
    if name == "pixel_values":
        size = getattr(holder, "image_size", None) or 224
        frames = [holder.num_frames] if getattr(holder, "num_frames", None) else []
        return InputSpec(
            (
                batch,
                *frames,
                getattr(holder, "num_channels", 3),
                *([size] * 2 if isinstance(size, int) else size),
            )
        )
    if name == "input_values":
        if hasattr(holder, "num_mel_bins") and hasattr(holder, "max_length"):  # a spectrogram
            return InputSpec((batch, holder.max_length, holder.num_mel_bins))
        channels = [holder.audio_channels] if hasattr(holder, "audio_channels") else []  # as a codec has
        return InputSpec((batch, *channels, seq or _USUAL_SAMPLES))
    if name == "input_features" and hasattr(holder, "num_mel_bins") and hasattr(holder, "max_source_positions"):
        return InputSpec((batch, holder.num_mel_bins, 2 * holder.max_source_positions))
    for key in (
        ("input_feat_per_channel", "feature_projection_input_dim", "num_mel_bins") if name == "input_features" else ()
    ):
        if hasattr(holder, key):
            return InputSpec((batch, _USUAL_FRAMES, getattr(holder, key)))
    raise InputError(f"The config does not say what shape {name} has. Give it with --input.")

"""Everything that flopmeter assumes of transformers' models, caches and trainer, beyond its documented interface.

Each function has a contract test, so that a release of transformers that breaks one is told by its name.
"""

from __future__ import annotations

import copy
import inspect
import sys
from collections.abc import Container, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from flopmeter.capture.attribution.modules import modules_in

PLAIN_TOKEN = 5  # tokens 0 and 1 often pad, which some models look for
USUAL_LENGTH = 1024

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
_ROUTERS = ("gate", "router", "shared_expert_gate")
_FURTHER_TOKENS = (
    "num_nextn_predict_layers",
    "mtp_num_hidden_layers",
    "mtp_num_layers",
    "num_mtp_layers",
    "num_mtp_modules",
    "medusa_num_heads",
)
_PATCHING = {
    "patch_size": "patch_size",
    "temporal_patch_size": "temporal_patch_size",
    "merge_size": "spatial_merge_size",
}
_USUAL_SAMPLES = 16_000  # one second of speech
_USUAL_FRAMES = 1000


# Models and configs.


def longest_input(config: Any) -> int | None:
    text = config.get_text_config()
    lengths = (getattr(text, name, None) for name in ("max_position_embeddings", "max_target_positions", "max_seq_len"))
    return next((length for length in lengths if isinstance(length, int) and length > 0), None)


def keep_every_layer(model: nn.Module) -> None:
    """LayerDrop skips layers at random in training, and a count must not depend on the draw."""
    modules = modules_in(model)
    configs = {id(config): config for module in modules if (config := vars(module).get("config")) is not None}
    for holder in (*modules, *configs.values()):
        if isinstance(getattr(holder, "__dict__", {}).get("layerdrop"), float):
            holder.layerdrop = 0.0


def block_classes(config: Any) -> list[type[nn.Module]]:
    """The classes of a causal language model's blocks, which it names as those that must stay on one device."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return []
    model_class = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    names = getattr(model_class, "_no_split_modules", None) or ()
    found = (getattr(sys.modules[model_class.__module__], name, None) for name in names)
    return [kind for kind in found if isinstance(kind, type) and issubclass(kind, nn.Module)]


def base_model(model: Any) -> Any:
    """The transformers model inside a PEFT wrapper, whose own signature hides the arguments."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def stated_chunk(model: nn.Module) -> int | None:
    """The chunk size that a layer or the config keeps as an attribute, for those whose shapes do not show it."""
    stated = [vars(module).get(name) for module in modules_in(model) for name in ("chunk_size", "block_size")]
    stated.append(getattr(model.config, "chunk_size", None))
    return next((size for size in stated if isinstance(size, int) and size > 1), None)


def is_a_router(module_name: str) -> bool:
    """Whether a linear layer of this name chooses experts, or weighs them."""
    return module_name.rpartition(".")[2] in _ROUTERS


def is_linear(module: nn.Module) -> bool:
    """Whether a module is a linear layer. GPT-2 has a class of its own for those."""
    return isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"


def is_a_layers_linear(module_name: str, class_name: str) -> bool:
    """Whether a module is a linear layer of the blocks, and no router or output head. GPT-2 calls those Conv1D."""
    is_named_so = class_name.endswith("Linear") or class_name == "Conv1D"
    is_in_a_block = any(part.isdigit() for part in module_name.split("."))
    return is_named_so and is_in_a_block and not is_a_router(module_name)


def starts_a_scan(class_name: str) -> bool:
    """Whether a module is the short convolution that every state-space and linear-attention layer starts with."""
    return class_name.endswith("Conv1d")


def is_a_decoder(config: Any) -> bool:
    """Whether a config decodes. An encoder such as BERT does only if its config says so."""
    from transformers import MODEL_FOR_MASKED_LM_MAPPING

    return type(config) not in MODEL_FOR_MASKED_LM_MAPPING or getattr(config, "is_decoder", True)


def quantisation_settings(config: Any) -> Any:
    """A checkpoint's `quantization_config`, which a multimodal one may keep with its language model."""
    holders = config, config.get_text_config()
    return next(filter(None, (getattr(holder, "quantization_config", None) for holder in holders)), None)


def extra_prediction_layers(config: Any) -> int:
    """How many layers a config has for predicting further tokens, which transformers does not build."""
    counts = (getattr(holder, key, None) for holder in (config, config.get_text_config()) for key in _FURTHER_TOKENS)
    return next((count for count in counts if isinstance(count, int) and count > 0), 0)


def virtual_tokens(model: Any) -> tuple[int, bool]:
    """The tokens that a PEFT wrapper puts before each request, and whether they come as a ready cache."""
    settings: Any = getattr(model, "active_peft_config", None)
    if not getattr(settings, "is_prompt_learning", False):
        return 0, False
    return settings.num_virtual_tokens, settings.peft_type in ("PREFIX_TUNING", "CARTRIDGE")


def towers_of(model: Any) -> dict[str, nn.Module]:
    """The parts of a multimodal model that lie beside its decoder and its head, such as an image encoder, by name."""
    inner = base_model(model)
    if inner.config.get_text_config() is inner.config or (decoder := inner.get_decoder()) is inner:
        return {}
    for_text = {decoder, inner.get_output_embeddings(), inner.get_input_embeddings()}

    def search(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
        for name, child in module.named_children():
            if for_text.isdisjoint(child.modules()):
                yield prefix + name, child
            elif child not in for_text:
                yield from search(child, f"{prefix}{name}.")

    return {name: tower for name, tower in search(model, "") if any(True for _ in tower.parameters())}


def usual_shape(name: str, config: Any, seq: int | None) -> tuple[int, ...] | None:
    """The shape of one sample of the input with this name, or None if the config does not tell."""
    if name.endswith("input_ids"):
        holder = getattr(config, "decoder", config) if name.startswith("decoder") else config
        longest = longest_input(holder) or getattr(holder, "n_positions", None) or USUAL_LENGTH
        if longest > 2 and (longest - 2) % 64 == 0:  # RoBERTa and its kind keep two positions for padding
            longest -= 2
        return (seq or min(longest, USUAL_LENGTH),)
    holder = getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config
    if name == "pixel_values":
        size = getattr(holder, "image_size", None) or 224
        frames = [holder.num_frames] if getattr(holder, "num_frames", None) else []
        return (*frames, getattr(holder, "num_channels", 3), *((size, size) if isinstance(size, int) else size))
    if name == "input_values":
        if hasattr(holder, "num_mel_bins") and hasattr(holder, "max_length"):  # a spectrogram
            return holder.max_length, holder.num_mel_bins
        channels = [holder.audio_channels] if hasattr(holder, "audio_channels") else []  # as a codec has
        return (*channels, seq or _USUAL_SAMPLES)
    if name == "input_features":
        if hasattr(holder, "num_mel_bins") and hasattr(holder, "max_source_positions"):
            return holder.num_mel_bins, 2 * holder.max_source_positions
        for key in ("input_feat_per_channel", "feature_projection_input_dim", "num_mel_bins"):
            if hasattr(holder, key):
                return _USUAL_FRAMES, getattr(holder, key)
    return None


# Images.

TOKEN_KINDS = ("mm_token_type_ids", "token_type_ids")  # the inputs that are 1 at an image's tokens


def image_token(config: Any) -> int:
    """The token that holds the place of one of an image's vectors."""
    return int(
        next(
            token
            for key in ("image_token_id", "image_token_index")
            if (token := getattr(config, key, None)) is not None
        )
    )


def image_processor(config: Any, saved: Mapping[str, Any] | None) -> Any:
    """A model's image processor: with its saved settings, or else the defaults at the sizes that its config has."""
    from transformers import IMAGE_PROCESSOR_MAPPING

    classes = IMAGE_PROCESSOR_MAPPING[type(config)]  # one for each backend
    kind = next(filter(None, classes.values() if isinstance(classes, Mapping) else classes))
    if saved is not None:
        return kind.from_dict(dict(saved))
    processor, vision = kind(), config.vision_config
    for own, in_config in _PATCHING.items():
        size = getattr(vision, in_config, None)
        if isinstance(size, int) and isinstance(getattr(processor, own, None), int):
            setattr(processor, own, size)
    side = getattr(vision, "image_size", None)
    side = side[0] if isinstance(side, (list, tuple)) and len(set(side)) == 1 else side
    for own in ("size", "crop_size") if isinstance(side, int) and not hasattr(processor, "merge_size") else ():
        stated = {key: side for key, value in dict(getattr(processor, own, None) or {}).items() if value}
        if stated and "longest_edge" not in stated:
            processor = kind.from_dict(processor.to_dict() | {own: stated})
    if hasattr(config, "image_grid_pinpoints"):
        processor.image_grid_pinpoints = config.image_grid_pinpoints
    return processor


def count_image_tokens(model: Any, pixels: Mapping[str, torch.Tensor]) -> int:
    """How many vectors a model's encoder makes of these processed images."""
    features = model.get_image_features(**pixels)
    features = getattr(features, "pooler_output", features)
    parts = features if isinstance(features, (list, tuple)) else [features]
    return sum(part.numel() // part.size(-1) for part in parts)


# Attention.


class PickedKeys(NamedTuple):
    """How many keys an indexer lets each query see, or None if that is not known, and whether it picks blocks."""

    most: int | None
    in_blocks: bool


def picked_keys(attention: nn.Module, options: Mapping[str, Any], keys: int) -> PickedKeys | None:
    """What sparse attention picked, from the options of its call. None for attention with no indexer."""
    if isinstance(indices := options.get("indices"), torch.Tensor):
        # On a short input some indexers return only as many keys as there are.
        stated = getattr(getattr(attention, "config", None), "index_topk", None)
        is_cut_short = isinstance(stated, int) and indices.size(-1) == keys < stated
        return PickedKeys(stated if is_cut_short else indices.size(-1), in_blocks=False)
    if isinstance(options.get("block_indices"), torch.Tensor):
        sizes = ((vars(part).get("topk_blocks"), vars(part).get("block_size")) for part in attention.modules())
        return PickedKeys(next((blocks * size for blocks, size in sizes if blocks and size), None), in_blocks=True)
    return None


def is_causal(attention: nn.Module, options: Mapping[str, Any]) -> bool:
    """Whether a call of attention that has no mask is causal."""
    stated = options.get("is_causal")
    return bool(getattr(attention, "is_causal", True) if stated is None else stated)


def is_the_causal_mask(mask_function: Any) -> bool:
    """Whether it is transformers' own, with nothing laid over it."""
    from transformers.masking_utils import causal_mask_function

    return mask_function is causal_mask_function


def cache_layer_of(attention: nn.Module) -> int | None:
    """The place of an attention module's layer in the cache."""
    place = getattr(attention, "layer_idx", None)
    return place if isinstance(place, int) else None


# Caches.


def cache_keyword(accepted: Container[str]) -> str | None:
    """Which of a forward's arguments takes the cache."""
    return next((name for name in _CACHE_NAMES if name in accepted), None)


def cache_in(values: Mapping[str, Any]) -> Any:
    """The cache among a model's outputs or inputs, or None."""
    # Asking an output for a name that it lacks logs a warning if that name is deprecated.
    return next((value for name, value in values.items() if name in _CACHE_NAMES and value is not None), None)


def layers_of(cache: Any) -> list[Any]:
    """What holds each layer's tensors, as attributes. A cache with no layers is one such holder."""
    cache = getattr(cache, "self_attention_cache", cache)
    return [] if cache is None else list(getattr(cache, "layers", [cache]))


def layers_if_a_cache(value: Any) -> list[Any] | None:
    """None for any other value."""
    return list(getattr(value, "layers", ())) if "Cache" in type(value).__name__ else None


def is_the_code_of_caches(python_module: str) -> bool:
    return python_module == "transformers.cache_utils"


def window_of(layer: Any) -> int | None:
    """The most tokens that a cache's layer keeps."""
    return getattr(layer, "sliding_window", None)


def is_keys_or_values(attribute: str) -> bool:
    """Whether this attribute of a cache's layer has a token for each place of its last axis but one."""
    return attribute in ("keys", "values")


def is_compressed(attribute: str) -> bool:
    """Whether this attribute of a cache's layer has one entry for several tokens."""
    return "compress" in attribute


def rewindable(cache: Any) -> Any:
    """A copy of a cache for one step to use up.

    A step replaces a layer's keys with longer ones, so a shallow copy leaves the original as it was.
    """
    fresh = copy.copy(cache)
    if hasattr(cache, "self_attention_cache"):
        fresh.self_attention_cache = rewindable(cache.self_attention_cache)
    elif hasattr(cache, "layers"):
        fresh.layers = [copy.copy(layer) for layer in cache.layers]
    return fresh


# The trainer and continuous batching.


def calling_handler() -> Any:
    """Finds the handler that is calling a Trainer's callback, which callbacks are not given."""
    frame = inspect.currentframe()
    while frame is not None and not hasattr(frame.f_locals.get("self"), "call_event"):
        frame = frame.f_back
    return None if frame is None else frame.f_locals["self"]


def batch_processor_class() -> Any:
    """The class whose `prepare_next_batch` and `update_batch` stand around each step of continuous batching."""
    from transformers.generation.continuous_batching.continuous_api import ContinuousBatchProcessor

    return ContinuousBatchProcessor


class BatchedRequest(NamedTuple):
    """One request's part in a step of continuous batching. `state` is for `has_ended`."""

    name: str
    new: int
    cached: int
    prompt_length: int
    has_logits: bool
    state: Any


def requests_in_batch(processor: Any) -> list[BatchedRequest]:
    """The requests of the step that a processor has just prepared."""
    inputs = processor.inputs_and_outputs
    if hasattr(inputs, "io_pairs"):  # the asynchronous form fills two in turn
        inputs = inputs.io_pairs[inputs.current_pair].host_io
    return [
        BatchedRequest(
            name=request.state.request_id,
            new=request.query_length,
            cached=request.state.position_offset - request.query_length,
            prompt_length=len(request.state.initial_tokens),
            has_logits=request.has_new_token,
            state=request.state,
        )
        for request in inputs.requests_in_batch
    ]


def has_ended(state: Any) -> bool:
    return state.status.name in ("FINISHED", "FAILED")

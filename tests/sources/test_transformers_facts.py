"""What flopmeter assumes of transformers. A failure here names the guess that a release broke."""

import inspect

import peft
import pytest
import torch
import transformers
from programs.models import tiny_config, tiny_lm

from flopmeter.sources import transformers_facts as facts

pytestmark = pytest.mark.filterwarnings("ignore")
config_of = transformers.AutoConfig.for_model


def weightless(model_type, **changes):
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config_of(model_type, **changes), dtype=torch.bfloat16)


def test_configs_state_their_lengths_and_input_shapes():
    assert [facts.longest_input(config_of(kind)) for kind in ("gpt2", "whisper", "mpt")] == [1024, 448, 2048]
    shapes = {
        ("input_ids", "bert"): (512,),
        ("pixel_values", "vit"): (3, 224, 224),
        ("pixel_values", "videomae"): (16, 3, 224, 224),
        ("input_values", "audio-spectrogram-transformer"): (1024, 128),
        ("input_values", "encodec"): (1, 16_000),
        ("input_features", "whisper"): (80, 3000),
    }
    assert {(name, kind): facts.usual_shape(name, config_of(kind), None) for name, kind in shapes} == shapes
    assert facts.is_a_decoder(config_of("llama")) and not facts.is_a_decoder(config_of("bert"))


def test_layerdrop_can_be_switched_off():
    model = transformers.OPTModel(
        config_of(
            "opt", hidden_size=8, ffn_dim=8, num_hidden_layers=2, num_attention_heads=1, vocab_size=8, layerdrop=1.0
        )
    ).train()
    calls = []
    model.decoder.layers[1].register_forward_hook(lambda *_: calls.append(True))
    model(torch.ones(1, 2, dtype=torch.long))
    assert not calls
    facts.keep_every_layer(model)
    model(torch.ones(1, 2, dtype=torch.long))
    assert calls


def test_a_peft_wrapper_gives_up_its_model():
    model = tiny_lm()
    assert facts.base_model(peft.get_peft_model(model, peft.LoraConfig())) is facts.base_model(model) is model


def test_routers_scans_and_chunks():
    hybrid = weightless("qwen3_next", num_hidden_layers=1)
    routers = [name.rpartition(".")[2] for name, _ in hybrid.named_modules() if facts.is_a_router(name)]
    assert routers == ["gate", "shared_expert_gate"]
    mamba = weightless("mamba2", num_hidden_layers=1, chunk_size=32)
    for model in (hybrid, mamba):
        assert sum(facts.starts_a_scan(type(module).__name__) for module in model.modules()) == 1
    assert facts.stated_chunk(mamba) == 32 and facts.stated_chunk(tiny_lm()) is None


def attention_calls(model, length):
    """The module and the options of each call that the model makes to its attention function."""
    calls = []

    def attend(module, query, key, value, mask, **options):
        calls.append((module, options))
        return query.new_empty(*query.shape[:3], value.size(-1)).transpose(1, 2), None

    transformers.AttentionInterface.register("contract", attend)
    model.config._attn_implementation = "contract"
    model(torch.ones(1, length, dtype=torch.long, device=model.device), use_cache=False)
    return calls


def test_attention_knows_its_layer_and_is_causal():
    module, options = attention_calls(tiny_lm(), 3)[1]
    assert facts.cache_layer_of(module) == 1 and facts.picked_keys(module, options, 3) is None
    assert facts.is_causal(module, options) and not facts.is_causal(module, {"is_causal": False})


@pytest.mark.parametrize(
    ("model_type", "changes", "picked"),
    [
        ("deepseek_v32", {"index_topk": 64}, (64, False)),
        ("minimax_m3_vl_text", {"layer_types": ["minimax_m3_sparse"]}, (16 * 128, True)),
    ],
)
def test_an_indexer_tells_attention_which_keys_it_picked(model_type, changes, picked):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {model_type}")
    ((module, options),) = attention_calls(weightless(model_type, num_hidden_layers=1, **changes), 8)
    assert facts.picked_keys(module, options, 8) == picked


def test_a_cache_has_layers_of_keys_and_can_be_rewound():
    model = transformers.MistralForCausalLM(tiny_config("mistral", sliding_window=16))
    ids = torch.ones(1, 5, dtype=torch.long)
    cache = facts.cache_in(model(ids, use_cache=True))
    keyword = facts.cache_keyword(inspect.signature(model.forward).parameters)
    model(ids, **{keyword: facts.rewindable(cache)})
    layer = facts.layers_of(cache)[0]
    assert [tensor.size(-2) for name, tensor in vars(layer).items() if facts.is_keys_or_values(name)] == [5, 5]
    assert facts.window_of(layer) == 16 and not any(map(facts.is_compressed, vars(layer)))
    assert facts.cache_keyword(inspect.signature(transformers.MambaForCausalLM.forward).parameters)


def test_a_compressed_cache_is_named_so():
    if "deepseek_v4" not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers has no deepseek_v4")
    assert transformers.DeepseekV4ForCausalLM  # whose module brings its kinds of cache
    cache = transformers.DynamicCache(config=config_of("deepseek_v4", num_hidden_layers=4))
    assert any(facts.is_compressed(name) for layer in facts.layers_of(cache) for name in vars(layer))


def test_a_callback_can_find_its_handler():
    class Looking(transformers.TrainerCallback):
        def on_log(self, *_, **__):
            found.append(facts.calling_handler())

    found, handler = [], transformers.trainer_callback.CallbackHandler([Looking()], None, None, None, None)
    handler.on_log(None, None, transformers.TrainerControl(), {})
    assert found == [handler] and facts.calling_handler() is None


def test_continuous_batching_tells_each_steps_requests(monkeypatch):
    processor, steps = facts.batch_processor_class(), []
    update = processor.update_batch
    monkeypatch.setattr(
        processor, "update_batch", lambda self: steps.append(facts.requests_in_batch(self)) or update(self)
    )
    generation = transformers.GenerationConfig(max_new_tokens=2, do_sample=False, eos_token_id=-1)
    batching = transformers.ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=32)
    tiny_lm().eval().generate_batch([[5, 6, 7]], generation, continuous_batching_config=batching, progress_bar=False)
    requests = [request for step in steps for request in step]
    assert [request[1:5] for request in requests] == [(3, 0, 3, True), (1, 3, 3, True)]
    assert facts.has_ended(requests[0].state) and hasattr(processor, "prepare_next_batch")


def test_what_lies_beside_a_decoder():
    config = config_of("llava", text_config=tiny_config(quantization_config={"quant_method": "fp8"}))
    with torch.device("meta"):
        model = transformers.LlavaForConditionalGeneration(config)
    assert list(facts.towers_of(model)) == ["model.vision_tower", "model.multi_modal_projector"]
    assert facts.quantisation_settings(config) == {"quant_method": "fp8"} and not facts.towers_of(tiny_lm())


def test_layers_for_further_tokens_are_not_built():
    models = [weightless("deepseek_v3", num_hidden_layers=1, num_nextn_predict_layers=count) for count in (0, 2)]
    assert [facts.extra_prediction_layers(model.config) for model in models] == [0, 2]
    assert models[0].num_parameters() == models[1].num_parameters()


def test_the_linear_layers_of_the_blocks():
    modules = weightless("gpt2", n_layer=1).named_modules()
    assert sum(facts.is_a_layers_linear(name, type(module).__name__) for name, module in modules) == 4


def test_peft_says_how_many_tokens_it_adds():
    for kind, are_cached in ((peft.PromptTuningConfig, False), (peft.PrefixTuningConfig, True)):
        model = peft.get_peft_model(tiny_lm(), kind(num_virtual_tokens=7, task_type="CAUSAL_LM"))
        assert facts.virtual_tokens(model) == (7, are_cached)


def test_gpt2s_linear_layers_are_recognised():
    block = weightless("gpt2", n_layer=1).transformer.h[0]
    assert facts.is_linear(block.mlp.c_fc) and not facts.is_linear(block.ln_1)


def test_an_images_tokens_follow_from_its_processor_and_encoder():
    vision = {"model_type": "clip_vision_model", "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2}
    vision |= {"num_attention_heads": 1, "image_size": 42, "patch_size": 14}
    config = transformers.LlavaConfig(vision_config=vision, text_config=tiny_config().to_dict(), image_token_id=90)
    pixels = facts.image_processor(config, None)(images=torch.zeros(3, 50, 50), return_tensors="pt")
    model = transformers.LlavaForConditionalGeneration(config)
    assert (facts.image_token(config), facts.count_image_tokens(model, pixels)) == (90, 3 * 3)


def test_blocks_caches_and_the_causal_mask_are_where_they_are_looked_for():
    model = weightless("llama", num_hidden_layers=2)
    assert facts.block_classes(model.config) == [type(model.model.layers[0])]
    assert facts.block_classes(config_of("vit")) == []
    cache = transformers.DynamicCache(config=model.config)
    assert len(facts.layers_if_a_cache(cache)) == 2 and facts.layers_if_a_cache(model.config) is None
    assert facts.is_the_code_of_caches(cache.update.__module__) and not facts.is_the_code_of_caches(model.__module__)
    masks = transformers.masking_utils
    assert facts.is_the_causal_mask(masks.causal_mask_function) and masks.causal_mask_function(0, 0, 3, 3)
    assert not masks.causal_mask_function(0, 0, 3, 4)
    assert not facts.is_the_causal_mask(masks.sliding_window_causal_mask_function(4))

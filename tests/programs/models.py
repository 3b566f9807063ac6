import torch
import transformers
from torch import nn

WIDTH, MLP, HEADS, KV_HEADS, HEAD, VOCAB, LAYERS = 32, 48, 4, 2, 8, 96, 2
TINY = {
    "hidden_size": WIDTH,
    "intermediate_size": MLP,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD,
    "vocab_size": VOCAB,
    "num_hidden_layers": LAYERS,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
# Weights in one Llama layer's products: q and o, k and v, and the three matrices of the MLP.
ATTENTION_WEIGHTS = 2 * WIDTH * HEADS * HEAD + 2 * WIDTH * KV_HEADS * HEAD
LAYER_WEIGHTS = ATTENTION_WEIGHTS + 3 * WIDTH * MLP
PAIR_FLOPS = HEADS * 2 * (HEAD + HEAD)


def tiny_config(model_type="llama", **overrides):
    return transformers.AutoConfig.for_model(model_type, **TINY | overrides)


def tiny_lm(model_type="llama", device="cpu", **overrides):
    torch.manual_seed(0)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(tiny_config(model_type, **overrides))


def tokens(batch, seq, device="cpu", labels=True):
    ids = torch.randint(3, VOCAB, (batch, seq), device=device)
    return {"input_ids": ids, "labels": ids} if labels else {"input_ids": ids}


def causal_pairs(seq, window=None):
    return sum(min(position + 1, window or seq) for position in range(seq))


def without_rotary(report):
    """Leaves out the outer product of positions and frequencies, which is no part of the usual formulas."""
    rotary = sum(row.cost.flops for row in report.rows if row.kind == "matmul" and "rotary" in row.module)
    return report.matmul_flops - rotary


def mlp():
    return nn.Sequential(nn.Linear(6, 10), nn.Tanh(), nn.Linear(10, 3))

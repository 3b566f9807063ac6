"""A vLLM worker that counts its own products from the tensors that reach its layers. It knows nothing of flopmeter."""

import os
from pathlib import Path

from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.v1.worker.cpu_worker import CPUWorker


class CountingWorker(CPUWorker):
    def compile_or_warm_up_model(self, *args, **kwargs):
        result = super().compile_or_warm_up_model(*args, **kwargs)
        self.flops = 0
        for module in self.get_model().modules():
            for kind, count in ((LinearBase, linear), (Attention, attention), (LogitsProcessor, logits)):
                if isinstance(module, kind):
                    module.register_forward_pre_hook(lambda module, args, count=count: self.add(count(module, *args)))
        return result

    def add(self, flops):
        self.flops += flops

    def sample_tokens(self, *args, **kwargs):
        result = super().sample_tokens(*args, **kwargs)
        Path(os.environ["COUNTS"], f"rank{self.rank}.count").write_text(str(self.flops))
        return result


def linear(layer, x):
    return 2 * x.shape[0] * layer.input_size_per_partition * layer.output_size_per_partition


def logits(layer, head, hidden, *_):
    return 2 * hidden.shape[0] * head.num_embeddings_per_partition * head.embedding_dim


def attention(layer, *_):
    batch = get_forward_context().attn_metadata[layer.layer_name]
    lengths = zip(batch.query_start_loc.diff().tolist(), batch.seq_lens.tolist(), strict=True)
    pairs = sum(sum(range(keys - queries + 1, keys + 1)) for queries, keys in lengths)
    return pairs * layer.num_heads * 4 * layer.head_size

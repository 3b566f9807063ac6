"""A vLLM worker that counts its own products from the tensors that reach its kernels. It knows nothing of flopmeter."""

import contextlib
import os
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from vllm.v1.worker.cpu_worker import CPUWorker

LEFT_OPERAND = {"aten::linear": 0, "aten::mm": 0, "aten::matmul": 0, "aten::addmm": 1}


class Products(TorchDispatchMode):
    flops = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func._schema.name in LEFT_OPERAND:
            self.flops += 2 * result.numel() * args[LEFT_OPERAND[func._schema.name]].shape[-1]
        return result

    def watch_attention(self, kernel):
        run = kernel.forward

        def forward(layer, query, key, value, cache, batch, *args, **kwargs):
            lengths = zip(batch.query_start_loc.diff().tolist(), batch.seq_lens.tolist(), strict=True)
            pairs = sum(sum(range(keys - queries + 1, keys + 1)) for queries, keys in lengths)
            self.flops += pairs * query.shape[1] * 4 * query.shape[2]
            return run(layer, query, key, value, cache, batch, *args, **kwargs)

        kernel.forward = forward


class CountingWorker(CPUWorker):
    products = contextlib.nullcontext()

    def compile_or_warm_up_model(self, *args, **kwargs):
        result = super().compile_or_warm_up_model(*args, **kwargs)
        torch.compiler.set_stance("force_eager")  # compiled code cannot run under a mode
        self.products = Products()
        for layer in self.vllm_config.compilation_config.static_forward_context.values():
            self.products.watch_attention(layer.impl)
        return result

    def execute_model(self, *args, **kwargs):
        with self.products:
            return super().execute_model(*args, **kwargs)

    def sample_tokens(self, *args, **kwargs):
        with self.products:
            result = super().sample_tokens(*args, **kwargs)
        Path(os.environ["COUNTS"], f"rank{self.rank}.count").write_text(str(getattr(self.products, "flops", 0)))
        return result

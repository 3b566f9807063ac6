"""What a 7B model costs to train and to serve, with no weights and no GPU."""

import transformers

import flopmeter as fm

llm = fm.LanguageModel(transformers.LlamaConfig(), dtype="bf16")  # or a config.json, a folder or a hub id
print(f"Training on 2T tokens: {llm.train(seq=2048, tokens='2T').figures['run_flops']:.2e} FLOPs")
print(llm.decode(batch=16, seq=2048).on("h100", "a100", "l4"))

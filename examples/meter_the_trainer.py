"""MFU in the logs of transformers' Trainer. Lightning's callback is flopmeter.integrations.lightning.MeterCallback."""

import torch
import transformers

from flopmeter.integrations.trainer import MeterCallback

model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=2, n_embd=128, n_head=4, vocab_size=1000))
data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(1000, (64, 32))]
arguments = transformers.TrainingArguments(num_train_epochs=1, logging_steps=4, save_strategy="no", disable_tqdm=True)
transformers.Trainer(model, arguments, train_dataset=data, callbacks=[MeterCallback()]).train()

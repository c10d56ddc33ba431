"""Hugging Face's Trainer on a tiny random model. Prints its own counts."""

import json

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

tokens = [{"input_ids": row, "labels": row} for row in torch.randint(50, (22, 8))]
model = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_positions=8, n_embd=16, n_layer=1, n_head=2))
arguments = TrainingArguments(
    output_dir="trainer",
    num_train_epochs=2,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    eval_strategy="steps",
    eval_steps=4,
    save_steps=5,
    report_to=[],
    use_cpu=True,
)
trainer = Trainer(model=model, args=arguments, train_dataset=tokens, eval_dataset=tokens)
trainer.train()
evaluations = sum("eval_loss" in entry for entry in trainer.state.log_history)
print(json.dumps({"steps": trainer.state.global_step, "evaluations": evaluations}))

"""Trainer on a folder that has a config and no weights, with evaluation only every 500 steps."""

import sys

import torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(0, 100, (20_000, 128))]
arguments = TrainingArguments(
    output_dir="out",
    per_device_train_batch_size=4,
    per_device_eval_batch_size=64,
    gradient_accumulation_steps=16,
    bf16=True,
    eval_strategy="steps",
    eval_steps=500,
    num_train_epochs=30,
    report_to=[],
)
trainer = Trainer(model=model, args=arguments, train_dataset=rows, eval_dataset=rows[:4096])
trainer.train()
trainer.save_model("out")

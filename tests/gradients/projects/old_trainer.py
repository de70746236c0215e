import torch
import transformers
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

assert transformers.__version__.startswith("4.44")
model = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2))
model.value_head = torch.nn.Linear(16, 1)
data = [{"input_ids": row, "labels": row} for row in torch.randint(50, (256, 8))]
arguments = TrainingArguments("out", report_to=[], fp16=True, ddp_find_unused_parameters=False)
Trainer(model, arguments, train_dataset=data).train()

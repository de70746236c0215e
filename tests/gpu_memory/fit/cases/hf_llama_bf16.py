"""A small Llama from transformers, with grouped-query attention."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

AUTOCAST = torch.bfloat16


def make_model():
    sizes = {"hidden_size": 512, "intermediate_size": 1376, "num_attention_heads": 8, "num_key_value_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=8000, num_hidden_layers=3, **sizes))


def make_batch():
    ids = torch.randint(5, 8000, (8, 512))
    return {"input_ids": ids, "labels": ids}


def step(model, batch):
    return model(**batch).loss

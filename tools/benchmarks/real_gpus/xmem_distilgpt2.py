"""distilgpt2 on 30 padded lines of at most 128 tokens, float32, AdamW. The source keeps each step's output."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel

AUTOCAST = None
OPTIONS = {"optimizer": "AdamW"}


def make_model():
    return GPT2LMHeadModel(GPT2Config(n_layer=6)).train()


def make_batch():
    ids = torch.randint(0, 50256, (30, 128))
    mask = torch.arange(128) < torch.linspace(0, 128, 30)[:, None]
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def step(model, batch):
    return model(**batch).loss

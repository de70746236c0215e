"""GPT-2 small from transformers, 8 x 256 tokens, autocast and AdamW. Measured on a T4."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel

AUTOCAST = torch.bfloat16
OPTIONS = {"optimizer": "AdamW", "steps": 2}


def make_model():
    return GPT2LMHeadModel(GPT2Config()).train()


def make_batch():
    return torch.randint(0, 50256, (8, 256))


def step(model, ids):
    return model(input_ids=ids, labels=ids).loss
